"""`{% nocache %}` in pages."""

import datetime as dt
import gzip
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from django.contrib.auth.models import Group
from django.core import mail
from django.core.cache import cache
from django.http import HttpResponse, JsonResponse
from django.shortcuts import redirect, render
from django.template import RequestContext, engines
from django.template.loader import render_to_string
from django.template.response import TemplateResponse
from django.utils.safestring import mark_safe
from django.utils.translation import gettext_lazy
from django.views.decorators.cache import cache_page
from django.views.decorators.gzip import gzip_page

from django_stampede import cache_flexible
from django_stampede.testing import capture_refreshes, make_stale
from tests.support.holes import error_of, install, page_from
from tests.support.site import is_hit, status

NAME = "{% nocache %}<{{ user }}>{% endnocache %}"
NOBODY = "<AnonymousUser>"
SUPER = "{% block a %}{% nocache %}({{ block.super }}){% endnocache %}{% endblock %}"
processed = []


def counting(request):
    processed.append(request)
    return {"greeting": "Hello"}


def test_everybody_shares_the_page_and_gets_her_own_part(each_site):
    view = page_from(each_site, f"é {NAME} ü")
    answers = [v.get() for v in (each_site, each_site.visitor("zoë"), each_site.visitor("bob"))]
    assert [a.text for a in answers] == [f"é {NOBODY} ü", "é <zoë> ü", "é <bob> ü"]
    assert view.runs == 1 and all(a["Cache-Control"] == "private" for a in answers)


def test_a_template_response_and_an_async_view(each_site):
    install(each_site.settings, {"page.html": NAME})

    async def view(request):
        return TemplateResponse(request, "page.html", charset="latin-1")

    each_site.cached(view)
    each_site.get()
    assert is_hit(answer := each_site.visitor("zoë").get()) and answer.content == b"<zo\xeb>"


def test_a_replay_runs_no_hole_and_refreshes_for_all(each_site):
    install(each_site.settings, {}, processors=[f"{__name__}.counting"])
    view = page_from(each_site, "{{ number }}" + NAME, {"number": iter(range(9)).__next__})
    each_site.get()
    make_stale("/page/")
    with capture_refreshes():
        assert each_site.visitor("ann").get().text == "0<ann>"
        processed.clear()
    assert len(processed) == 1  # for the shared part
    assert (each_site.visitor("bob").get().text, view.runs) == ("1<bob>", 2)


def test_per_user(settings, site):
    install(
        settings, {"page.html": "{{ user }} {% nocache %}{{ request.COOKIES.c }}{% endnocache %}"}
    )
    site.route(cache_flexible(60, per_user=True)(lambda request: render(request, "page.html")))
    site.visitor("ann", c="1").get()
    assert is_hit(answer := site.visitor("ann", c="2").get()) and answer.text == "ann 2"


INHERITANCE = {
    "block.super": (
        "{% extends 'base.html' %}" + SUPER,
        "{% block a %}{{ user }}{% endblock %}",
        "(ann)",
    ),
    "an inner block that is overridden": (
        "{% extends 'base.html' %}{% block a %}{{ user }}+{{ block.super }}{% endblock %}",
        "{% nocache %}{% block a %}base{% endblock %}{% endnocache %}",
        "ann+base",
    ),
    "reached through block.super": (
        "{% extends 'base.html' %}{% block a %}[{{ block.super }}]{% endblock %}",
        "{% block a %}{% nocache %}{{ user }}{{ block.super }}{% endnocache %}{% endblock %}",
        "[ann]",
    ),
    "included twice": (
        "{% for n in '12' %}{% include 'base.html' with m=n only %}{% endfor %}",
        "{% nocache m %}{{ m }}{{ user }}{% endnocache %}",
        "1ann2ann",
    ),
    "nested": (
        "{% nocache n='1' %}{% include 'base.html' %}{% endnocache %}",
        "{% nocache n %}{{ n }}{{ user }}{% endnocache %}",
        "1ann",
    ),
}


