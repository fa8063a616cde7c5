import io
import json

import pytest
from django.core.management import CommandError, call_command

from django_stampede.ops.warm import registry
from tests.support.site import Site


@pytest.fixture(autouse=True)
def no_warmers(monkeypatch):
    monkeypatch.setattr(registry, "_warmers", {})


@pytest.fixture(params=["decorator", "middleware"])
def site(request, settings, cache):
    return Site(settings, request.param, is_async=False)


@pytest.fixture
def run_command(cache):
    """Gives the command's output and its exit status."""

    def run(*args):
        out = io.StringIO()
        try:
            call_command("warm_cache", *map(str, args), stdout=out, stderr=out)
        except CommandError as error:
            return out.getvalue() or str(error), error.returncode
        return out.getvalue(), 0

    return run


@pytest.fixture
def warm(run_command):
    def run(*args):
        output, status = run_command("--json", *args)
        summary = json.loads(output)
        assert status == (1 if summary["failed"] else 0)
        summary["counts"] = summary["warmed"], summary["skipped"], summary["failed"]
        return summary

    return run
