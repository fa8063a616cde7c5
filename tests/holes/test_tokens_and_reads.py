"""What is shared with no tag: tokens, nonces, and reads that say little of the visitor."""

import base64
import re

import pytest
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.contrib.auth.models import Group, User
from django.core.management import call_command
from django.http import HttpResponse
from django.middleware.csrf import get_token, rotate_token
from django.shortcuts import render
from django.utils.functional import SimpleLazyObject

from django_stampede import cache_flexible
from django_stampede.testing import capture_refreshes, make_stale
from tests.support.callers import eventually, results, spawn, together
from tests.support.holes import TOKENS, install, page_from
from tests.support.layers import add_layer
from tests.support.site import View, from_template, is_hit, status

NAME = "{% nocache %}<{{ user }}>{% endnocache %}"


def posts(visitor, token):
    visitor.client.handler.enforce_csrf_checks = True
    return visitor.request("post", headers={"X-CSRFToken": token}).status_code == 200


def check_tokens(site):
    first, ann, bob = site.visitor(), site.visitor(), site.visitor("bob")
    answers = [visitor.get() for visitor in (first, ann, bob)]
    tokens = [TOKENS.findall(answer.text) for answer in answers]
    assert [is_hit(answer) for answer in answers] == [False, True, True]
    assert all("private" in answer["Cache-Control"] for answer in answers)
    for visitor, own in zip((first, ann, bob), tokens, strict=True):
        assert len(own) == 2 and all(posts(visitor, token) for token in own)
    assert not (posts(ann, tokens[0][0]) or posts(ann, tokens[2][0]))


@pytest.mark.parametrize("in_session", [False, True])
def test_each_visitor_gets_a_token_that_only_she_can_use(each_site, settings, in_session):
    settings.CSRF_USE_SESSIONS = in_session
    page_from(each_site, "{% csrf_token %} é " + NAME + " {{ csrf_token }}")
    check_tokens(each_site)


def test_tokens_under_jinja2(site, settings, tmp_path):
    (tmp_path / "page.html").write_text("{{ csrf_input }} {{ csrf_token }}")
    settings.TEMPLATES = [{"BACKEND": "django.template.backends.jinja2.Jinja2", "DIRS": [tmp_path]}]
    site.page(lambda request: render(request, "page.html"))
    check_tokens(site)


def test_a_page_without_a_token_sets_no_cookie_and_stays_public(site):
    site.page()
    assert [(list(a.cookies), a.get("Cache-Control")) for a in (site.get(), site.get())] == [
        ([], None)
    ] * 2


def encoded(text):
    return base64.b64encode(f"t={text}".encode()).decode()


HIDDEN = {
    "base64": lambda request: encoded(get_token(request)),
    "one of two": lambda request: f"{get_token(request)} {get_token(request)[::-1]}",
    "a second copy": lambda request: f"{(token := get_token(request))} {encoded(token)}",
    "in capitals": lambda request: f"{(token := get_token(request))} {token.upper()}",
    "in a header": lambda r: HttpResponse(token := get_token(r), headers={"X-Token": token}),
    "the secret": lambda request: f"{get_token(request)} {request.META['CSRF_COOKIE']}",
    "rotated": lambda request: get_token(request) + str(rotate_token(request)),
    "by another thread": lambda request: encoded(spawn(get_token, request).result()),
}


@pytest.mark.parametrize("view", HIDDEN.values(), ids=HIDDEN)
@pytest.mark.parametrize("cookies", [{}, {"csrftoken": "abcdEFGH" * 4}], ids=["new", "returning"])
def test_a_hidden_token_is_not_stored(site, view, cookies):
    site.page(view)
    assert status(site.visitor(**cookies).get()) == "fwd=bypass; detail=csrf"


def test_a_token_that_a_visitor_posted_does_not_become_a_hole(site, rf):
    posted = get_token(request := rf.get("/"))
    page_from(site, "{% csrf_token %}<a href='//x.example/?{{ posted }}'>", {"posted": posted})
    site.visitor(csrftoken=request.META["CSRF_COOKIE"]).get()
    assert all(f"?{posted}'" in site.get().text for _ in range(2))


