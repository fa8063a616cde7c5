"""One visitor's page never reaches another."""

import django
import pytest
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.contrib.auth.middleware import LoginRequiredMiddleware
from django.contrib.auth.models import User
from django.http import HttpResponse, StreamingHttpResponse
from django.middleware.csrf import get_token
from django.template.response import TemplateResponse
from django.utils.decorators import method_decorator
from django.utils.deprecation import MiddlewareMixin
from django.utils.functional import SimpleLazyObject
from django.views import View
from django.views.decorators.csrf import csrf_protect
from rest_framework import authentication
from rest_framework.decorators import api_view, authentication_classes
from rest_framework.response import Response
from rest_framework.views import APIView

from django_stampede import cache_exempt, cache_flexible, invalidate_url
from django_stampede.testing import capture_refreshes
from tests.support.site import from_template, is_hit, status, template
from tests.support.visitors import CONSULTS

pytestmark = pytest.mark.django_db


def with_headers(**headers):
    return lambda request: HttpResponse(
        "x", headers={k.replace("_", "-"): v for k, v in headers.items()}
    )


def sets_cookie(request):
    response = HttpResponse("x")
    response.set_cookie("basket", "7")
    return response


def writes_session(request):
    request.session["cart"] = 7
    return "cart 7"


def adds_message(request):
    messages.info(request, "Saved")
    return from_template("{% for m in messages %}{{ m }}{% endfor %}")(request)


@pytest.mark.parametrize(
    ("view", "reason"),
    [
        (lambda request: HttpResponse(status=201), "status"),
        (lambda request: HttpResponse(status=302), "status"),
        (lambda request: HttpResponse(status=404), "status"),
        (lambda request: HttpResponse(status=503), "status"),
        (lambda request: StreamingHttpResponse(["x"]), "streaming"),
        (sets_cookie, "set-cookie"),
        (with_headers(Set_Cookie="a=b"), "set-cookie"),
        (with_headers(Cache_Control="max-age=5,Private"), "private"),
        (with_headers(Cache_Control='private="X-Name"'), "private"),
        (with_headers(Cache_Control=" NO-STORE "), "no-store"),
        (with_headers(Cache_Control="public, no-cache"), "no-cache"),
        (with_headers(Vary="Accept, * "), "vary"),
        (from_template("{{ csrf_token|upper }}"), "csrf"),
        (lambda request: TemplateResponse(request, template("{{ csrf_token|lower }}")), "csrf"),
        (writes_session, "session"),
        (adds_message, "messages"),
        (lambda request: "x" * (2 * 1024 * 1024 + 1), "body-size"),
    ],
)
def test_what_is_never_shared(site, view, reason):
    page = site.page(view)
    # A third server error in a row would be a replay's.
    visits = 2 if (first := site.get()).status_code >= 500 else 3
    answers = [first, *(site.get() for _ in range(visits - 1))]
    assert list(map(status, answers)) == [f"fwd=bypass; detail={reason}"] * visits
    assert page.runs == visits


@pytest.mark.skipif(django.VERSION < (6, 0), reason="Django has had CSP since 6.0")
def test_a_nonce_is_not_shared_but_a_policy_override_is(site, settings):
    from django.middleware.csp import ContentSecurityPolicyMiddleware, get_nonce
    from django.utils.csp import CSP
    from django.views.decorators.csp import csp_override

    settings.SECURE_CSP = {"script-src": [CSP.NONCE]}
    site.outer(ContentSecurityPolicyMiddleware)
    site.page(lambda request: f"{get_nonce(request)}")
    site.cached(csp_override({"img-src": [CSP.SELF]})(lambda request: HttpResponse()), "own/")
    first, second = site.get(), site.get()
    assert is_hit(second) and first.text != second.text
    assert second["Content-Security-Policy"] == f"script-src 'nonce-{second.text}'"
    site.get("/own/")
    hit = site.get("/own/")
    assert (is_hit(hit), hit["Content-Security-Policy"]) == (True, "img-src 'self'")


class FetchesToken(MiddlewareMixin):
    def process_request(self, request):
        request.token = get_token(request)


def test_a_token_fetched_before_the_view_counts_only_if_it_shows(site):
    site.outer(FetchesToken)
    site.page(lambda request: f"next=%3D{request.token}")
    site.page(at="plain/")
    assert status(site.get()) == "fwd=bypass; detail=csrf"
    site.get("/plain/")
    hit = site.get("/plain/")
    assert is_hit(hit)
    assert "csrftoken" in hit.cookies


