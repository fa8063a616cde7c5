"""`verify_cache`, and its twin for tests."""

import itertools
import json
import threading
from io import StringIO

import pytest
from csp.constants import NONCE
from django.contrib.auth.models import Group, User
from django.contrib.sessions.models import Session
from django.core.cache import cache as default_cache
from django.core.management import CommandError, call_command
from django.http import HttpRequest, HttpResponse
from django.middleware.csrf import get_token
from django.template.response import TemplateResponse
from django.test import AsyncClient

from django_stampede import untracked
from django_stampede.testing import assert_same_as_uncached, make_stale
from tests.support.fragments import fragment, source
from tests.support.layers import add_layer
from tests.support.site import Site, from_template, is_hit, template
from tests.support.warming import urlset, visit

URL = "http://testserver/page/"


@pytest.fixture
def site(settings, cache, db):
    User.objects.create(username="ann")
    return Site(settings, "middleware", is_async=False)


def run(*args):
    out = StringIO()
    try:
        call_command("verify_cache", *args, stdout=out, stderr=out)
    except CommandError as error:
        return out.getvalue() or str(error), error.returncode
    return out.getvalue(), 0


def verify(*args):
    output, status = run(URL, "--json", *args)
    report = json.loads(output)
    assert status == int(bool(report["differs"] or report["failed"]))
    return report


def groups(request):
    with untracked():  # so that a write leaves the page old
        return ",".join(Group.objects.values_list("name", flat=True))


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
def test_a_page_with_holes_and_tokens_is_the_same_for_all(site, tmp_path, encoding):
    text = (
        "{% load stampede %}{{ groups }}{% csrf_token %}{% nocache %}{{ user }}{% endnocache %}"
        + "." * 300
    )
    (tmp_path / "page.html").write_text(text)
    site.settings.TEMPLATES = [{**site.settings.TEMPLATES[0], "DIRS": [tmp_path]}]
    site.cached(lambda request: TemplateResponse(request, "page.html", {"groups": groups(request)}))
    output, status = run(URL, "--user=ann", f"--header=Accept-Encoding: {encoding}")
    assert (output.splitlines(), status) == (
        [
            "Visitor  Pages  Hits  Queries  Without cache  Differ",
            "guest        1     1        0              1       0",
            "ann          1     1        2              3       0",
            "",
            "No page differs.",
        ],
        0,
    )


def test_a_page_that_has_missed_a_write_is_shown_with_its_diff(site):
    site.page(lambda request: f"{'x' * 500}<{groups(request)}>{'y' * 500}")
    site.get()
    Group.objects.create(name="new")
    output, status = run(URL)
    removed, added = output.splitlines()[-2:]
    assert (status, f"DIFFERS: {URL} for guest" in output) == (1, True)
    assert removed.startswith("  -...x") and "<new>" in removed and "<>" in added
    assert len(removed) < 200


def test_a_fragment_is_skipped_too_also_without_its_request(site):
    page = template(source(fragment("side")))
    site.settings.STAMPEDE_PAGES = {"EXCLUDE_PATHS": ["^/page/"]}
    site.route(lambda request: HttpResponse(page.render({"text": groups(request)})))
    site.get()
    Group.objects.create(name="new")
    assert verify()["differs"][0]["lines"] == ["-new", "+"]


def test_a_page_that_knows_the_user_unseen_differs_for_that_user(site):
    known = {}
    add_layer(site, lambda request: known.update(name=str(request.user)))
    site.page(lambda request: known["name"])
    (found,) = verify("--user=ann")["differs"]
    assert (found["visitor"], found["lines"]) == ("ann", ["-ann", "+AnonymousUser"])


def test_another_visitors_token_is_not_masked(site):
    view = site.page(get_token(HttpRequest()))
    site.get()
    view.value = get_token
    removed, added = verify()["differs"][0]["lines"][-2:]
    assert (removed, len(added)) == ("-<csrf token>", 65)


@pytest.mark.parametrize(
    ("change", "line"),
    [
        (lambda response: response.set_cookie("seen", "1"), "-set-cookie: seen=1; path=/"),
        (lambda response: response.setdefault("X-New", "1"), "-x-new: 1"),
        (lambda response: response.setdefault("Vary", "Accept"), "-vary: accept"),
        (lambda response: setattr(response, "status_code", 403), "-HTTP 403"),
    ],
)
def test_the_status_headers_and_cookies_count(site, change, line):
    changes = []

    def view(request):
        response = HttpResponse()
        for each in changes:
            each(response)
        return response

    site.cached(view)
    site.get()
    changes.append(change)
    assert line in verify()["differs"][0]["lines"]


def test_what_the_decorators_options_add_is_no_difference(site):
    site.through = "decorator"
    site.page(lambda request: str(request.user), per_user=True, browser_ttl=5)
    report = verify("--user=ann")
    assert [(each["hits"], each["differs"]) for each in report["visitors"]] == [(1, 0)] * 2


def test_a_page_that_changes_by_itself_is_named_and_does_not_fail(site):
    numbers = itertools.count()
    site.page(lambda request: str(next(numbers)))
    output, status = run(URL)
    assert (f"UNSTABLE: {URL}" in output, status) == (True, 0)