@pytest.mark.parametrize(("page", "base", "expected"), INHERITANCE.values(), ids=INHERITANCE)
def test_blocks_and_includes_work_alike_cached_or_not(site, page, base, expected):
    page_from(site, page, others={"base.html": base})
    site.get()
    assert is_hit(hit := site.visitor("ann").get())
    assert hit.text == site.visitor("ann").request("post").text == expected


def test_a_template_that_overrides_another_of_its_name(site, settings, tmp_path):
    layers = [
        "{% extends 'page.html' %}" + SUPER,
        "{% extends 'page.html' %}{% block a %}2{{ block.super }}{% endblock %}",
        "{% block a %}{{ user }}{% endblock %}" + NAME,
    ]
    install(settings, *({"page.html": source} for source in layers))
    site.cached(lambda request: render(request, "page.html"))
    site.get()
    assert is_hit(hit := site.visitor("ann").get()) and hit.text == "(2ann)<ann>"


def test_it_keeps_the_state_around_it(site):
    inside = (
        "{% nocache s n t %}{{ s }} {{ n }} {{ t|date:'H' }} {% trans 'Yes' %}#{% endnocache %}"
    )
    wraps = "autoescape off", "language 'de'", "timezone 'Asia/Tokyo'", "localtime off"
    source = "".join(f"{{% {w} %}}{inside}{{% end{w.split()[0]} %}}" for w in wraps)
    source += (
        f"{{% language 'de' %}}{{% localize off %}}{inside}{{% endlocalize %}}{{% endlanguage %}}"
    )
    noon = dt.datetime(2026, 1, 1, 12, tzinfo=ZoneInfo("Europe/Berlin"))
    page_from(site, source, {"s": "<", "n": 1.5, "t": noon})
    site.get()
    assert is_hit(hit := site.get())
    assert hit.text.split("#")[:-1] == [
        "< 1.5 11 Yes",
        "&lt; 1,5 11 Ja",
        "&lt; 1.5 20 Yes",
        "&lt; 1.5 12 Yes",
        "&lt; 1.5 11 Ja",
    ]


@pytest.mark.parametrize("serializer", ["pickle.Pickle", "json.JSON", "msgpack.MSGPack"])
def test_arguments_come_back_as_they_were(site, configure, serializer):
    configure(options={"SERIALIZER": f"django_redis.serializers.{serializer}Serializer"})
    value = [
        (None, True, 2**70, 1.5, "é", Decimal("1.10"), UUID(int=7), {1}, ["model"]),
        {1: dt.date(2026, 1, 2), (2,): dt.time(3, 4), "d": dt.timedelta(1, 2, 3)},
        dt.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
        dt.datetime(2026, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=2), "X")),
        Group.objects.create(name="Cooks"),
    ]
    inside = "{{ value.4.name }}{{ value|slice:':4'|safe }}{{ safe }}{{ lazy }}"
    source = f"{{% nocache value safe lazy %}}{inside}{{% endnocache %}}"
    page_from(site, source, {"value": value, "safe": mark_safe("<b>"), "lazy": gettext_lazy("<")})
    site.get()
    assert is_hit(hit := site.get()) and hit.text == f"Cooks{value[:4]}<b>&lt;"


def test_it_works_through_the_local_tier(site, configure):
    configure(LOCAL={})
    page_from(site, NAME)
    site.get()
    answers = [site.visitor(name).get() for name in ("ann", "bob", "cy")]
    assert [a.text for a in answers if is_hit(a)] == ["<ann>", "<bob>", "<cy>"]


@pytest.mark.usefixtures("untracked")
def test_rows_are_loaded_lazily_and_together(site, django_assert_num_queries):
    groups = [Group.objects.create(name=name) for name in "abc"]
    inside = "{{ g.pk }}{% if request.COOKIES.show %}{{ g.name }}{% endif %}"
    loop = f"{{% for g in groups %}}{{% nocache g %}}{inside}{{% endnocache %}}{{% endfor %}}"
    page_from(site, loop * 2, {"groups": Group.objects.order_by("pk").all})
    with django_assert_num_queries(2):  # the template's own
        site.visitor(show="1").get()
    with django_assert_num_queries(0):
        assert site.get().text == "".join(str(g.pk) for g in groups) * 2
    Group.objects.filter(name="b").update(name="B")
    with django_assert_num_queries(1):
        assert "".join(filter(str.isalpha, site.visitor(show="1").get().text)) == "aBcaBc"


