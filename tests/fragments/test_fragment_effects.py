"""A fragment that passes something to the page around it."""

import subprocess
import sys

import pytest
from django.template import Context, Engine
from sekizai.context import SekizaiContext

from testproject.servers import ROOT
from tests.support.callers import Loader
from tests.support.layers import warnings_in

ENGINE = Engine(
    loaders=[("django.template.loaders.locmem.Loader", {"uses": "{{ x }}", "other": "{{ y }}"})],
    builtins=["django_stampede.templatetags.stampede", "sekizai.templatetags.sekizai_tags"],
)


def cached(body, options=""):
    return f"{{% cache_flexible 60 600 f {options} %}}{{{{ load }}}}{body}{{% endcache_flexible %}}"


def test_a_sekizai_block_gets_its_part_each_time(cache, caplog):
    adds = '{% addtoblock "js" %}app.js{% endaddtoblock %}'
    # The first page has the script already, so that the fragment changes nothing there.
    for before in (adds, "", ""):
        page = ENGINE.from_string('{% render_block "js" %}' + before + cached(adds))
        assert page.render(SekizaiContext()).split() == ["app.js"]
    (warning,) = warnings_in(caplog)
    assert "sekizai" in warning


@pytest.mark.parametrize(
    ("after", "output", "runs"),
    [
        ("{{ x }}", "1", 2),
        ("{% if x %}1{% endif %}", "1", 2),
        ('{% include "uses" %}', "1", 2),
        ("{% include name %}", "1", 2),
        ('{% include "other" %}{{ y.x }}x', "x", 1),
        ("{% firstof 2 as x %}{{ x }}", "2", 1),
    ],
)
def test_a_variable_that_it_sets_matters_if_the_page_uses_it(cache, after, output, runs):
    page, load = ENGINE.from_string(cached("{% firstof 1 as x %}") + after), Loader("")
    got = [page.render(SekizaiContext({"load": load, "name": "uses"})) for _ in range(2)]
    assert (got, load.runs) == ([output] * 2, runs)


def test_a_list_that_it_adds_to_is_filled_each_time(cache):
    for _ in range(2):
        assets = {"js": []}
        context = Context({"assets": assets, "load": lambda a=assets: a["js"].append("app.js")})
        ENGINE.from_string(cached("")).render(context)
        assert assets == {"js": ["app.js"]}


def test_a_fragment_may_name_256_tags(cache):
    page, load = ENGINE.from_string(cached("", "tags=tags")), Loader("")
    for _ in range(2):
        page.render(Context({"load": load, "tags": [f"t{n}" for n in range(256)]}))
    assert load.runs == 1


# Each in a process of its own: installing either patches Django's templates or models for good.
@pytest.mark.slow
@pytest.mark.parametrize("package", ["components", "wagtail"])
def test_with_the_real_package(package):
    pytest.importorskip({"components": "django_components", "wagtail": "wagtail"}[package])
    command = [sys.executable, "-m", "tests.support.real_fragments", package]
    assert subprocess.run(command, cwd=ROOT, timeout=110).returncode == 0
