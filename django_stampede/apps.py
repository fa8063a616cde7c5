from django.apps import AppConfig
from django.core import checks

from django_stampede.checks import check_caches


class StampedeConfig(AppConfig):
    name = "django_stampede"
    verbose_name = "Stampede"

    def ready(self) -> None:
        checks.register(check_caches, checks.Tags.caches)