class LoadsUser(MiddlewareMixin):
    def process_request(self, request):
        request.greeting = request.user.is_authenticated


@pytest.mark.parametrize("loaded_before", [False, True])
@pytest.mark.parametrize("how", CONSULTS)
def test_a_page_that_consults_the_visitor_is_for_anonymous_ones_only(site, how, loaded_before):
    if loaded_before:
        site.outer(LoadsUser)
    page, alice = site.page(CONSULTS[how]), site.visitor("alice")
    hers = alice.get()
    miss, hit = site.get(), site.visitor(_ga="GA1.2.3").get()
    again = alice.get()
    assert status(hers) == status(again) == "fwd=bypass; detail=credentials"
    assert (status(miss), is_hit(hit)) == ("fwd=uri-miss; stored", True)
    assert hers.content == again.content != miss.content == hit.content
    assert hit["Vary"] == miss["Vary"]
    assert page.runs == 3


def test_an_async_view_that_awaits_the_user_is_seen(site):
    async def view(request):
        return HttpResponse(f"<{await request.auser()}>")

    site.cached(view)
    assert site.visitor("alice").get().content == b"<alice>"
    assert site.get().content == b"<AnonymousUser>"
    assert site.visitor("bob").get().content == b"<bob>"
    assert is_hit(site.get())


def test_a_page_that_consults_nobody_is_for_everybody(site):
    site.page(from_template("{% for m in messages %}{{ m }}{% endfor %}news"))
    first = site.visitor("alice").get()
    assert status(first) == "fwd=bypass; detail=credentials"
    site.get()
    hit = site.visitor("bob").get()
    assert is_hit(hit)
    assert "Cookie" not in hit["Vary"]


class HeaderLogin(MiddlewareMixin):
    def process_request(self, request):
        if name := request.headers.get("X-User"):
            request.user = SimpleLazyObject(lambda: User.objects.get_or_create(username=name)[0])


def test_a_user_without_a_session_has_credentials_too(site):
    site.outer(HeaderLogin)
    site.page(lambda request: f"<{request.user}>")
    names = [site.get(**h).content for h in ({"x_user": "alice"}, {}, {"x_user": "bob"})]
    assert names == [b"<alice>", b"<AnonymousUser>", b"<bob>"]


def test_some_requests_always_bypass(site, settings):
    settings.STAMPEDE_PAGES = {"BYPASS_COOKIES": ["preview"]}
    site.page()
    site.get()
    answers = {
        "authorization": site.get(authorization="Bearer x"),
        "bypass-header": site.get(x_api_key="x"),
        "bypass-cookie": site.visitor(preview="1").get(),
        "method": site.visitor().request("post"),
        "url-length": site.get("/page/?q=" + "x" * 2048),
    }
    assert {r: status(a) for r, a in answers.items()} == {
        r: f"fwd=bypass; detail={r}" for r in answers
    }


@pytest.mark.parametrize("storage", ["fallback.FallbackStorage", "session.SessionStorage"])
def test_a_pending_message_is_shown_to_its_visitor_alone(site, settings, storage):
    settings.MESSAGE_STORAGE = f"django.contrib.messages.storage.{storage}"
    site.page(from_template("[{% for m in messages %}{{ m }}{% endfor %}]"))
    site.route(lambda request: messages.info(request, "Saved") or HttpResponse(), "save/")
    site.get()
    alice = site.visitor()
    alice.request("post", "/save/")
    shown = alice.get()
    assert (shown.content, status(shown)) == (b"[Saved]", "fwd=bypass; detail=messages")
    assert site.get().content == alice.get().content == b"[]"


@pytest.mark.parametrize(
    "read",
    [
        lambda request: request.COOKIES.get("theme", ""),
        lambda request: "dark" if "theme" in request.COOKIES else "",
        lambda request: "".join(dict(request.COOKIES).values()),
        lambda request: "".join(value for _, value in request.COOKIES.items()),
    ],
)
@pytest.mark.parametrize("carrier_first", [True, False])
def test_a_page_that_asks_for_a_cookie_is_not_for_those_who_have_it(site, read, carrier_first):
    site.page(read)
    if carrier_first:
        assert status(site.visitor(theme="dark").get()) == "fwd=bypass; detail=cookie"
    assert status(site.get()) == "fwd=uri-miss; stored"
    assert site.visitor(theme="dark").get().content == b"dark"
    assert (site.get().content, is_hit(site.get())) == (b"", True)


