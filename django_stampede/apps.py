from contextlib import suppress
from pathlib import Path

from django.apps import AppConfig
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import request_started
from django.template import engines
from django.template.backends.django import DjangoTemplates
from django.utils.autoreload import BaseReloader, autoreload_started, file_changed

from django_stampede import hooks
from django_stampede.backends.base import update_trackers
from django_stampede.checks import check_caches, check_pages
from django_stampede.conf.pages import site_settings
from django_stampede.conf.release import forget_release
from django_stampede.tracking.policy import check_tracking


class StampedeConfig(AppConfig):
    name = "django_stampede"
    verbose_name = "Stampede"

    def ready(self) -> None:
        checks.register(check_caches, checks.Tags.caches)
        checks.register(check_pages, checks.Tags.caches)
        checks.register(check_tracking, checks.Tags.caches)
        hooks.install()
        update_trackers()  # for a cache that was used while the apps were being imported
        request_started.connect(_find_release)
        autoreload_started.connect(_watch_templates)


def _find_release(**kwargs: object) -> None:
    """Before the first request. Under ASGI a receiver runs on a thread, so the loop goes on."""
    with suppress(ImproperlyConfigured):  # raised again where a page needs the settings
        site_settings().key_suffix  # noqa: B018
    request_started.disconnect(_find_release)


def _watch_templates(sender: BaseReloader, **kwargs: object) -> None:
    """Under `runserver`, an edited template or translation starts a new release."""
    for folder in _other_engines_folders():
        sender.watch_dir(folder, "**/*")
    # Race: a request renders the old template for the new release. So this is connected last, and
    # runs after Django has dropped what it had loaded.
    # Test: test_a_new_release_starts_only_once_the_old_template_is_dropped
    file_changed.connect(_start_new_release)


def _start_new_release(file_path: Path, **kwargs: object) -> bool:
    """True tells the reloader that no restart is needed."""
    forget_release()
    site_settings.cache_clear()
    return file_path.suffix != ".py" and any(
        file_path.is_relative_to(folder) for folder in _other_engines_folders()
    )


def _other_engines_folders() -> list[Path]:
    """Django watches only its own engine's templates, as Jinja2 reloads by itself."""
    others = [engine for engine in engines.all() if not isinstance(engine, DjangoTemplates)]
    return [Path(folder).absolute() for engine in others for folder in engine.template_dirs]
