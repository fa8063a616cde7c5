"""Purging by hand, for `purge_cache` and the admin page.

`plan()` checks all of the input and returns the steps, so that a typo purges nothing. `run()` then
carries them out, and describes each in a sentence.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from django.conf import settings
from django.core.cache import DEFAULT_CACHE_ALIAS
from django.core.exceptions import NON_FIELD_ERRORS, ImproperlyConfigured, ValidationError
from django.http.request import split_domain_port, validate_host

from django_stampede import conf
from django_stampede.backends.aliases import get_cache, get_cache_unless_dummy, runtime_of
from django_stampede.conf.pages import site_settings
from django_stampede.core.tags import parse_tags
from django_stampede.pages.invalidation import invalidate_pages, invalidate_prefix, invalidate_url
from django_stampede.pages.urls import UrlPattern, is_route, parse_pattern
from django_stampede.runtime.executors import drive
from django_stampede.stores.outage import Outage
from django_stampede.stores.redis.errors import ERRORS


class PurgeFailed(Exception):
    """Redis did not confirm a step. The message says which."""


class PurgeMatch(NamedTuple):
    """What a step found to purge."""

    found: bool
    target: str = ""  # where that says more than the step's own
    hint: str = ""  # why there may have been nothing


class PurgeResult(NamedTuple):
    sentence: str
    found: bool


@dataclass(frozen=True)
class PurgeStep:
    """One thing to purge from one cache."""

    target: str
    alias: str
    soft: bool
    # Returns None if the store cannot tell whether there was anything to purge.
    action: Callable[[], PurgeMatch | None]

    def run(self) -> PurgeResult:
        """Purge the target, and say what was done."""
        cache = f"the cache {self.alias!r}"
        backend = get_cache_unless_dummy(self.alias)
        if backend is None:
            return PurgeResult(
                f"Nothing to purge for {self.target}: {cache} is a DummyCache.", False
            )
        match = self.action() or PurgeMatch(True)
        # A purge during an outage is only queued. It would be lost if
        # this process ended before Redis came back, so report it as a failure.
        outage = backend.handle().runtime.backlog
        if isinstance(outage, Outage) and outage.backlog:
            raise ConnectionError("Redis cannot be reached.")
        target = match.target or self.target
        if not match.found:
            return PurgeResult(f"Did not find {target} in {cache}. {match.hint}".rstrip(), False)
        if self.soft:
            return PurgeResult(f"Marked {target} stale in {cache}.", True)
        return PurgeResult(f"Purged {target} from {cache}.", True)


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

    def add(target: str, alias: str, action: Callable[[], PurgeMatch | None]) -> None:
        steps.append(PurgeStep(target, alias, soft, action))

    for url in dict.fromkeys(urls):
        add(f"the URL {url!r}", url_alias, partial(_purge_url, url_alias, url, soft))
    for tag in dict.fromkeys(tags):
        for alias in all_aliases:
            add(f"the tag {tag!r}", alias, partial(_purge_tag, alias, tag, soft))
    for key in dict.fromkeys(keys):
        add(f"the key {key!r}", key_alias, partial(_purge_key, key_alias, key, soft))
    if pages:
        for alias in all_aliases:
            add("all pages and fragments", alias, partial(invalidate_pages, soft=soft, cache=alias))

    problems = {
        "urls": _problems(urls, parse_pattern),
        "tags": _problems(tags, parse_tags),
        "keys": _problems(keys, _check_key),
        "cache": _problems({step.alias: None for step in steps}, _check_alias),
        NON_FIELD_ERRORS: [] if steps else ["Name a URL, a tag, a key or all pages to purge."],
    }
    if any(problems.values()):
        raise ValidationError({name: found for name, found in problems.items() if found})
    return steps


def run(steps: Sequence[PurgeStep]) -> Iterator[PurgeResult]:
    """Run the steps, and yield the result of each. The first failure raises `PurgeFailed`."""
    for done, step in enumerate(steps, 1):
        try:
            result = step.run()
        except ERRORS as error:
            rest = f" {len(steps) - done} more not tried." if done < len(steps) else ""
            raise PurgeFailed(
                f"Could not purge {step.target} from the cache {step.alias!r}: "
                f"{str(error).rstrip('.')}.{rest}"
            ) from error
        yield result


def _purge_url(alias: str, url: str, soft: bool) -> PurgeMatch:
    pattern = parse_pattern(url)
    handle = get_cache(alias).handle()
    if pattern.is_prefix:
        count = drive(invalidate_prefix(handle, pattern, soft))
        paths = "1 path that matches" if count == 1 else f"{count:,} paths that match"
        return PurgeMatch(True, f"{paths} {url!r}") if count else _not_found(pattern)
    tags = pattern.tags()
    try:
        # A URL's tag exists while one of its pages is stored or being rendered.
        generations = drive(handle.store.read((), list(tags), "primary"))
    finally:
        invalidate_url(url, soft=soft, cache=alias)
    found = [path for path, exists in zip(tags.values(), generations, strict=True) if exists]
    if not found:
        return _not_found(pattern)
    if found == [pattern.path]:
        return PurgeMatch(True)
    return PurgeMatch(True, f"the URL {url!r} as {', '.join(map(repr, found))}")


def _not_found(pattern: UrlPattern) -> PurgeMatch:
    hosts = settings.ALLOWED_HOSTS
    if pattern.host and hosts and not validate_host(split_domain_port(pattern.host)[0], hosts):
        return PurgeMatch(False, hint="Its host is not in ALLOWED_HOSTS.")
    if pattern.is_prefix or any(map(is_route, pattern.paths)):
        return PurgeMatch(False)
    return PurgeMatch(False, hint="It is no route of this site.")


def _purge_tag(alias: str, tag: str, soft: bool) -> None:
    get_cache(alias).invalidate_tags(tag, soft=soft)


def _purge_key(alias: str, key: str, soft: bool) -> PurgeMatch:
    backend = get_cache(alias)
    found = backend.mark_stale(key) if soft else backend.delete(key)
    if found is None:
        raise ConnectionError("Redis did not confirm it, and IGNORE_EXCEPTIONS hides the reason.")
    return PurgeMatch(bool(found))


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