def test_a_cookie_echoed_from_the_raw_header_is_not_stored(site):
    site.page(lambda request: request.headers.get("Cookie", ""))
    site.visitor(token="a-long-secret").get()
    assert b"secret" not in site.get().content


def test_vary_cookies_get_a_page_each(site, settings):
    settings.STAMPEDE_PAGES = {"VARY_COOKIES": ["currency"]}
    page = site.page(lambda request: request.COOKIES["currency"])
    got = [site.visitor(currency=c).get().content for c in ("eur", "usd", "eur")]
    assert (got, page.runs) == ([b"eur", b"usd", b"eur"], 2)
    invalidate_url("/page/", soft=True)
    with capture_refreshes():
        site.visitor(currency="usd", _ga="1").get()
    assert page.requests[-1].COOKIES == {"currency": "usd"}


def test_outside_login_required_anonymous_still_gets_the_redirect(site):
    site.cached(login_required(lambda request: HttpResponse("members")))
    for _ in range(2):
        assert site.visitor("alice").get().content == b"members"
        assert site.get().status_code == 302


def test_other_middlewares_gates_apply_to_a_hit(site):
    site.page()
    site.get()
    site.outer(LoginRequiredMiddleware)
    assert site.get().status_code == 302
    assert is_hit(site.visitor("alice").get())


class OwnHeader(authentication.BaseAuthentication):
    def authenticate(self, request):
        name = request.headers.get("X-Token")
        return (User(username=name), None) if name else None


@pytest.mark.parametrize("hidden", [False, True])
def test_a_drf_view_with_its_own_authenticator_is_not_stored(site, hidden):
    @api_view()
    @authentication_classes([OwnHeader])
    def whoami(request):
        return Response(str(request.user))

    site.cached((lambda request: whoami(request)) if hidden else whoami)
    names = [site.get(**h).json() for h in ({"x_token": "alice"}, {}, {"x_token": "bob"}, {})]
    assert names == ["alice", "AnonymousUser", "bob", "AnonymousUser"]
    assert status(site.get()) == "fwd=bypass; detail=authenticator"


def test_a_drf_view_with_sessions_is_for_anonymous_visitors_only(site):
    site.cached(api_view()(lambda request: Response(str(request.user))))
    alice = site.visitor("alice")
    assert [v.get().json() for v in (alice, site, alice)] == ["alice", "AnonymousUser", "alice"]
    assert is_hit(site.get())


@pytest.mark.parametrize("through", ["decorator"])
def test_per_user_keeps_a_private_page_for_each(site):
    page = site.page(lambda request: f"<{request.user}>", per_user=True)
    visitors = [site.visitor("alice"), site.visitor("bob"), site.visitor()]
    for _ in range(2):
        answers = [visitor.get() for visitor in visitors]
        assert [a.content for a in answers] == [b"<alice>", b"<bob>", b"<AnonymousUser>"]
        assert [a.get("Cache-Control") for a in answers] == ["private", "private", None]
    assert page.runs == 3
    invalidate_url("/page/", soft=True)
    refreshed = visitors[0].get()
    assert (refreshed.content, status(refreshed)) == (b"<alice>", "fwd=stale; stored")


@pytest.mark.parametrize("through", ["decorator"])
def test_what_a_wrapper_chooses_or_passes_is_part_of_the_key(site):
    @cache_flexible(60)
    def profile(request, name):
        return HttpResponse(name)

    @cache_flexible(60)
    def landing(request):
        return HttpResponse("landing")

    site.route(lambda r: profile(r, r.user.username) if r.user.is_authenticated else landing(r))
    visitors = [site.visitor("alice"), site.visitor(), site.visitor("bob")]
    assert [v.get().content for v in visitors * 2] == [b"alice", b"landing", b"bob"] * 2


@pytest.mark.parametrize("through", ["middleware"])
@pytest.mark.parametrize("hidden", [False, True])
def test_cache_exempt(site, hidden):
    view = cache_exempt(lambda request: HttpResponse())
    site.route((lambda request: view(request)) if hidden else view)
    assert {status(site.get()) for _ in range(3)} == {"fwd=bypass; detail=exempt"}


