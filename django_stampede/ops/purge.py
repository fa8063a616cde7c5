"""Purging by hand, for `purge_cache` and the admin page: check everything, then say what it did."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from django.conf import settings
from django.core.cache import DEFAULT_CACHE_ALIAS
from django.core.exceptions import NON_FIELD_ERRORS, ImproperlyConfigured, ValidationError

from django_stampede import conf
from django_stampede.backends.aliases import get_cache, get_cache_unless_dummy, runtime_of
from django_stampede.core.tags import parse_tags
from django_stampede.pages.config import site_settings
from django_stampede.pages.invalidation import invalidate_pages, invalidate_url
from django_stampede.pages.keys import tags_for_url
from django_stampede.stores.backlog import Outage
from django_stampede.stores.redis.breaker import ERRORS


class PurgeFailed(Exception):
    """Redis did not confirm a step. The message says which."""


@dataclass(frozen=True)
class Step:
    """One thing to purge from one cache."""

    target: str
    alias: str
    soft: bool
    act: Callable[[], bool | None]  # False if it knows that there was nothing

    def run(self) -> str:
        """Gives a sentence on what was done."""
        if (backend := get_cache_unless_dummy(self.alias)) is None:
            return f"Nothing to purge for {self.target}: the cache {self.alias!r} is a DummyCache."
        found = self.act()
        # With ON_OUTAGE "memory" it is only queued, and lost if this process ends first.
        if isinstance(outage := backend.handle().runtime.backlog, Outage) and outage.backlog:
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
) -> list[Step]:
    """Purges nothing. Raises `ValidationError` with every problem, by the argument's name."""
    for_pages, for_values = cache or site_settings().cache, cache or DEFAULT_CACHE_ALIAS
    # A view or a fragment can name any cache.
    everywhere = [cache] if cache else list(filter(runtime_of, settings.CACHES)) or [for_values]
    steps: list[Step] = []

    def add(target: str, alias: str, act: Callable[[], bool | None]) -> None:
        steps.append(Step(target, alias, soft, act))

    for url in dict.fromkeys(urls):
        add(f"the URL {url!r}", for_pages, partial(invalidate_url, url, soft=soft, cache=for_pages))
    for tag in dict.fromkeys(tags):
        for alias in everywhere:
            add(f"the tag {tag!r}", alias, partial(_purge_tag, alias, tag, soft))
    for key in dict.fromkeys(keys):
        add(f"the key {key!r}", for_values, partial(_purge_key, for_values, key, soft))
    for alias in everywhere if pages else ():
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


def run(steps: Sequence[Step]) -> Iterator[str]:
    """A sentence for each step, as it is done. It stops at the first failure."""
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
    if (found := backend.mark_stale(key) if soft else backend.delete(key)) is None:
        raise ConnectionError("Redis did not confirm it, and IGNORE_EXCEPTIONS hides the reason.")
    return bool(found)


def _problems(items: Iterable[str], check: Callable[[str], object]) -> list[str]:
    problems = []
    for item in items:
        try:
            item.encode()
            check(item)
        except (ValueError, ImproperlyConfigured) as error:
            names_it = repr(item[:40])[:-1] in str(error)
            problems.append(str(error) if names_it else f"{item!r} cannot be used: {error}")
    return problems


def _check_key(key: str) -> None:
    if not key:
        raise ValueError("a key cannot be empty.")


def _check_alias(alias: str) -> None:
    get_cache_unless_dummy(conf.one_of(tuple(settings.CACHES), alias, "The cache"))
