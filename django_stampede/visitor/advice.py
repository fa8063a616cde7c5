"""Warnings for a rule that stops or splits caching, so that no site loses its hits in silence."""

import logging
from collections.abc import Mapping

from django.core.signals import setting_changed

from django_stampede.pages.config import header_name, site_settings
from django_stampede.pages.explainer import current_explainer
from django_stampede.pages.record import ATTRIBUTE
from django_stampede.runtime.primitives import BoundedDict
from django_stampede.visitor.dependence import Dependence
from django_stampede.visitor.outer import Additions
from django_stampede.visitor.reads import EVERY

logger = logging.getLogger("django_stampede")
_warned: BoundedDict[bool] = BoundedDict()
# By page key and input: a hash of the first value that a page was stored for.
_first_values: BoundedDict[int] = BoundedDict()


def _forget(**kwargs: object) -> None:
    global _warned, _first_values
    _warned, _first_values = BoundedDict(), BoundedDict()


setting_changed.connect(_forget)


def warn_once(subject: str, about: str, message: str) -> None:
    if not (_warned.get(key := f"{subject} {about}") or current_explainer.get()):
        _warned.put(key, True)
        logger.warning("%s %s", subject, message)


def shown_name(key: str) -> str:
    return header_name(key).title() if key.startswith("HTTP_") else key


def always_bypasses(key: str) -> bool:
    """Whether requests with this META key go past the cache, whatever a page reads."""
    return key == "HTTP_AUTHORIZATION" or key in site_settings().bypass_headers


def _if_unchanged(name: str, setting: str) -> str:
    return f'If it does not change the page, add {name!r} to STAMPEDE_PAGES["{setting}"].'


def about_reads(view: str, found: Dependence) -> None:
    subject = f"The view {view}"
    for key, line in found.personal.items():
        what = "all of the request's headers" if key == EVERY else repr(key)
        allow = _if_unchanged(key, "IGNORE_HEADERS")
        warn_once(subject, key, f"is not cached, because {line} read {what}. {allow}")
    for key, line in found.absent.items():
        if always_bypasses(key):
            continue
        name = shown_name(key)
        message = (
            f"is cached only for requests without {name!r}, because {line} read it. "
            f'{_if_unchanged(name, "IGNORE_HEADERS")} For a page per value, use "VARY_HEADERS".'
        )
        warn_once(subject, key, message)


def about_objects(view: str, found: Dependence) -> None:
    for name, line in found.objects.items():
        message = f"is not cached, because {line} read 'request.{name}' outside any hole."
        warn_once(f"The view {view}", name, f"{message} {_if_unchanged(name, 'SHARED_ATTRIBUTES')}")


def about_splits(view: str, page_key: str, found: Dependence, values: Mapping[str, object]) -> None:
    """`values` has this request's for each input that the site did not ask to vary on."""
    for name, value in values.items():
        key, seen = f"{page_key} {name}", hash(repr(value))
        if (first := _first_values.get(key)) is None:
            _first_values.put(key, seen)
        elif first != seen:
            if attribute := name.partition(ATTRIBUTE)[2]:
                what, allow = f"request.{attribute}", _if_unchanged(attribute, "SHARED_ATTRIBUTES")
            else:
                what, allow = name.title(), _if_unchanged(name.title(), "IGNORE_HEADERS")
            message = f"has a page for each {what!r}, because {found.variant[name]} read it."
            warn_once(f"The view {view}", name, f"{message} {allow}")


def about_additions(view: str, added: Additions) -> None:
    subject, layer = f"The view {view}", "outer middleware or a decorator"
    for name in map(str.title, added.vary):
        message = f"has a page for each {name!r}, because {layer} added it to Vary."
        warn_once(subject, name, f"{message} {_if_unchanged(name, 'IGNORE_HEADERS')}")
    for refusal in added.refusals:
        message = f"was not cached, because {layer} added {refusal} to its response."
        warn_once(subject, refusal.reason, f"{message} If that is meant, @cache_exempt says so.")
