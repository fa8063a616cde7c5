"""The pages that visitors have asked for most, according to the statistics."""

from collections import Counter

from django_stampede.core.counts import HOURS_KEPT, MAX_LABELS
from django_stampede.ops.stats.reading import (
    StatsUnavailable,
    counting_aliases,
    kept_hours,
    read_sheets,
)
from django_stampede.ops.warm.report import Result
from django_stampede.ops.warm.urls import BadSource, Url
from django_stampede.pages.keys import without_ignored
from django_stampede.pages.popularity import Listing

MAX_POPULAR = MAX_LABELS // 2  # as many as each hour is sure to keep


def popular_urls(limit: int) -> list[Url | Result]:
    """The most requested first, from every cache that has STATS on."""
    if not 1 <= limit <= MAX_POPULAR:
        raise BadSource(f"--popular must be from 1 to {MAX_POPULAR}.")
    if not (aliases := counting_aliases()):
        raise BadSource(
            '--popular needs statistics, which are off. Set STAMPEDE["STATS"] to True in the '
            "cache's settings. Until the site has run with that, use --sitemap or --urls-file."
        )
    requests: Counter[str] = Counter()
    try:
        for alias in aliases:
            for counts in read_sheets(alias, ["urls"], kept_hours()).values():
                requests.update(counts)
    except StatsUnavailable as problem:
        raise BadSource(str(problem)) from None
    if not requests:
        return [Result("--popular", "warning", f"no shared page was counted in {HOURS_KEPT} hours")]
    return [_url(Listing.loads(text)) for text, _ in requests.most_common(limit)]


def _url(listing: Listing) -> Url:
    scheme, host, script_name, path, query, language = listing
    # This release may ignore more parameters than the one that served it.
    return Url(scheme, host, path, without_ignored(query), script_name, language, is_counted=True)
