"""`invalidate_pages` finds its tags in each cache."""

import pytest

from django_stampede import invalidate_pages
from tests.support.commands import before_command
from tests.support.site import template


def fragment(label, body, using="default"):
    return f"{{% cache_flexible 60 600 {label} using='{using}' %}}{body}{{% endcache_flexible %}}"


def renderer(source):
    return lambda text: template("{% load stampede %}" + source).render({"text": text})


@pytest.mark.parametrize(("outer", "inner"), [("default", "parts"), ("parts", "default")])
def test_what_is_built_meanwhile_from_another_caches_fragment_goes_too(
    cache, settings, monkeypatch, outer, inner
):
    config = settings.CACHES["default"]
    prefixes = {"default": f"{cache.key_prefix}-a", "parts": f"{cache.key_prefix}-b"}
    settings.CACHES = {alias: {**config, "KEY_PREFIX": each} for alias, each in prefixes.items()}
    render = renderer(fragment("whole", fragment("part", "{{ text }}", inner), outer))
    render("old")
    has_stepped_in = before_command(
        monkeypatch,
        lambda command: command[0] == "SCAN" and command[3].startswith(prefixes[inner]),
        lambda: render("new"),
    )
    invalidate_pages()
    assert (has_stepped_in(), render("new")) == (True, "new")


@pytest.mark.parametrize("odd", ["\\", "[a]*?"])
def test_a_key_prefix_is_no_pattern(configure, cache, odd):
    configure(params={"KEY_PREFIX": f"{cache.key_prefix}{odd}shop"})
    render = renderer(fragment("part", "{{ text }}"))
    render("old")
    invalidate_pages()
    assert render("new") == "new"
