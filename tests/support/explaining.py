"""Running explain_cache, and reading its report."""

import inspect
import json
from io import StringIO

from django.core.management import call_command
from django.shortcuts import render


def printed(*arguments):
    call_command("explain_cache", *arguments, stdout=(out := StringIO()))
    return out.getvalue()


def report(*arguments):
    return json.loads(printed(*arguments, "--json"))


def explain(*flags, url="/page/"):
    return report(url, *flags)["pages"][0]


def causes(page, *effects):
    """By detail and name, the lines of each. Notes count only where they are asked for."""
    return {
        (cause["detail"], cause["name"]): [place["at"] for place in cause["places"]]
        for cause in page["causes"]
        if cause["effect"] in (effects or ("stops", "limits", "splits"))
    }


def line_of(function, text):
    """Where this text is in the function, as the report gives it."""
    lines, first = inspect.getsourcelines(function)
    offset = next(number for number, line in enumerate(lines) if text in line)
    return f"{function.__module__.replace('.', '/')}.py:{first + offset}"


def page_view(request):
    return render(request, "page.html")
