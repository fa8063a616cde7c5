"""There are no tables. A site with the admin page gets one model, to hold its permissions."""

from django_stampede.contrib.admin import is_wanted

if is_wanted():
    from django_stampede.contrib.admin.models import Cache  # noqa: F401
