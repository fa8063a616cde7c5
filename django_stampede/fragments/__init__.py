"""Caching part of a template: `{% cache_flexible %}`.

`caching.py` looks a fragment up, renders it on a miss, judges it by the same reasons as a page, and
stores it. It knows no template engine, only a `Body` that can be rendered. The rest is Django's
side: the tag (`tag.py`), its body (`body.py`), what a body passes to the page around it
(`effects.py`), and reading a template's fragments in one round trip (`prefetching.py`).
Jinja2's side is `jinja_body.py`, with its tag in `django_stampede/jinja2.py`.

A fragment is never refreshed in the background, because a template's context serves one thread.
"""
