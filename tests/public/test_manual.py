import dataclasses
import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
from typing import get_args

import pytest

import django_stampede
from django_stampede import checks, conf, signals
from django_stampede.conf.pages import SiteSettings
from django_stampede.management.commands import cache_stats
from django_stampede.management.commands.warm_cache import Command
from django_stampede.ops.warm import sources
from testproject.run import Shop
from testproject.servers import ROOT
from tests.support.examples import RUNNERS, blocks

DOCS = ROOT / "docs"
WITH_EXAMPLES = [
    page for page in sorted(DOCS.glob("*.md")) if any(kind in RUNNERS for kind, _ in blocks(page))
]
SHOP = {"DJANGO_SETTINGS_MODULE": "testproject.settings"}


@pytest.fixture(scope="module")
def stocked_database(tmp_path_factory):
    database = tmp_path_factory.mktemp("shop") / "shop.sqlite3"
    Shop({**SHOP, "SHOP_DATABASE": str(database), "REDIS_URL": ""}).manage(
        "stock_shop", "--seconds=0.001"
    )
    return database


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
@pytest.mark.slow
def test_the_examples_run(page, stocked_database, start_server, tmp_path):
    database = shutil.copy(stocked_database, tmp_path)
    env = {**os.environ, **SHOP, "SHOP_DATABASE": database, "REDIS_URL": start_server().url}
    command = [sys.executable, "-m", "tests.support.examples", page]
    assert subprocess.run(command, env=env, cwd=ROOT).returncode == 0


@pytest.mark.parametrize("page", ["warming.md", "operations.md"])
def test_the_warming_commands_parse(page):
    commands = re.findall(r"^python manage.py warm_cache(.*)", (DOCS / page).read_text(), re.M)
    parser = Command().create_parser("manage.py", "warm_cache")
    assert commands and all(parser.parse_args(shlex.split(flags)) for flags in commands)


def flags_in(code):
    return re.findall(r'"(--[a-z-]+)"', inspect.getsource(code))


def test_each_public_name_is_in_the_manual():
    keys = [f.name.upper() for s in (conf.Settings, SiteSettings) for f in dataclasses.fields(s)]
    check_ids = re.findall(r'id="stampede\.(\w+)"', inspect.getsource(checks))
    expected = {
        "reference.md": [*django_stampede.__all__, *keys, *check_ids],
        "monitoring.md": [*get_args(signals.CacheEventKind), *flags_in(cache_stats)],
        "warming.md": flags_in(Command) + flags_in(sources),
    }
    texts = {page: (DOCS / page).read_text() for page in expected}
    assert [name for page in expected for name in expected[page] if name not in texts[page]] == []


def leads_somewhere(link):
    path, _, anchor = link.partition("#")
    if not anchor or not (ROOT / path).exists():
        return (ROOT / path).exists()
    headings = re.findall(r"^#+ (.*)", (ROOT / path).read_text(), re.M)
    return anchor in [re.sub(r"[^\w -]", "", name).replace(" ", "-").lower() for name in headings]


def test_each_link_into_the_manual_leads_somewhere():
    """mkdocs checks only the links between the manual's own pages."""
    files = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("django_stampede/**/*.py")]
    text = "\n".join(file.read_text() for file in files)
    links = set(re.findall(r"\bdocs/[\w/-]+\.\w+(?:#[\w-]+)?", text))
    assert "docs/index.md#terms" in links
    assert [link for link in sorted(links) if not leads_somewhere(link)] == []