def test_a_view_that_rotates_the_secret_is_not_stored(site):
    site.page(lambda request: rotate_token(request) or get_token(request))
    assert status(site.visitor(csrftoken="abcdEFGH" * 4).get()) == "fwd=bypass; detail=csrf"


def test_nor_is_a_page_with_a_token_among_a_holes_arguments(site, settings):
    settings.STAMPEDE_PAGES = {}
    add_layer(site, lambda request: given.update(token=get_token(request)))
    page_from(site, "{% nocache token %}{{ token }}{% endnocache %}", given := {})
    assert status(site.get()) == "fwd=bypass; detail=csrf"


@pytest.fixture(params=["django-csp", "django"])
def csp(request, settings):
    """The name of the nonce in templates."""
    if request.param == "django":
        values = pytest.importorskip("django.utils.csp").CSP
        settings.SECURE_CSP = {"script-src": [values.NONCE]}
        parts = (
            "django.middleware.csp.ContentSecurityPolicyMiddleware",
            "django.template.context_processors.csp",
            "csp_nonce",
        )
    else:
        values = pytest.importorskip("csp.constants")
        settings.CONTENT_SECURITY_POLICY = {"DIRECTIVES": {"script-src": [values.NONCE]}}
        parts = "csp.middleware.CSPMiddleware", "csp.context_processors.nonce", "CSP_NONCE"
    settings.MIDDLEWARE = [parts[0], *settings.MIDDLEWARE]
    install(settings, {}, processors=[parts[1]])
    return parts[2]


def test_each_response_has_the_nonce_of_its_own_policy(each_site, csp):
    view = page_from(each_site, f"{{{{ {csp} }}}} {{{{ {csp}|escapejs }}}}")
    answers = [each_site.get() for _ in range(3)]
    nonces = [re.search("'nonce-(.*?)'", a["Content-Security-Policy"])[1] for a in answers]
    assert [a.content.decode("unicode_escape") for a in answers] == [f"{n} {n}" for n in nonces]
    assert (len(set(nonces)), view.runs) == (3, 1)


def test_a_hidden_nonce_is_not_stored(site, csp):
    page_from(site, f"{{{{ {csp}|make_list|join:' ' }}}}")
    assert status(site.get()) == "fwd=bypass; detail=nonce"


def with_session(site, **data):
    session = (visitor := site.visitor("ann")).client.session
    session.update(data)
    session.save()
    visitor.client.cookies["sessionid"] = session.session_key
    return visitor


async def asks_async(request):
    return HttpResponse(await request.session.aget("theme", "plain"))


ASKS = [
    lambda request: HttpResponse(request.session.pop("theme", "plain")),
    lambda r: HttpResponse(r.session["theme"] if "theme" in r.session else "plain"),  # noqa: SIM401
    from_template("{{ request.session.theme|default:'plain' }}"),
    asks_async,
]


@pytest.mark.parametrize("view", ASKS)
def test_a_session_key_that_was_lacked_shares_the_page_with_all_who_lack_it(
    each_site, settings, view
):
    settings.SESSION_ENGINE = "django.contrib.sessions.backends.db"
    each_site.cached(view)
    each_site.get()
    assert is_hit(hit := with_session(each_site, other=1).get()) and "Cookie" in hit["Vary"]
    hers = with_session(each_site, theme="dark").get()
    assert (hers.text, status(hers)) == ("dark", "fwd=bypass; detail=session")


@pytest.mark.parametrize("read", [lambda s: dict(s.items()), lambda s: s.session_key])
def test_any_other_use_of_the_session_keeps_the_page_anonymous(site, read):
    site.page(lambda request: f"{request.session.get('a')} {read(request.session)}")
    site.get()
    assert status(site.visitor("ann").get()) == "fwd=bypass; detail=credentials"


MESSAGES = "{% for message in messages %}{{ message }}{% endfor %}"


def with_message(site):
    site.route(lambda request: messages.info(request, "Saved") or HttpResponse(), "save/")
    (visitor := site.visitor()).request("post", "/save/")
    return visitor


