from django.apps import AppConfig
from django.core import checks

from django_stampede.checks import check_caches, check_pages


class StampedeConfig(AppConfig):
    name = "django_stampede"
    verbose_name = "Stampede"

    def ready(self) -> None:
        checks.register(check_caches, checks.Tags.caches)
        checks.register(check_pages, checks.Tags.caches)
