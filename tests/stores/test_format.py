import json
import math
import struct
import zlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from redis.crc import key_slot

from django_stampede.core.entry import MAGIC, Entry
from django_stampede.stores.redis.names import KeyNames
from tests.support.callers import Loader, eventually, never
from tests.support.site import Site, is_hit, template

FIXTURES = Path(__file__).parent.parent / "fixtures"


def test_what_version_1_stored_still_opens(configure, server, settings):
    settings.STAMPEDE_PAGES = {"RELEASE": ""}
    cache = configure(params={"KEY_PREFIX": "v1"})
    for key, raw in json.loads((FIXTURES / "format-1.json").read_text()).items():
        server.set(key, bytes.fromhex(raw))
    assert cache.flexible("fresh", (None, None), never, tags=["a", "ü"]) == {"rows": [1, 2]}
    assert cache.get_many(["integer", "stale", "marked", "remembered"]) == {
        "integer": 49, "stale": "old", "marked": 7, "remembered": "tagged",
    }  # fmt: skip
    assert [cache.inspect(key).state for key in ("integer", "stale", "marked")] == [
        "fresh",
        "stale",
        "stale",
    ]
    site = Site(settings, "middleware", is_async=False)
    site.page(never)
    page = site.get("/page/?a=1")
    assert (is_hit(page), page.content, page["X-Own"]) == (True, "süß".encode(), "1")
    fragment = "{% load stampede %}{% cache_flexible None None side 7 %}new{% endcache_flexible %}"
    assert template(fragment).render({}) == "fragment"


@given(
    payload=st.binary(),
    flags=st.integers(0, 7),
    tags=st.dictionaries(
        st.text(min_size=1, max_size=256), st.binary(min_size=32, max_size=32), max_size=4
    ),
    before=st.binary(min_size=1),
)
def test_a_trailer_round_trips_and_does_not_pass_inside_another_value(payload, flags, tags, before):
    entry = Entry(Entry.build(payload, flags, math.inf, tags).raw)
    assert (entry.payload, entry.flags, dict(entry.tags)) == (payload, flags, tags)
    assert Entry(before + entry.raw).payload == before + entry.raw


class Passthrough:
    def __init__(self, options):
        pass

    dumps = loads = staticmethod(bytes)


@pytest.mark.parametrize(
    "serializer", ["django_redis.serializers.msgpack.MSGPackSerializer", f"{__name__}.Passthrough"]
)
def test_a_copy_of_an_entrys_bytes_is_a_value_like_any_other(configure, server, serializer):
    cache = configure(options={"SERIALIZER": serializer})
    cache.put("original", b"value", (0, 60), tags="t")
    copy = server.get(cache.make_key("original"))
    cache.invalidate_tags("t")
    cache.set("set", copy)
    cache.remember("remembered", 60, lambda: copy)
    assert cache.get("set") == cache.remember("remembered", 60, never) == copy


def test_an_unknown_version_is_a_miss(cache, server):
    checked = b"anything" + struct.pack(">IB", 8 + 13, 99)
    server.set(cache.make_key("k"), b"1" + checked + zlib.crc32(checked, 1).to_bytes(4) + MAGIC)
    assert (cache.get("k"), cache.has_key("k")) == (None, False)
    assert cache.flexible("k", (60, 600), lambda: "new") == cache.get("k") == "new"


@given(prefix=st.sampled_from(["", "shop"]), key=st.text("ab{}é", max_size=6))
def test_a_lease_is_in_its_values_slot_and_holds_its_whole_key(prefix, key):
    names = KeyNames(prefix)
    assert key_slot(names.lease(key).encode()) == key_slot(key.encode())
    assert names.leased_key(names.lease(key)) == key


def test_no_helper_key_is_left_once_the_entries_have_expired(configure, server):
    cache = configure(MAX_REBUILD=60)
    cache.remember("a", 0.3, lambda: 1, tags=["t", "u"])
    cache.put("b", 1, (0, 0.4), tags="t")
    cache.flexible("b", (1, 2), Loader(KeyError()), tags="t", refresh="inline")
    cache.remember("unstored", 0, lambda: 1, tags="v")
    with pytest.raises(KeyError):
        cache.remember("failed", 60, Loader(KeyError()), tags="w")
    cache.invalidate_tags("u", "never used", soft=True)
    notices = {KeyNames(cache.key_prefix).notice(tag, True).encode() for tag in ("u", "never used")}
    assert eventually(lambda: set(server.keys(f"{cache.key_prefix}*")) == notices, 3)
    assert all(0 < server.ttl(notice) <= 60 for notice in notices)


def test_an_evicted_tag_invalidates_its_entries(cache, server):
    cache.put("k", "old", 60, tags="t")
    server.delete(KeyNames(cache.key_prefix).tag("t"))
    assert cache.get("k") is None
