"""The shipped VCL in a real varnishd, before a site with the middleware and no other setting."""

import subprocess
import sys

import pytest
from django.contrib.auth.models import Group
from django.core.cache import cache as default_cache
from django.http import HttpResponse
from django.middleware.csrf import get_token

from django_stampede import add_tags, invalidate_pages, invalidate_url
from django_stampede.proxies.purging import finish_purges
from tests.support.holes import page_from
from tests.support.site import Site
from tests.support.varnish import behind_varnish

pytestmark = pytest.mark.slow


@pytest.fixture
def site(settings, cache, transactional_db):
    settings.SESSION_ENGINE = "django.contrib.sessions.backends.signed_cookies"
    settings.MIDDLEWARE = [each for each in settings.MIDDLEWARE if "Locale" not in each]
    return Site(settings, "middleware", is_async=False)


def test_each_kind_of_change_reaches_the_pages_that_it_should(site, settings):
    def groups(request):
        add_tags("groups")
        return str(Group.objects.count())

    site.page(groups, at="blog/2026/post/")
    site.page("about", at="about/")
    urls = "/blog/2026/post/", "/about/"
    changes = [
        (lambda: Group.objects.create(name="new"), [False, True]),
        (lambda: default_cache.invalidate_tags("groups"), [False, True]),
        (lambda: invalidate_url("/about"), [True, False]),
        (lambda: invalidate_url("/blog/*"), [False, True]),
        (invalidate_pages, [False, False]),
    ]
    with behind_varnish(settings) as send:
        for change, kept in changes:
            for url in urls * 2:
                send(url)
            assert all(send(url).is_varnishs for url in urls)
            change()
            finish_purges()
            assert [send(url).is_varnishs for url in urls] == kept
        reply = send(urls[0], Cookie="_ga=1")
    assert (reply.text, reply.headers["Surrogate-Key"]) == ("1", None)


def test_no_page_reaches_another_visitor(site, settings):
    site.page(lambda request: str(request.user), at="guests/")
    page_from(site, "{% nocache %}{{ user }}{% endnocache %}", at="hole/")
    site.route(lambda request: HttpResponse(get_token(request)), "form/")
    cookies = {"AnonymousUser": ""}
    for name in ("ann", "bob"):
        cookies[name] = f"sessionid={site.visitor(name).client.cookies['sessionid'].value}"
    with behind_varnish(settings) as send:
        for name in [*cookies] * 3:
            headers = {"Cookie": cookies[name]} if cookies[name] else {}
            assert [send(url, **headers).text for url in ("/guests/", "/hole/")] == [name] * 2
        assert len({send("/form/").text for _ in range(4)}) == 4


def test_a_guests_page_is_kept_for_guests(site, settings):
    site.page(lambda request: str(len(request.session.keys())))
    with behind_varnish(settings) as send:
        assert [send().is_varnishs for _ in range(3)][-1]
        assert not send(Cookie="sessionid=x").is_varnishs


def test_only_the_site_may_purge(site, settings):
    with behind_varnish(settings) as send:
        assert send("/", "PURGE", Surrogate_Key="ab").status == 200
        assert send("/", "PURGE", Surrogate_Key="ab", X_Forwarded_For="192.0.2.1").status == 403
        assert send("/", "PURGE", Surrogate_Key=".*").status == 400


def test_a_command_purges_before_it_exits(site, settings):
    site.page()
    with behind_varnish(settings) as send:
        assert [send().is_varnishs for _ in range(3)][-1]
        given = {"CACHES": settings.CACHES, "STAMPEDE_PAGES": settings.STAMPEDE_PAGES}
        code = (
            f"from django.conf import settings; settings.configure(**{given!r})\n"
            "from django_stampede import invalidate_pages; invalidate_pages()"
        )
        subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
        assert not send().is_varnishs