@pytest.mark.parametrize("use", ["{{ g.name }}", "{% if g.name == 'a' or x %}a{% endif %}"])
@pytest.mark.usefixtures("untracked")
def test_a_deleted_row_makes_a_miss(each_site, use):
    Group.objects.create(name="a")
    source = f"[{{% for g in groups %}}{{% nocache g %}}{use}{{% endnocache %}}{{% endfor %}}]"
    page_from(each_site, source, {"groups": Group.objects.all})
    assert each_site.get().text == "[a]"
    Group.objects.all().delete()
    assert [(a.text, status(a)) for a in (each_site.get(), each_site.get())] == [
        ("[]", "fwd=bypass; detail=deleted-row"),
        ("[]", "fwd=uri-miss; stored"),
    ]


@pytest.mark.parametrize("changed", ["page.html", "base.html"])
def test_a_changed_template_is_a_clean_miss(site, settings, changed):
    page = "{% extends 'base.html' %}" + SUPER
    templates = {"page.html": page, "base.html": "{% block a %}{{ user }}{% endblock %}"}
    page_from(site, page, others=templates)
    site.get()
    install(settings, {**templates, changed: templates[changed] + "{# new #}"})
    assert [status(site.get())[:3] for _ in range(2)] == ["fwd", "hit"]


def test_the_context_processors_run_once_for_all_holes(site, settings):
    install(settings, {}, processors=[f"{__name__}.counting"])
    page_from(site, "{% nocache %}{{ greeting }}{% endnocache %}" * 3)
    site.get()
    processed.clear()
    assert (site.get().text, len(processed)) == ("Hello" * 3, 1)


@pytest.mark.parametrize("method", ["get", "post"])
def test_it_may_name_an_expression_or_a_variable_that_is_absent(site, method):
    source = (
        "{% nocache a absent c=b|upper %}{{ a }}{{ c }}{{ absent|default:'-' }}{% endnocache %}"
    )
    page_from(site, source, {"a": "a", "b": "b"})
    assert site.visitor().request(method).text == "aB-"


MISUSES = {
    "{% nocache user %}{% endnocache %}": "names 'user'",
    "{% nocache messages %}{% endnocache %}": "names 'messages'",
    "{% nocache name=request.user.username %}{% endnocache %}": "names 'request.user.username'",
    "{% with me=user %}{% nocache me %}{% endnocache %}{% endwith %}": "names 'me'",
    "{% nocache rows %}{% endnocache %}": "cannot store 'rows': a QuerySet is neither",
    "{% nocache new %}{% endnocache %}": "cannot store 'new': an unsaved auth.Group",
    "{% nocache a.b %}{% endnocache %}": "takes names and name=value",
    "{% filter cut:'~' %}" + NAME + "{% endfilter %}": "is inside {% filter %}",
    "{% cache 60 x %}" + NAME + "{% endcache %}": "is inside Django's {% cache %}",
}


@pytest.mark.parametrize(("source", "problem"), MISUSES.items())
def test_misuse_names_the_template_and_line(site, source, problem):
    page_from(site, f"\n\n{source}", {"rows": Group.objects.all(), "new": Group()})
    assert f"page.html, line 3 {problem}" in error_of(site.get())


@pytest.mark.parametrize(
    "filter_",
    ["upper", "lower", "force_escape", "striptags", "linebreaksbr", "length", "urlencode"],
)
def test_a_filter_that_changes_a_marker_raises(site, filter_):
    page = (
        f"{{% extends 'base.html' %}}{{% block a %}}{{{{ block.super|{filter_} }}}}{{% endblock %}}"
    )
    page_from(site, page, others={"base.html": f"{{% block a %}}\n{NAME}{{% endblock %}}"})
    assert "base.html, line 2 was changed or dropped" in error_of(site.get())


def test_a_view_that_repacks_its_render_raises(each_site):
    install(each_site.settings, {"page.html": NAME})
    each_site.cached(lambda request: JsonResponse({"html": render(request, "page.html").text}))
    assert "page.html, line 1 was changed or dropped" in error_of(each_site.get())


