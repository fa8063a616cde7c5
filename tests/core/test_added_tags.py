import pytest

from django_stampede import add_tags
from tests.support.callers import Loader, never, spawn


def tagging(*tags, value="old"):
    return lambda: add_tags(*tags) or value


def test_an_added_tag_invalidates_its_entry(cache):
    cache.remember("k", 60, tagging("a", "b"), tags="named")
    assert cache.remember("k", 60, never, tags="named") == "old"
    cache.invalidate_tags("b")
    assert cache.remember("k", 60, tagging("b", value="new")) == "new"
    assert cache.remember("k", 60, never) == "new"  # the invalidation came just before that run


@pytest.mark.parametrize(("soft", "state"), [(False, "missing"), (True, "stale")])
def test_an_invalidation_before_the_tag_is_added_counts(cache, soft, state):
    load = Loader(tagging("t"), held=True)
    building = spawn(lambda: cache.flexible("k", (60, 600), load))
    load.wait_until_running()
    cache.invalidate_tags("t", soft=soft)
    load.finish()
    assert (building.result(), cache.inspect("k").state) == ("old", state)


def test_a_batch_gives_the_tag_to_all_its_keys(cache):
    cache.remember_many(["a", "b"], 60, lambda keys: add_tags("t") or dict.fromkeys(keys, 1))
    assert cache.get_many(["a", "b"]) == {"a": 1, "b": 1}
    cache.invalidate_tags("t")
    assert cache.get_many(["a", "b"]) == {}


def test_outside_a_build_it_only_checks_its_arguments(cache):
    add_tags("t")
    cache.remember("k", 60, lambda: 1)
    cache.invalidate_tags("t")
    assert cache.get("k") == 1
    with pytest.raises(TypeError, match="must be a string"):
        add_tags(7)
    with pytest.raises(ValueError, match="at most 256 tags"):
        cache.remember("many", 60, lambda: [add_tags(f"t{n}") for n in range(257)])
