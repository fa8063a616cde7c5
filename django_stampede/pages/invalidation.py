"""Dropping pages and fragments: by URL, by name, or all of them."""

from functools import partial
from typing import Any

from django.core.cache import caches

from django_stampede.backends.aliases import get_cache_unless_dummy, runtime_of
from django_stampede.backends.writes import invalidate_tags_starting_with
from django_stampede.conf.pages import site_settings
from django_stampede.core.handle import Handle
from django_stampede.fragments.caching import FRAGMENT_TAG_PREFIX, fragment_tag
from django_stampede.pages.keys import URL_TAG_PREFIX
from django_stampede.pages.urls import UrlPattern, parse_pattern
from django_stampede.proxies.keys import folder_keys
from django_stampede.runtime.executors import AWAITING, drive


def invalidate_url(url: str, *, soft: bool = False, cache: str | None = None) -> None:
    """Drop every variant of a page. With no host it is every host, with no query every query.

    A path that ends in a star, such as "/blog/*", drops every page whose path starts so.
    """
    pattern = parse_pattern(url)
    alias = cache or site_settings().cache
    if not pattern.is_prefix:
        _invalidate(alias, list(pattern.tags()), soft)
    elif backend := get_cache_unless_dummy(alias):
        drive(invalidate_prefix(backend.handle(), pattern, soft))


async def ainvalidate_url(url: str, *, soft: bool = False, cache: str | None = None) -> None:
    pattern = await AWAITING.compute(partial(parse_pattern, url))  # a URL converter may query
    alias = cache or site_settings().cache
    if not pattern.is_prefix:
        await _ainvalidate(alias, list(pattern.tags()), soft)
    elif backend := get_cache_unless_dummy(alias):
        await invalidate_prefix(backend.handle(awaiting=True), pattern, soft)


async def invalidate_prefix(handle: Handle, pattern: UrlPattern, soft: bool) -> int:
    """Returns the number of paths that it found. A render's tags exist from before it starts."""
    matches = pattern.path_filter()
    found = 0

    def count_if_matching(tag: str) -> bool:
        nonlocal found
        is_match = matches(tag)
        found += is_match
        return is_match

    folders = [folder_keys(path)[-1] for path in pattern.paths]
    prefixes = (pattern.path_tag_prefix,)
    await invalidate_tags_starting_with(handle, prefixes, soft, count_if_matching, folders)
    return found


def invalidate_fragment(
    name: str, *vary_on: Any, soft: bool = False, cache: str | None = None
) -> None:
    """Drop a fragment in every language and time zone. Pass the values that its tag is given."""
    _invalidate(cache, [fragment_tag(name, vary_on)], soft)


async def ainvalidate_fragment(
    name: str, *vary_on: Any, soft: bool = False, cache: str | None = None
) -> None:
    await _ainvalidate(cache, [fragment_tag(name, vary_on)], soft)


def invalidate_pages(*, soft: bool = False, cache: str | None = None) -> None:
    """Drop every page and fragment, of every release. With no `cache`, it is in all caches."""
    drive(_invalidate_pages(cache, soft, awaiting=False))


async def ainvalidate_pages(*, soft: bool = False, cache: str | None = None) -> None:
    await _invalidate_pages(cache, soft, awaiting=True)


async def _invalidate_pages(cache: str | None, soft: bool, *, awaiting: bool) -> None:
    # Each page and fragment has a tag of its own, also while it is being built, so hits need no
    # extra tag for this. A page that is built meanwhile from an old fragment has that one's tag.
    aliases = [cache] if cache else list(filter(runtime_of, caches))
    # Race: a page in cache A may be rebuilt from an old fragment in B before B is purged. So purge
    # A again.
    # Test: test_what_is_built_meanwhile_from_another_caches_fragment_goes_too
    for alias in aliases + aliases[:-1]:
        if backend := get_cache_unless_dummy(alias):
            prefixes = URL_TAG_PREFIX, FRAGMENT_TAG_PREFIX
            await invalidate_tags_starting_with(backend.handle(awaiting), prefixes, soft)


def _invalidate(alias: str | None, tags: list[str], soft: bool) -> None:
    if backend := get_cache_unless_dummy(alias):
        backend.invalidate_tags(*tags, soft=soft)


async def _ainvalidate(alias: str | None, tags: list[str], soft: bool) -> None:
    if backend := get_cache_unless_dummy(alias):
        await backend.ainvalidate_tags(*tags, soft=soft)
