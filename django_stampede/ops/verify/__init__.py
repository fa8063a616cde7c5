"""Checking that the cache changes no page, for `verify_cache` and `assert_same_as_uncached`.

`comparing.py` asks for one page with the cache and without it, each time in a sandbox. `replies.py`
turns each response into text, with what must differ masked. The command's requests are sent by
`visitors.py`, and a test's by its own client. `report.py` sums up the comparisons for each visitor.
"""
