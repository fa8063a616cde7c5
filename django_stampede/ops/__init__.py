"""What an operator does to a cache, apart from the code that serves requests.

- `explain/` renders a page once, and says whether it can be cached and why.
- `verify/` compares cached pages with uncached renders. It and `explain/` send their requests in
  `sandbox.py`.
- `warm/` builds entries before visitors ask for them.
- `stats/` reads and sums the counts that all processes have stored.
- `purge.py` removes entries, or marks them stale.

A call comes from a management command or from `contrib/`, which parse the input and show the
result. The work is done here, through the same backends and page engine as live traffic.
"""
