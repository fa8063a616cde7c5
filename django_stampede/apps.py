from django.apps import AppConfig
from django.core import checks

from django_stampede import hooks
from django_stampede.checks import check_caches, check_pages
from django_stampede.tracking.checks import check_tracking


class StampedeConfig(AppConfig):
    name = "django_stampede"
    verbose_name = "Stampede"

    def ready(self) -> None:
        checks.register(check_caches, checks.Tags.caches)
        checks.register(check_pages, checks.Tags.caches)
        checks.register(check_tracking, checks.Tags.caches)
        hooks.install()