def test_a_marker_that_was_kept_from_an_earlier_render_raises(site, settings):
    install(settings, {"page.html": NAME})
    kept = []

    def view(request):
        kept.append(render(request, "page.html").content)
        return HttpResponse(kept[0])

    site.cached(view)
    assert site.get("/page/?1").text == NOBODY
    for answer in (site.get(), site.visitor().request("post")):
        assert "has kept the output of {% nocache %} in page.html, line 1" in error_of(answer)


def mails(request):
    mail.send_mail("Hi", render_to_string("page.html", {}, request), None, ["a@b.example"])
    return HttpResponse(mail.outbox[-1].body)


def mails_from_a_tag(request):
    inner = engines["django"].get_template("page.html").template
    return render(request, "outer.html", {"call": lambda: inner.render(RequestContext(request))})


def keeps_a_value(request):
    return HttpResponse(
        cache.remember(str(request.GET), 60, lambda: render(request, "page.html").text)
    )


def calls_back(request):
    response = TemplateResponse(request, "outer.html", {"call": ""})
    response.add_post_render_callback(lambda _: mails(request))
    return response


IN_PLACE = [
    mails,
    mails_from_a_tag,
    keeps_a_value,
    calls_back,
    lambda request: HttpResponse(TemplateResponse(request, "page.html").rendered_content),
    lambda request: TemplateResponse(request, engines["django"].from_string(NAME)),
    cache_page(60)(lambda request: render(request, "page.html")),
]


@pytest.mark.parametrize("view", IN_PLACE)
def test_output_that_may_go_elsewhere_is_rendered_in_place_under_the_watch(site, settings, view):
    install(settings, {"page.html": NAME, "outer.html": "{{ call }}"})
    site.cached(view)
    assert site.get().text == NOBODY and all(m.body == NOBODY for m in mail.outbox)
    assert status(site.visitor("ann").get()) == "fwd=bypass; detail=credentials"


def test_the_shared_parts_validators_and_lifetime_are_dropped(each_site):
    install(each_site.settings, {"page.html": NAME})
    headers = {
        "ETag": '"1"',
        "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT",
        "Expires": "Thu, 01 Jan 2099 00:00:00 GMT",
        "Cache-Control": "public, s-maxage=600, max-age=60",
    }

    def view(request):
        content = render(request, "page.html").content
        return HttpResponse(content, headers={**headers, "Content-Length": len(content)})

    each_site.cached(view)
    for answer in (each_site.get(if_none_match='"1"'), each_site.get(if_none_match='"1"')):
        assert (answer.text, answer["Content-Length"]) == (NOBODY, str(len(NOBODY)))
        assert [answer.get(name) for name in headers] == [None, None, None, "max-age=60, private"]
    assert is_hit(answer)


@pytest.mark.parametrize("code", [200, 404, 500])
def test_a_response_that_is_not_stored_is_filled_too(each_site, code):
    install(each_site.settings, {"page.html": NAME})

    def view(request):
        (response := render(request, "page.html", status=code)).set_cookie("a", "b")
        return response

    each_site.cached(view)
    assert [(a.status_code, a.text) for a in (each_site.get(), each_site.get())] == [
        (code, NOBODY)
    ] * 2


def test_a_render_may_be_dropped_for_a_redirect(site, settings):
    install(settings, {"page.html": NAME})
    site.cached(lambda request: render(request, "page.html") and redirect("/"))
    assert site.get().status_code == 302


def test_the_debug_page_shows_the_views_own_error(site, settings):
    settings.DEBUG = True
    page_from(site, NAME + "{% url 'nowhere' %}")
    assert "NoReverseMatch at /page/" in site.get().text


def test_gzip_page_inside_the_cache(site, settings):
    install(settings, {"page.html": "." * 500 + NAME})
    site.cached(gzip_page(lambda request: render(request, "page.html")))
    site.get(accept_encoding="gzip")
    assert is_hit(hit := site.visitor("ann").get(accept_encoding="gzip"))
    assert gzip.decompress(hit.content) == b"." * 500 + b"<ann>"
