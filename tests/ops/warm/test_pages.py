import gzip
import io
import itertools

import pytest
from django.contrib.sitemaps import Sitemap, views
from django.http import HttpResponse
from django.urls import path
from django.utils import translation
from django.utils.cache import patch_cache_control
from django.views.decorators.gzip import gzip_page
from rest_framework.decorators import api_view, renderer_classes
from rest_framework.renderers import JSONRenderer
from rest_framework.response import Response

from django_stampede.testing import assert_cache_status, capture_refreshes
from tests.support import site as urlconf
from tests.support.layers import add_layer
from tests.support.site import from_template, is_hit
from tests.support.warming import BASE, urlset, visit


def test_the_first_real_visitor_over_https_gets_a_hit(site, warm, settings):
    settings.SECURE_SSL_REDIRECT = True
    page = site.page(lambda request: translation.get_language())
    args = "--url=/page/", BASE, "--language=en", "--language=de"
    assert warm(*args, "--dry-run")["would_warm"] == 2
    assert warm(*args)["counts"] == (2, 0, 0)
    answers = [visit(site, accept_language=code) for code in ("en-US,en;q=0.9", "de-AT")]
    assert [(is_hit(a), a.content) for a in answers] == [(True, b"en"), (True, b"de")]
    assert (warm(*args)["counts"], page.runs) == ((0, 2, 0), 2)
    assert warm(*args, "--force")["counts"] == (2, 0, 0)


def test_a_page_that_was_not_stored_has_its_reason(site, warm):
    site.page(from_template("{{ csrf_token|upper }}"), at="form/")
    site.page(KeyError("boom"), at="broken/")
    urls = ["/form/", "/broken/", "/form", "/none/", "https://elsewhere.test/"]
    summary = warm(BASE, "--concurrency=1", *(f"--url={url}" for url in urls))
    assert [item["reason"] for item in summary["not_stored"] + summary["failures"]] == [
        "not cacheable (csrf)",
        "KeyError: 'boom'",
        "HTTP 301, a redirect to /form/",
        "HTTP 404",
        "the host 'elsewhere.test' is not in ALLOWED_HOSTS",
    ]


def test_a_forced_page_that_fails_keeps_the_old_one(site, warm):
    page = site.page("old")
    warm(BASE, "--url=/page/")
    page.value = lambda request: HttpResponse(status=503)
    assert warm(BASE, "--url=/page/", "--force")["counts"] == (0, 0, 1)
    assert visit(site).content == b"old"


MESSY = (
    "\ufeff# the best pages\r\n\r\n  HTTPS://Shop.Example:443/päge/#top \r\n"
    "https://shop.example/p%C3%A4ge/\r\n\t/päge/?q=grün&utm_source=x  # with a query\r\n"
    "shop.example/news\r\n"
)


@pytest.mark.parametrize("stdin", [False, True])
def test_a_list_as_people_save_it(site, warm, tmp_path, monkeypatch, stdin):
    page = site.page(at="päge/")
    (file := tmp_path / "urls.txt").write_bytes(MESSY.encode())
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(MESSY.encode())))
    summary = warm(BASE, "--urls-file", "-" if stdin else file)
    assert (summary["counts"], page.runs) == ((2, 0, 1), 2)
    assert summary["failures"][0]["target"].endswith("line 6")
    assert is_hit(visit(site, "/päge/"))
    assert is_hit(visit(site, "/päge/?q=gr%C3%BCn"))


def test_a_list_in_another_encoding_is_refused(run_command, tmp_path):
    (file := tmp_path / "urls.txt").write_text("/a/", encoding="utf-16")
    assert "Save it as UTF-8" in run_command(BASE, "--urls-file", file)[0]


class Pages(Sitemap):
    limit = 2

    def items(self):
        return list(range(5))

    def location(self, item):
        return f"/page/?n={item}"


@pytest.mark.parametrize("start", ["/sitemap.xml", "/index.xml"])
def test_sitemap_indexes_and_pagination(site, warm, settings, start):
    settings.INSTALLED_APPS = [*settings.INSTALLED_APPS, "django.contrib.sitemaps"]
    page, maps = site.page(), {"sitemaps": {"pages": Pages}}
    urlconf.urlpatterns += [
        path("sitemap.xml", views.sitemap, maps),
        path("index.xml", views.index, {**maps, "sitemap_url_name": "section"}),
        path("map-<section>.xml", views.sitemap, maps, name="section"),
    ]
    assert (warm(BASE, f"--sitemap={start}")["counts"], page.runs) == ((5, 0, 0), 5)


