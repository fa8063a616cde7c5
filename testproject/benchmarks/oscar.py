"""Three product pages, one with a review, for a visitor with no cookies. Each view is counted."""

from importlib.metadata import version

from testproject.benchmarks.real_sites.contenders import CACHALOT, LOCAL, OURS, UNCACHED
from testproject.benchmarks.real_sites.site import Site


def run(server):
    print(", ".join(f"{name} {version(name)}" for name in ("django-oscar", CACHALOT)))
    with Site("oscar_shop", server) as site:
        urls = [url for url in site.urls if url.startswith("/catalogue/black-")][:3]
        for is_far in (False, True):
            with site.running((UNCACHED, CACHALOT, OURS, LOCAL), is_far=is_far) as compare:
                yield compare(
                    "Oscar product page, first visit",
                    urls,
                    base=UNCACHED,
                    hitting=(OURS, LOCAL),
                    targets={} if is_far else {OURS: 0.15},
                )
        yield site.misses("Oscar product page", urls)