@pytest.mark.parametrize("through", ["decorator"])
def test_a_user_read_before_the_decorated_method_counts(site):
    @method_decorator(cache_flexible(60), name="dispatch")
    class Greeting(View):
        def setup(self, request):
            super().setup(request)
            self.name = request.user.get_username()

        def get(self, request):
            return HttpResponse(f"<{self.name}>")

    site.route(Greeting.as_view())
    visitors = [site.visitor("alice"), site, site.visitor("bob")]
    assert [v.get().content for v in visitors] == [b"<alice>", b"<>", b"<bob>"]


@pytest.mark.parametrize("through", ["decorator"])
def test_two_uses_of_one_view_class_do_not_share_a_key(site):
    class Text(View):
        text = ""

        def get(self, request):
            return HttpResponse(self.text)

    views = [cache_flexible(60)(Text.as_view(text=text)) for text in ("landing", "members")]
    site.route(lambda request: views[request.user.is_authenticated](request))
    assert [site.visitor("alice").get().content, site.get().content] == [b"members", b"landing"]


@pytest.mark.parametrize("through", ["decorator"])
@pytest.mark.parametrize(
    "view", [csrf_protect(from_template("{{ csrf_token|upper }}")), CONSULTS["session key"]]
)
def test_per_user_does_not_pass_one_sessions_secrets_to_another(site, settings, view):
    settings.CSRF_USE_SESSIONS = True
    settings.SESSION_ENGINE = "django.contrib.sessions.backends.db"
    site.page(view, per_user=True)
    laptop, phone = site.visitor("alice"), site.visitor("alice")
    assert not any(is_hit(device.get()) for device in (laptop, laptop, phone))


@pytest.mark.parametrize("through", ["decorator"])
def test_a_page_around_a_view_with_vary_on_is_not_stored(site):
    inner = cache_flexible(60, vary_on=lambda r: r.headers["X-Tenant"])(
        lambda request: HttpResponse(request.headers["X-Tenant"])
    )
    site.page(inner)
    assert [site.get(x_tenant=name).content for name in "ab"] == [b"a", b"b"]


def test_authenticators_that_are_chosen_per_request_are_unknown(site):
    class Chooses(APIView):
        def get_authenticators(self):
            return [OwnHeader()]

        def get(self, request):
            return HttpResponse(str(request.user))

    site.cached(Chooses.as_view())
    assert [site.get().content, site.get(x_token="bob").content] == [b"AnonymousUser", b"bob"]


def test_an_echoed_masked_csrf_cookie_is_not_stored(site):
    site.page(lambda request: request.COOKIES.get("csrftoken", ""))
    assert status(site.visitor(csrftoken="ab" * 32).get()) == "fwd=bypass; detail=csrf"


@pytest.mark.parametrize(
    ("read", "shown"),
    [
        (lambda request: request.COOKIES.get("csrftoken", ""), "a" * 32),
        (lambda request: request.META.get("CSRF_COOKIE", ""), "a" * 32),
        (lambda request: request.COOKIES.get("django_language", ""), "en"),
    ],
)
def test_a_page_that_missed_a_cookie_of_djangos_is_not_for_those_with_it(site, read, shown):
    site.page(read)
    assert site.get().text == ""
    assert site.visitor(csrftoken="a" * 32, django_language="en").get().text == shown


def test_a_view_that_logs_its_visitor_in_is_not_stored(site):
    names = iter(["alice", "bob"])

    def view(request):
        request.user = User(username=next(names))
        return request.user.username

    site.page(view)
    answers = [(answer.content, status(answer)) for answer in (site.get(), site.get())]
    assert answers == [(name, "fwd=bypass; detail=credentials") for name in (b"alice", b"bob")]


def test_a_get_with_a_body_neither_leaves_a_page_nor_gets_one(site):
    def search(text):
        client = site.visitor()
        return client.request("generic", "GET", path="/page/", data=text, content_type="text/plain")

    site.page(lambda request: request.body.decode())
    answers = [search("hers"), site.get(), search("his")]
    assert [answer.content for answer in answers] == [b"hers", b"", b"his"]
    assert status(answers[2]) == "fwd=bypass; detail=request-body"