def test_an_index_that_lists_itself_and_a_gzipped_map_are_read_once(site, warm):
    listed = "".join(
        f"<sitemap><loc>https://shop.example/{n}</loc></sitemap>" for n in ("i.xml", "m.xml.gz") * 2
    )
    image = '<i:image xmlns:i="urn:i"><i:loc>https://cdn.example/a.png</i:loc></i:image>'
    index = site.page(f"<sitemapindex>{listed}</sitemapindex>", at="i.xml")
    zipped = site.page(
        lambda r: HttpResponse(gzip.compress(urlset(2, image).encode())), at="m.xml.gz"
    )
    site.page()
    assert warm("--sitemap=https://shop.example/i.xml")["counts"] == (1, 0, 0)
    assert index.runs == zipped.runs == 1


@pytest.mark.parametrize("site", ["decorator"], indirect=True)
@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (lambda: urlset(50_001), "50,000"),
        (lambda: " " * (50 * 2**20 + 1), "50 MB"),
        (lambda: '<!DOCTYPE u [<!ENTITY e "x">]><urlset>&e;</urlset>', "entities"),
        (lambda: "<html></html>", "not a sitemap"),
        (lambda: "<urlset>", "well-formed"),
    ],
)
def test_a_sitemap_is_held_to_the_protocol(site, warm, content, reason):
    site.route(lambda request: HttpResponse(content()), "s.xml")
    (failure,) = warm(BASE, "--sitemap=/s.xml")["failures"]
    assert reason in failure["reason"]


FIREFOX = {
    "accept": "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8",
    "accept_encoding": "gzip, deflate, br, zstd",
}


@pytest.mark.parametrize(
    "view",
    [
        gzip_page(lambda request: HttpResponse("x" * 500)),
        api_view()(renderer_classes([JSONRenderer])(lambda request: Response({}))),
    ],
)
def test_a_page_that_varies_on_what_is_accepted_is_warmed_for_browsers(site, warm, view):
    site.cached(view)
    assert warm(BASE, "--url=/page/")["counts"] == (1, 0, 0)
    assert is_hit(visit(site, **FIREFOX))
    assert is_hit(visit(site))
    assert warm(BASE, "--url=/page/")["counts"] == (0, 1, 0)
    headers = "--header=Accept: application/json", "--header=accept-encoding:gzip"
    assert warm(BASE, "--url=/page/", *headers)["counts"] == (1, 0, 0)
    assert is_hit(visit(site, accept="application/json", accept_encoding="gzip"))


@pytest.mark.parametrize("header", ["Accept", "A: b\nC: d", "Host: other.example"])
def test_a_bad_header_is_refused(run_command, header):
    output, status = run_command(BASE, "--url=/page/", f"--header={header}")
    assert (output.startswith("--header"), status) == (True, 1)


def test_force_leaves_no_other_variant_fresh_and_all_that_it_warmed(site, warm):
    site.page(lambda request: request.headers.get("HX-Request", "page"))
    for url in ("/page/?n=1", "/page/?n=2"):
        visit(site, url, hx_request="true")
    with capture_refreshes(execute=False):
        warm(BASE, "--url=/page/?n=1", "--force")
        assert_cache_status(visit(site, "/page/?n=1", hx_request="true"), "stale")
        assert_cache_status(visit(site, "/page/?n=2", hx_request="true"), "hit")
        urls, languages = ("/page/?n=1", "/page/"), ("--language=en", "--language=de")
        warm(BASE, *(f"--url={url}" for url in urls), *languages, "--force", "--concurrency=1")
        for url, language in itertools.product(urls, ("en", "de")):
            assert_cache_status(visit(site, url, accept_language=language), "hit")


def test_an_asgi_site_under_a_script_name_is_warmed(site, warm, settings):
    settings.FORCE_SCRIPT_NAME, settings.ASGI_APPLICATION = "/shop", "shop.asgi.application"
    site.page(lambda request: request.scope["type"])
    assert warm("--url=http://testserver/shop/page/")["counts"] == (1, 0, 0)
    site.is_async = True
    assert is_hit(site.get())


def test_a_page_that_outer_middleware_makes_private_is_reported(site, warm):
    add_layer(site, after=lambda request, response: patch_cache_control(response, private=True))
    site.page()
    assert warm(BASE, "--url=/page/")["not_stored"][0]["reason"] == "not cacheable (private)"
