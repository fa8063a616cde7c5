"""A filled page's headers, cookies and bytes are true of that page."""

import pytest
from django.http import HttpResponse
from django.shortcuts import render
from django.template.response import TemplateResponse
from django.test import Client
from django.views.decorators.csrf import csrf_protect

from django_stampede import on_each_visit
from tests.support.holes import TOKENS, install
from tests.support.site import is_hit

NAME = "{% nocache %}<{{ user }}>{% endnocache %}"
FOR_PROXIES = [
    "CDN-Cache-Control", "Cloudflare-CDN-Cache-Control", "Surrogate-Control", "Edge-Control",
    "X-Accel-Expires",
]  # fmt: skip
OF_THE_BODY = ["Content-Digest", "Repr-Digest", "Digest", "Content-MD5", "Signature"]


def sending(names):
    def view(request):
        response = render(request, "page.html")
        for name in [*names, "Surrogate-Key"]:
            response[name] = "600"
        return response

    return view


@pytest.mark.parametrize("source", [NAME, "{% csrf_token %}", "no holes"])
def test_no_header_lets_a_proxy_keep_it_or_describes_the_shared_part(site, source):
    install(site.settings, {"page.html": source})
    names = FOR_PROXIES + OF_THE_BODY
    site.cached(sending(names))
    for answer in (site.get(), site.get()):
        assert [name for name in names if name in answer] == (names if source == "no holes" else [])
        assert "Surrogate-Key" in answer
    assert is_hit(answer)


def set_cookie(request, response):
    response.set_cookie("seen", "1")


def test_nor_one_on_which_a_visit_has_set_a_cookie(site):
    def view(request):
        response = HttpResponse(headers=dict.fromkeys(FOR_PROXIES, "600"))
        on_each_visit(request, response, set_cookie)
        return response

    site.cached(view)
    assert [name for _ in range(2) for name in FOR_PROXIES if name in site.get()] == []


@pytest.mark.parametrize("in_session", [False, True])
def test_csrf_protect_with_no_csrf_middleware(each_site, settings, in_session):
    settings.CSRF_USE_SESSIONS = in_session
    settings.MIDDLEWARE = [name for name in settings.MIDDLEWARE if "csrf" not in name]
    install(settings, {"page.html": "{% nocache %}{{ csrf_token }}{% endnocache %}"})
    each_site.cached(csrf_protect(lambda request: render(request, "page.html")))
    for _ in range(2):
        visitor = each_site.visitor()
        answers = [visitor.get(), visitor.get()]  # the second must keep the first one's secret
        poster = Client(enforce_csrf_checks=True)
        poster.cookies = visitor.client.cookies
        for answer in answers:
            token = TOKENS.search(answer.text)[0]
            assert poster.post("/page/", headers={"X-CSRFToken": token}).status_code == 200
    assert in_session or is_hit(answer)


@pytest.mark.parametrize("charset", ["cp1252", "utf-16", "utf-8-sig", "iso2022_jp_2"])
@pytest.mark.parametrize("is_declared", [True, False])
def test_other_charsets(site, charset, is_declared):
    install(site.settings, {"page.html": f"é{NAME}ü{NAME}"})
    kind = f"text/html; charset={charset}" if is_declared else "text/html"
    site.cached(lambda request: TemplateResponse(request, "page.html", None, kind, None, charset))
    assert site.get().content.decode(charset) == "é<AnonymousUser>ü<AnonymousUser>"
    hit = site.visitor("zoë").get()
    assert is_hit(hit) and hit.content.decode(charset) == "é<zoë>ü<zoë>"
