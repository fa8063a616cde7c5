"""The guide's example is what the command prints."""

import re
import shlex

from django.shortcuts import render

from django_stampede.management.commands.explain_cache import Command
from testproject.servers import ROOT
from tests.support.examples import blocks
from tests.support.explaining import printed
from tests.tracking.library.models import Book

GUIDE = ROOT / "docs/explaining.md"


def test_the_example(site, templates, settings):
    examples, settings.ALLOWED_HOSTS = dict(blocks(GUIDE)), ["localhost"]
    templates(product=examples["htmldjango"])

    def view(request):
        context = {"product": Book.objects.first(), "offers": Book.objects.all()}
        return render(request, "product.html", context)

    site.cached(view, "product/")
    command, _, output = examples["console"].partition("\n")
    assert printed(command.split()[-1]).replace("library_book", "shop_product") == output


def test_each_flag_is_in_the_guide_and_its_commands_parse():
    text, parser = GUIDE.read_text(), Command().create_parser("manage.py", "explain_cache")
    commands = re.findall(r"^python manage.py explain_cache(.*)", text, re.MULTILINE)
    assert commands and all(parser.parse_args(shlex.split(flags)) for flags in commands)
    own = parser.format_usage().partition("[--version]")[0]
    assert [flag for flag in re.findall(r"--[a-z-]+", own) if f"`{flag}" not in text] == []
