"""`explain_cache` and the toolbar's panel: why a page is not shared, line by line.

`pages.py` sends a replay that is rendered and judged as on an empty cache, with nothing stored
(`dry_run.py`) and nothing left behind (`../sandbox.py`). The same capture and the same table of
reasons decide as for a visitor. This package only adds where each thing happened (`trace.py`,
`places.py`), joins the two (`causes.py`), and reports it (`summary.py`, `text.py`, `panel.py`).
"""
