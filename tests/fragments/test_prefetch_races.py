"""When what a render has read ahead must not be used."""

from django.template import Context, Template

from django_stampede import invalidate_fragment
from django_stampede.fragments.caching import fragment_tag
from tests.support.commands import before_reply
from tests.support.fragments import fragment, learned, source


def test_an_invalidation_while_the_read_is_on_its_way_discards_it(cache, monkeypatch):
    render = learned(fragment("first"), fragment("last"))
    before_reply(monkeypatch, lambda c: c[0] == "MGET", lambda: invalidate_fragment("last"))
    assert render() == "oldnew"


def test_a_callback_does_not_use_it(cache, server):
    """Unlike a fragment's, this build pins no tag, which would discard it anyway."""
    part, context = Template(source(fragment("part"))), Context({"text": "old"})
    whole = Template(source(fragment("first"), fragment("part"), "{{ value }}"))
    for _ in range(2):
        whole.render(context)

    def value():
        assert server.delete(f"{cache.key_prefix}:stampede:tag:{fragment_tag('part', ())}")
        return cache.remember("k", 60, lambda: part.render(context))

    context.update({"text": "new", "value": value})
    assert whole.render(context) == "oldoldnew"