@pytest.mark.parametrize("storage", ["fallback.FallbackStorage", "session.SessionStorage"])
def test_a_pending_message_is_shown_once_on_a_hit(each_site, settings, storage):
    settings.MESSAGE_STORAGE = f"django.contrib.messages.storage.{storage}"
    page_from(each_site, f"[{{% nocache %}}{MESSAGES}{{% endnocache %}}]")
    each_site.get()
    ann = with_message(each_site)
    assert [a.text for a in (ann.get(), ann.get(), each_site.get()) if is_hit(a)] == [
        "[Saved]",
        "[]",
        "[]",
    ]


@pytest.mark.parametrize("shows", [MESSAGES, "{% if messages %}Saved{% endif %}"])
def test_a_page_whose_shared_part_reads_messages_is_not_for_her(site, shows):
    site.settings.STAMPEDE_PAGES = {"LEARN_HOLES": False}
    page_from(site, shows)
    answers = [with_message(site).get(), site.get(), site.get(), with_message(site).get()]
    assert [(a.text, is_hit(a)) for a in answers] == [
        ("Saved", False),
        ("", False),
        ("", True),
        ("Saved", False),
    ]


def test_nor_is_one_that_was_stored_without_auto_holes(site, settings):
    settings.STAMPEDE_PAGES = {}
    page_from(site, MESSAGES)
    site.get()
    assert is_hit(site.get()) and with_message(site).get().text == "Saved"


def test_a_logged_in_miss_is_not_stored_but_a_replay_fills_the_entry(each_site):
    view = page_from(each_site, NAME)
    with capture_refreshes():
        hers = each_site.visitor("ann").get()
    assert (hers.text, status(hers)) == ("<ann>", "fwd=bypass; detail=credentials")
    assert [hasattr(request, "stampede_replay") for request in view.requests] == [False, True]
    assert is_hit(his := each_site.visitor("bob").get()) and his.text == "<bob>"


@pytest.mark.parametrize(
    ("view", "url"),
    [
        (lambda request: str(request.user), "/page/"),
        (lambda request: str(Group.objects.create()), "/page/"),
        ("clean", "/page/?confirm=a1b2c3d4e5f6g7h8"),
    ],
)
def test_no_replay_follows_a_miss_that_was_personal_or_wrote_or_may_be_for_once(site, view, url):
    site.page(view)
    with capture_refreshes() as refreshes:
        assert site.visitor("ann").get(url).status_code == 200
    assert refreshes == []


def test_a_decorated_page_that_no_replay_can_reach_is_stored_from_a_visitors_render(site):
    site.route(login_required(cache_flexible(60)(lambda request: HttpResponse("members"))))
    with capture_refreshes():
        site.visitor("ann").get()
    assert [status(site.visitor(name).get())[:3] for name in ("bob", "cy")] == ["fwd", "hit"]
    assert site.get().status_code == 302


def test_inline_refreshes_are_replays_too(site, configure):
    configure(REFRESH="inline")
    view = page_from(site, NAME)
    site.visitor("ann").get()
    make_stale("/page/")
    assert is_hit(site.visitor("ann").get()) and "ttl=-" not in status(site.get())
    assert [hasattr(r, "stampede_replay") for r in view.requests] == [False, True, True]


def test_a_render_that_wrote_is_not_stored_this_time(each_site):
    each_site.page(lambda request: str(Group.objects.get_or_create(name="thumbnail")[0]))
    assert [status(each_site.get()) for _ in range(2)] == [
        "fwd=bypass; detail=write",
        "fwd=uri-miss; stored",
    ]


def test_a_counter_stays_right(site):
    site.page(lambda request: str(Group.objects.create(name=str(Group.objects.count()))))
    assert [site.get().text for _ in range(4)] == ["0", "1", "2", "3"]


def test_warming_renders_once_more_after_a_write(site):
    site.page(lambda request: str(Group.objects.get_or_create(name="thumbnail")[0]))
    with capture_refreshes():
        call_command("warm_cache", "--url=http://testserver/page/", verbosity=0)
    assert is_hit(site.get())


class Basket:
    def __init__(self, request):
        self.owner = request.COOKIES.get("basket", "")

    def __str__(self):
        return self.owner


def loads_early(get_response):
    def middleware(request):
        request.basket, request.lazy = Basket(request), SimpleLazyObject(lambda: Basket(request))
        return get_response(request)

    return middleware


