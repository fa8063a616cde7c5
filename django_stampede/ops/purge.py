"""Purging by hand, for `purge_cache` and the admin page.

`plan()` checks all of the input and returns the steps, so that a typo purges nothing. `run()` then
carries them out, and describes each in a sentence.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from django.conf import settings
from django.core.cache import DEFAULT_CACHE_ALIAS
from django.core.exceptions import NON_FIELD_ERRORS, ImproperlyConfigured, ValidationError

from django_stampede import conf
from django_stampede.backends.aliases import get_cache, get_cache_unless_dummy, runtime_of
from django_stampede.conf.pages import site_settings
from django_stampede.core.tags import parse_tags
from django_stampede.pages.invalidation import invalidate_pages, invalidate_url
from django_stampede.pages.urls import tags_for_url
from django_stampede.stores.outage import Outage
from django_stampede.stores.redis.errors import ERRORS


class PurgeFailed(Exception):
    """Redis did not confirm a step. The message says which."""


@dataclass(frozen=True)
class PurgeStep:
    """One thing to purge from one cache."""

    target: str
    alias: str
    soft: bool
    # Returns whether there was anything to purge, or None if the store cannot tell.
    action: Callable[[], bool | None]

    def run(self) -> str:
        """Purge the target, and return a sentence that says what was done."""
        backend = get_cache_unless_dummy(self.alias)
        if backend is None:
            return f"Nothing to purge for {self.target}: the cache {self.alias!r} is a DummyCache."
        found = self.action()
        # With ON_OUTAGE "memory", a purge during an outage is only queued. It would be lost if
        # this process ended before Redis came back, so report it as a failure.
        outage = backend.handle().runtime.backlog
        if isinstance(outage, Outage) and outage.backlog:
            raise ConnectionError("Redis cannot be reached.")
        if found is False:
            return f"Did not find {self.target} in the cache {self.alias!r}."
        if self.soft:
            return f"Marked {self.target} stale in the cache {self.alias!r}."
        return f"Purged {self.target} from the cache {self.alias!r}."


def plan(
    *,
    urls: Sequence[str],
    tags: Sequence[str],
    keys: Sequence[str],
    pages: bool,
    soft: bool,
    cache: str | None = None,
) -> list[PurgeStep]:
    """Return the steps of a purge, without running any.

    Raises `ValidationError` with every problem, keyed by the name of the argument that has it.
    """
    url_alias = cache or site_settings().cache
    key_alias = cache or DEFAULT_CACHE_ALIAS
    # A view or a fragment can name any cache, so tags and pages are purged from all of ours.
    all_aliases = [cache] if cache else list(filter(runtime_of, settings.CACHES)) or [key_alias]
    steps: list[PurgeStep] = []

    def add(target: str, alias: str, action: Callable[[], bool | None]) -> None:
        steps.append(PurgeStep(target, alias, soft, action))

    for url in dict.fromkeys(urls):
        add(f"the URL {url!r}", url_alias, partial(invalidate_url, url, soft=soft, cache=url_alias))
    for tag in dict.fromkeys(tags):
        for alias in all_aliases:
            add(f"the tag {tag!r}", alias, partial(_purge_tag, alias, tag, soft))
    for key in dict.fromkeys(keys):
        add(f"the key {key!r}", key_alias, partial(_purge_key, key_alias, key, soft))
    if pages:
        for alias in all_aliases:
            add("all pages and fragments", alias, partial(invalidate_pages, soft=soft, cache=alias))

    problems = {
        "urls": _problems(urls, tags_for_url),
        "tags": _problems(tags, parse_tags),
        "keys": _problems(keys, _check_key),
        "cache": _problems({step.alias: None for step in steps}, _check_alias),
        NON_FIELD_ERRORS: [] if steps else ["Name a URL, a tag, a key or all pages to purge."],
    }
    if any(problems.values()):
        raise ValidationError({name: found for name, found in problems.items() if found})
    return steps


def run(steps: Sequence[PurgeStep]) -> Iterator[str]:
    """Run the steps, and yield a sentence after each. The first failure raises `PurgeFailed`."""
    for done, step in enumerate(steps, 1):
        try:
            sentence = step.run()
        except ERRORS as error:
            rest = f" {len(steps) - done} more not tried." if done < len(steps) else ""
            raise PurgeFailed(
                f"Could not purge {step.target} from the cache {step.alias!r}: "
                f"{str(error).rstrip('.')}.{rest}"
            ) from error
        yield sentence


def _purge_tag(alias: str, tag: str, soft: bool) -> None:
    get_cache(alias).invalidate_tags(tag, soft=soft)


def _purge_key(alias: str, key: str, soft: bool) -> bool:
    backend = get_cache(alias)
    found = backend.mark_stale(key) if soft else backend.delete(key)
    if found is None:
        raise ConnectionError("Redis did not confirm it, and IGNORE_EXCEPTIONS hides the reason.")
    return bool(found)


def _problems(items: Iterable[str], check: Callable[[str], object]) -> list[str]:
    """A message for each item that `check` refuses. Each message names its item."""
    problems = []
    for item in items:
        try:
            item.encode()  # raises for the surrogates that undecodable arguments become
            check(item)
        except (ValueError, ImproperlyConfigured) as error:
            names_item = repr(item[:40])[:-1] in str(error)
            problems.append(str(error) if names_item else f"{item!r} cannot be used: {error}")
    return problems


def _check_key(key: str) -> None:
    if not key:
        raise ValueError("a key cannot be empty.")


def _check_alias(alias: str) -> None:
    get_cache_unless_dummy(conf.one_of(tuple(settings.CACHES), alias, "The cache"))
