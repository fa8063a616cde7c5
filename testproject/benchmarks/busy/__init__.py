"""Wagtail and Oscar with no tracking lists, read by Zipf's law while they are written to.

`BENCH_BUSY_SITES`, `BENCH_BUSY_URLS` and `BENCH_BUSY_VIEWS` make a smaller or a larger run.
`BENCH_BUSY_RECOMMENDED` is how many other products each of Oscar's product pages shows.
"""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version

import django

from testproject.benchmarks.busy import report

SITES = os.environ.get("BENCH_BUSY_SITES", "wagtail_site,oscar_shop").split(",")
URLS = int(os.environ.get("BENCH_BUSY_URLS", "1000"))
VIEWS = int(os.environ.get("BENCH_BUSY_VIEWS", "2000"))


def run(server):
    print(", ".join(f"{name} {version(name)}" for name in ("wagtail", "django-oscar")))
    for site in SITES:
        result = _in_its_own_process(site, server.url)
        print(*report.lines(result), sep="\n", flush=True)
    return ()


def _in_its_own_process(site, redis_url):
    """As each site has its own settings and apps."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_measure, site, folder, redis_url).result()


def _measure(site, folder, redis_url):
    os.environ.update(
        BENCH_SITE=site,
        SITE_FOLDER=folder,
        REDIS_URL=redis_url,
        DJANGO_SETTINGS_MODULE="testproject.benchmarks.busy.settings",
    )
    django.setup()
    from testproject.benchmarks.busy import traffic  # it needs the site's models

    return traffic.measure(site, URLS, VIEWS)