@pytest.mark.parametrize("engine", ["db", "cache", "cached_db"])
def test_no_session_or_row_is_left(site, cache, engine):
    site.settings.SESSION_ENGINE = f"django.contrib.sessions.backends.{engine}"

    def view(request):
        request.session["seen"] = True
        return Group.objects.create(name="made").name

    site.page(view)
    report = verify("--user=ann")
    assert [each["misses"] for each in report["visitors"]] == [{"session": 1}] * 2
    assert not (report["differs"] or report["unstable"])
    assert not (Session.objects.exists() or Group.objects.exists() or cache.keys("*sessions*"))
    assert User.objects.get().last_login is None


@pytest.mark.parametrize("command", ["verify_cache", "explain_cache"])
def test_nothing_is_stored_from_rows_that_are_rolled_back(site, cache, command):
    def before(request):
        default_cache.remember("before", 60, lambda: "kept")
        Group.objects.create(name="ghost")

    def view(request):
        default_cache.set("plain", groups(request))
        value = default_cache.remember("value", 60, lambda: groups(request))
        return template(source(fragment("side"))).render({"text": value})

    add_layer(site, before)
    site.page(view)
    call_command(command, URL, "--user=ann", stdout=StringIO())
    assert cache.get_many(["before", "plain", "value"]) == {"before": "kept"}
    assert not cache.keys("stampede.page*") + cache.keys("stampede.fragment*")
    default_cache.set("plain", "works again")
    assert cache.get("plain") == "works again"


def test_a_refresh_that_it_starts_is_rolled_back_too(site):
    view = site.page()
    site.get()
    make_stale("/page/")
    threads = []

    def write(request):
        threads.append(threading.get_ident())
        return Group.objects.create(name="made") and "page"

    view.value = write
    assert (verify()["visitors"][0]["hits"], Group.objects.count()) == (1, 0)
    assert threads == [threading.get_ident()] * 2


def test_a_page_that_writes_is_sent_to_warm_cache(site):
    site.page(lambda request: Group.objects.get_or_create(name="thumbnail")[0].name)
    assert "run warm_cache" in run(URL)[0]
    call_command("warm_cache", url=URL, verbosity=0)
    assert verify()["visitors"][0]["hits"] == 1


def test_an_async_view(site):
    async def view(request):
        with untracked():
            return HttpResponse(str(await Group.objects.acount()))

    site.cached(view)
    (totals,) = verify()["visitors"]
    assert (totals["hits"], totals["queries"], totals["uncached_queries"]) == (1, 0, 1)
    Group.objects.create(name="new")
    assert verify()["differs"][0]["lines"] == ["-1", "+0"]


def test_a_nonce_is_masked(site):
    site.settings.MIDDLEWARE = ["csp.middleware.CSPMiddleware", *site.settings.MIDDLEWARE]
    site.settings.CONTENT_SECURITY_POLICY = {"DIRECTIVES": {"script-src": [NONCE]}}
    site.page(lambda request: f'<script nonce="{request.csp_nonce}"></script>')
    report = verify()
    assert (report["visitors"][0]["hits"], report["differs"], report["unstable"]) == (1, [], [])


def test_a_whole_url_gives_the_site_of_a_sitemap(site):
    site.page()
    site.page(at="")
    site.route(lambda request: HttpResponse(urlset(2)), "sitemap.xml")
    output, _ = run("https://shop.example/", "--sitemap=/sitemap.xml", "--json")
    assert json.loads(output)["visitors"][0]["hits"] == 2
    assert is_hit(visit(site))


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "Name the pages"),
        ([URL, "--user=nobody"], "no user 'nobody'"),
        (["http://other.invalid/"], "ALLOWED_HOSTS"),
        (["/broken/"], "HTTP 500"),
        (["--sitemap=/none.xml"], "HTTP 404"),
    ],
)
def test_what_cannot_be_compared_fails_with_its_cause(site, args, cause):
    site.page(lambda request: 1 / 0, at="broken/")
    output, status = run(*args)
    assert (cause in output, "No page differs" in output, status) == (True, False, 1)


def test_the_assertion(site):
    numbers = itertools.count()
    site.cached(lambda request: HttpResponse(groups(request) + get_token(request)))
    site.cached(from_template("{{ user }}"), "user/")
    site.page(lambda request: str(next(numbers)), at="count/")
    client = site.visitor("ann").client
    for url in ("/page/", "/user/"):
        assert_same_as_uncached(client, url)
    assert list(client.cookies) == ["sessionid"]
    Group.objects.create(name="new")
    with pytest.raises(AssertionError, match=r"differs without.*\n-new<csrf token>\n\+<csrf"):
        assert_same_as_uncached(client, "/page/")
    with pytest.raises(AssertionError, match="cannot be compared"):
        assert_same_as_uncached(client, "/count/")
    with pytest.raises(TypeError, match="AsyncClient"):
        assert_same_as_uncached(AsyncClient(), "/page/")


def test_the_assertion_needs_no_database(settings, cache, client):
    view = Site(settings, "decorator", is_async=False).page()
    assert_same_as_uncached(client, "/page/")
    assert view.runs == 2
