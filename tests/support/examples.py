"""Runs one page's examples against the shop: `python -m tests.support.examples docs/values.md`.

Besides being executed, settings are checked, views requested, warmers run and test cases run.
"""

import copy
import doctest
import inspect
import re
import sys
import unittest
from pathlib import Path
from types import ModuleType

import django
from django.apps import apps
from django.conf import settings
from django.core.management import call_command
from django.db.transaction import non_atomic_requests
from django.template import engines
from django.test import Client, RequestFactory, override_settings
from django.urls import clear_url_caches, get_resolver, path

SETTINGS = ("CACHES", "INSTALLED_APPS", "MIDDLEWARE", "STAMPEDE_PAGES")


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", Path(page).read_text(), re.MULTILINE | re.DOTALL)


def before_adoption():
    given = {name: copy.deepcopy(getattr(settings, name)) for name in SETTINGS}
    for name in ("INSTALLED_APPS", "MIDDLEWARE"):
        given[name] = [item for item in given[name] if not item.startswith("django_stampede")]
    return given


def run_python(source, names):
    known = set(names)
    exec(source, names)
    if assigned := {name: names[name] for name in SETTINGS if re.search(f"^{name}", source, re.M)}:
        with override_settings(**assigned):
            call_command("check", fail_level="WARNING", tags=["caches"])
    if "@warmer" in source:
        call_command("warm_cache")
    for name in names.keys() - known:
        if getattr(found := names[name], "__module__", None) != "example":
            continue
        if isinstance(found, type) and issubclass(found, unittest.TestCase):
            suite = unittest.defaultTestLoader.loadTestsFromTestCase(found)
            assert unittest.TextTestRunner().run(suite).wasSuccessful()
        elif (
            "request" in (parameters := inspect.signature(found).parameters)
            and "response" not in parameters
        ):
            request_view(found, name, {"pk": 1} if "pk" in parameters else {})


def request_view(view, name, arguments):
    get_resolver().url_patterns.append(path(f"{name}/", non_atomic_requests(view), arguments))
    clear_url_caches()
    first, second = Client().get(f"/{name}/"), Client().get(f"/{name}/")
    first_text, second_text = (
        re.sub(r"\b\w{64}\b", "token", page.text) for page in (first, second)
    )
    assert (first.status_code, first_text) == (200, second_text)


def run_session(source, names):
    session = doctest.DocTestParser().get_doctest(source, names, "example", None, 0)
    assert not doctest.DocTestRunner().run(session, clear_globs=False).failed
    names.update(session.globs)


def render_template(source, names):
    request = RequestFactory().get("/")
    request.user = apps.get_model("auth.User").objects.get()
    context = {"product": apps.get_model("shop.Product").objects.first()}
    assert engines["django"].from_string(source).render(context, request).strip()


RUNNERS = {"python": run_python, "pycon": run_session, "django": render_template}


def main(page):
    django.setup()
    settings.ALLOWED_HOSTS = ["testserver"]
    sys.modules["shop.models"] = sys.modules["testproject.shop.models"]
    sys.modules["example"] = module = ModuleType("example")  # on_each_visit imports from it
    (names := vars(module)).update(before_adoption())
    for language, source in blocks(page):
        if language in RUNNERS:
            RUNNERS[language](source, names)


if __name__ == "__main__":
    main(sys.argv[1])
