"""A fragment that passes something to the page around it."""

import subprocess
import sys

import django
import pytest
from django.template import Context, Engine
from sekizai.context import SekizaiContext

from testproject.servers import ROOT
from tests.support.callers import Loader
from tests.support.layers import warnings_in

TEMPLATES = {
    "uses": "{{ x }}",
    "other": "{{ y }}",
    "extends": "{% extends 'uses' %}",
    "partials": "{% partialdef p %}{{ x }}{% endpartialdef %}",
}
has_partials = pytest.mark.skipif(django.VERSION < (6, 0), reason="Partials came with Django 6.0.")
ENGINE = Engine(
    loaders=[("django.template.loaders.locmem.Loader", TEMPLATES)],
    builtins=[
        "django_stampede.templatetags.stampede",
        "sekizai.templatetags.sekizai_tags",
        "tests.support.tags",
    ],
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
        ('{% include "extends" %}', "1", 2),
        ("{% look_up 'x' %}", "1", 2),
        ("{% render_flattened 'uses' %}", "1", 2),
        pytest.param('{% include "partials#p" %}', "1", 2, marks=has_partials),
        ("{% render_flattened 'other' %}", "", 1),
        ("{% if 0 %}{{ x }}{% endif %}", "", 1),
        ('{% include "other" %}{{ y.x }}x', "x", 1),
        ("{% firstof 2 as x %}{{ x }}", "2", 1),
    ],
)
def test_a_variable_that_it_sets_matters_if_the_page_uses_it(cache, after, output, runs):
    page, load = ENGINE.from_string(cached("{% firstof 1 as x %}") + after), Loader("")
    got = [page.render(SekizaiContext({"load": load, "name": "uses"})) for _ in range(2)]
    assert (got, load.runs) == ([output] * 2, runs)


@has_partials
def test_a_partial_from_further_up_may_use_it(cache):
    source = TEMPLATES["partials"] + cached("{% firstof 1 as x %}") + "{% partial p %}"
    page = ENGINE.from_string(source)
    assert [page.render(Context()) for _ in range(3)] == ["1"] * 3


def test_a_child_block_may_use_it(cache, caplog):
    base = ENGINE.from_string(cached("{% firstof 1 as x %}") + "{% block a %}{% endblock %}")
    page = ENGINE.from_string("{% extends base %}{% block a %}{{ x }}{% endblock %}")
    assert [page.render(Context({"base": base})) for _ in range(4)] == ["1"] * 4
    (warning,) = warnings_in(caplog)
    assert "passes the variable 'x'" in warning


def test_a_use_that_first_comes_after_a_hit_gets_that_visitors_value(cache):
    fragment = cached("{% firstof name as x %}")
    page = ENGINE.from_string(f"{{% for name in names %}}{fragment}{{% endfor %}}".replace(
        "{% endfor %}", "{% if show %}{{ x }}{% endif %}{% endfor %}"
    ))  # fmt: skip
    assert page.render(Context({"names": ["ann"]})) == ""
    assert page.render(Context({"names": ["bob", "cy"], "show": True})) == "bobcy"


def test_it_passes_through_a_fragment_around(cache):
    outer = "{% cache_flexible 60 600 outer %}" + cached("{% firstof 1 as x %}")
    page = ENGINE.from_string(outer + "{% endcache_flexible %}{% if show %}{{ x }}{% endif %}")
    assert [page.render(Context({"show": n})) for n in range(4)] == ["", "1", "1", "1"]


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
