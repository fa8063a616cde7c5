"""The home page, a section and three articles. wagtail-cache would not store the form."""

from importlib.metadata import version

from testproject.benchmarks.real_sites.contenders import (
    CACHALOT,
    LOCAL,
    OURS,
    UNCACHED,
    WAGTAIL_CACHE,
)
from testproject.benchmarks.real_sites.site import Site


def run(server):
    print(", ".join(f"{name} {version(name)}" for name in ("wagtail", WAGTAIL_CACHE, CACHALOT)))
    with Site("wagtail_site", server) as site:
        urls, contenders = site.urls[:5], (UNCACHED, CACHALOT, WAGTAIL_CACHE, OURS, LOCAL)
        for is_far in (False, True):
            with site.running(contenders, is_far=is_far) as compare:
                yield compare(
                    "Wagtail, anonymous",
                    urls,
                    base=WAGTAIL_CACHE,
                    hitting=(WAGTAIL_CACHE, OURS, LOCAL),
                    targets={OURS: 0.65 if is_far else 1.1},
                )
                yield compare(
                    "Wagtail, logged in",
                    urls,
                    username="reader",
                    base=UNCACHED,
                    hitting=(OURS, LOCAL),
                    targets={} if is_far else {OURS: 0.14},
                )
        yield site.misses("Wagtail", urls)
