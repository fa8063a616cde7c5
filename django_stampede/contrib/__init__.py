"""Integrations with other packages. Each is optional, and imports its package only when used.

- `admin/` adds a page with statistics and a purge form to Django's admin.
- `toolbar.py` is a panel for django-debug-toolbar.
- `opentelemetry.py` records each `cache_event` as a metric.

The other package calls in, and these modules get their data from `ops/` or from the signal.
"""
