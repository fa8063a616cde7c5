"""Building entries before visitors ask for them, for `manage.py warm_cache`.

1. Find what to warm. `registry.py` has the project's `@warmer` functions, which yield keys.
   `sources.py` collects URLs from the arguments, the statistics, files (`lists.py`) and sitemaps
   (`sitemaps.py`), and `urls.py` parses each one.
2. Make a task for each. `keys.py` rebuilds a key. `pages.py` replays a first visit to a page, once
   for each kind of browser that gets its own variant (`clients.py`). Both take the same leases as
   live traffic, so warming never builds an entry that a visitor is already building.
3. `runner.py` runs the tasks on a few threads, and `report.py` sums up their results.

Keys and URLs flow through these steps as a stream. A source that cannot be read puts a failed
result in the stream in place of a task, so the rest of the run goes on.
"""
