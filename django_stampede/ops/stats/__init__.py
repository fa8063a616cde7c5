"""Reading the statistics, for `cache_stats`, the admin page and `warm_cache --popular`.

Each process counts its hits and misses and adds them to hourly sheets in the cache (see
`core/counts.py`). `summary.summarize()` reads those sheets and sums them into a `StatsSummary`.
`report.py` turns that into text or JSON.
"""