def test_a_shared_part_that_read_an_object_on_the_request_is_not_stored(site, caplog):
    site.settings.STAMPEDE_PAGES = {"LEARN_HOLES": False}
    site.outer(loads_early)
    page_from(site, "{{ request.basket }}")
    assert status(site.visitor(basket="ann").get()) == "fwd=bypass; detail=request-attribute"
    assert "request.basket" in caplog.text and "SHARED_ATTRIBUTES" in caplog.text


@pytest.mark.parametrize(
    ("source", "shared"),
    [
        ("{% nocache %}{{ request.basket }}{% endnocache %}", []),
        ("{{ request.lazy }}", []),
        ("{{ request.basket }}", ["basket"]),
    ],
)
def test_unless_it_is_read_in_a_hole_or_is_lazy_or_is_listed(site, settings, source, shared):
    settings.STAMPEDE_PAGES = {"SHARED_ATTRIBUTES": shared}
    site.outer(loads_early)
    page_from(site, source)
    assert is_hit([site.get(), site.get()][1])


def test_nor_is_one_whose_block_was_rendered_in_place(site, settings):
    settings.STAMPEDE_PAGES = {}
    site.outer(loads_early)
    site.page(from_template("{% load stampede %}{% nocache %}{{ request.basket }}{% endnocache %}"))
    assert [site.visitor(basket=name).get().text for name in ("ann", "bob")] == ["ann", "bob"]


def test_a_site_is_part_of_the_variant(site, monkeypatch):
    monkeypatch.setattr(Group._meta, "app_label", "sites")
    monkeypatch.setattr(Group._meta, "object_name", "Site")
    add_layer(site, lambda r: setattr(r, "site", Group(pk=r.headers["X-Site"])))
    site.page(lambda request: str(request.site.pk))
    answers = [site.get(x_site=pk) for pk in "1212"]
    assert [(a.text, is_hit(a)) for a in answers] == [
        ("1", False),
        ("2", False),
        ("1", True),
        ("2", True),
    ]


def test_a_lazy_user_that_middleware_kept_counts_as_the_user(site):
    def keep(request):
        user = request.user
        request.greeting = SimpleLazyObject(lambda: str(user))

    site.outer(logs_in_by_cookie)
    add_layer(site, keep)
    site.page(lambda request: str(request.greeting))
    assert [site.get().text, site.visitor(who="ann").get().text] == ["AnonymousUser", "ann"]


def logs_in_by_cookie(get_response):
    def middleware(request):
        if name := request.COOKIES.get("who"):
            request.user = User(username=name)
        return get_response(request)

    return middleware


@pytest.fixture
def crowd(each_site):
    """`crowd(count)` starts that many logged-in visitors at once. They need no database."""
    each_site.outer(logs_in_by_cookie)
    install(each_site.settings, {"page.html": "{% csrf_token %}" + NAME})
    view = View(lambda request: render(request, "page.html"))
    each_site.cached(lambda request: view(request))

    def visit(name):
        answer = each_site.visitor(who=name).get()
        assert answer.text.endswith(f"<{name}>")
        return answer

    def start(count):
        names = iter(map(str, range(count)))
        return together(count, lambda: visit(next(names)))

    start.view = view
    return start


@pytest.mark.parametrize("count", [10, pytest.param(200, marks=pytest.mark.slow)])
def test_logged_in_crowds_render_a_warm_page_no_times_and_a_stale_one_once(each_site, crowd, count):
    each_site.get()
    assert all(map(is_hit, results(crowd(count)))) and crowd.view.runs == 1
    make_stale("/page/")
    crowd.view.gate.clear()
    assert all("ttl=-" in status(answer) for answer in results(crowd(count)))
    crowd.view.finish()
    eventually(lambda: "ttl=-" not in status(each_site.get()))
    assert crowd.view.runs == 2


def test_a_cold_crowd_costs_one_trial_and_one_replay(each_site, crowd):
    crowd.view.gate.clear()
    visits = crowd(20)
    crowd.view.wait_until_running()
    crowd.view.finish()
    results(visits)
    eventually(lambda: crowd.view.runs == 2 and is_hit(spawn(each_site.get).result()))
    assert crowd.view.runs == 2
