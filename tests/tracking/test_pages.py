"""Tracked pages and fragments, through the decorator and the middleware, over WSGI and ASGI."""

from functools import partial

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.contrib.auth.models import User
from django.core.cache import cache as default_cache
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import register_converter
from django.urls.converters import IntConverter
from django.utils.functional import SimpleLazyObject

from django_stampede import depends_on
from tests.support.holes import page_from
from tests.support.internals import wait_for_waiters
from tests.support.site import is_hit, template
from tests.support.tracker import ledger_keys
from tests.support.tracking import Query, elsewhere, name, rename, retitle, title
from tests.tracking.library.models import Author

pytestmark = pytest.mark.usefixtures("ann")
once = pytest.mark.parametrize("through", ["decorator"])


def fragment(label, body):
    return f"{{% cache_flexible 60 600 {label} %}}{body}{{% endcache_flexible %}}"


def view_of(source, context):
    compiled = template("{% load stampede %}" + source)
    return lambda request: HttpResponse(compiled.render(context(), request))


def text(site, url="/page/"):
    return site.get(url).content.decode()


def test_a_page_follows_the_values_inside_its_fragments(site):
    context = {"name": lambda: default_cache.remember("name", 60, name)}
    site.cached(
        view_of(fragment("f", "{{ name }}") + "{{ title }}", lambda: {**context, "title": title})
    )
    assert text(site) == "AnnRain"
    retitle()
    assert text(site) == "AnnHail"
    assert is_hit(site.get())
    rename()
    assert text(site) == "BoHail"
    assert is_hit(site.get())


@once
@pytest.mark.parametrize("is_cached", [False, True])
def test_a_fragment_inherits_what_its_view_has_read(site, is_cached):
    renders = Query(lambda: "")

    def context():
        author = default_cache.remember("name", 60, name) if is_cached else name()
        return {"author": author, "count": renders}

    site.route(view_of(fragment("f", "{{ author }}{{ count }}"), context))
    assert [text(site), text(site), renders.runs] == ["Ann", "Ann", 1]
    rename()
    assert [text(site), text(site), renders.runs] == ["Bo", "Bo", 2]


@once
def test_a_fragment_inherits_a_queryset_that_an_earlier_one_ran(site):
    source = fragment("f", "{{ all|length }}") + fragment("g", "{{ all.0 }}")
    site.route(view_of(source, lambda: {"all": Author.objects.all()}))
    assert text(site) == "1Ann"
    rename()
    assert text(site) == "1Bo"


@once
@pytest.mark.parametrize("is_async", [False, True])
def test_a_streamed_fragment_inherits_what_its_view_has_read(site, is_async):
    renders = Query(lambda: "")
    compiled = template("{% load stampede %}" + fragment("f", "{{ author }}{{ count }}"))

    def view(request):
        render = partial(compiled.render, {"author": name(), "count": renders}, request)

        def chunks():
            yield render()

        async def achunks():
            yield await sync_to_async(render)()

        return StreamingHttpResponse(achunks() if is_async else chunks())

    async def join(response):
        return b"".join([chunk async for chunk in response])

    def streamed():
        return async_to_sync(join)(site.get()) if is_async else b"".join(site.get())

    site.route(view)
    assert [streamed(), streamed(), renders.runs] == [b"Ann", b"Ann", 1]
    rename()
    assert [streamed(), streamed(), renders.runs] == [b"Bo", b"Bo", 2]


def reads_users(get_response):
    return lambda request: (User.objects.count(), get_response(request))[1]


def test_what_middleware_read_is_not_inherited(site):
    renders = Query(lambda: "")
    site.outer(reads_users)
    site.route(view_of(fragment("f", "{{ count }}"), lambda: {"a": name(), "count": renders}), "f/")
    site.page(lambda request: name())
    site.get(), site.get("/f/?a")
    User.objects.create()
    site.get("/f/?b")
    assert (is_hit(site.get()), renders.runs) == (True, 1)


class AuthorConverter(IntConverter):
    def to_python(self, value):
        return Author.objects.prefetch_related("book_set").get(pk=value)


class NameConverter(IntConverter):
    def to_python(self, value):
        return Author.objects.get(pk=value).name


class LazyConverter(IntConverter):
    def to_python(self, value):
        return SimpleLazyObject(lambda: Author.objects.get(pk=value))


register_converter(LazyConverter, "lazy_author")
register_converter(AuthorConverter, "author")
register_converter(NameConverter, "name")


def test_a_page_follows_what_a_url_converter_has_loaded(site, ann):
    def view(request, author):
        return HttpResponse(f"{author} {author.book_set.all()[0]}")

    if site.is_async:
        pytest.skip("Under ASGI, Django does not let a converter run a query.")
    site.cached(view, "<author:author>/")
    url = f"/{ann.pk}/"
    assert text(site, url) == "Ann Rain"
    assert is_hit(site.get(url))
    rename()
    assert text(site, url) == "Bo Rain"
    retitle()
    assert text(site, url) == "Bo Hail"


def test_so_it_does_if_the_converter_gives_a_lazy_row(site, ann):
    site.cached(lambda request, author: HttpResponse(author.name), "<lazy_author:author>/")
    url = f"/{ann.pk}/"
    assert (text(site, url), is_hit(site.get(url))) == ("Ann", True)
    rename()
    assert text(site, url) == "Bo"


def test_so_it_does_if_the_converter_gives_only_a_text(site, ann):
    if site.is_async:
        pytest.skip("Under ASGI, Django does not let a converter run a query.")
    site.cached(lambda request, name: HttpResponse(name), "<name:name>/")
    url = f"/{ann.pk}/"
    assert (text(site, url), is_hit(site.get(url))) == ("Ann", True)
    rename()
    assert text(site, url) == "Bo"


@once
def test_an_earlier_fragments_hit_is_not_inherited(site):
    renders, first = Query(title), fragment("f", "{{ name }}")
    site.route(view_of(first, lambda: {"name": name}), "first/")
    site.route(view_of(first + fragment("g", "{{ t }}"), lambda: {"name": name, "t": renders}))
    site.get("/first/"), site.get()
    rename()
    assert (text(site), renders.runs) == ("BoRain", 1)


@once
@pytest.mark.parametrize("kind", ["fragment", "value", "fragment of a value"])
def test_a_write_after_the_views_read_outdates_what_is_built_from_it(site, kind):
    writes = [rename]

    def context():
        author = default_cache.remember("name", 60, name) if "of" in kind else name()
        while writes:
            elsewhere(writes.pop()).result()
        if kind == "value":
            author = default_cache.remember("k", 60, lambda: depends_on(Author) or author)
        return {"author": author}

    site.route(
        view_of("{{ author }}" if kind == "value" else fragment("f", "{{ author }}"), context)
    )
    assert [text(site), text(site)] == ["Ann", "Bo"]


@once
def test_a_follower_takes_no_fragment_whose_view_read_before_it_came(site, cache):
    """The fragment that she would take starts after she came, but its author was loaded before."""
    loaded = Query(held=True)
    slow = Query(lambda: "", held=True)
    contexts = [
        lambda: {"author": loaded()},
        lambda: {"author": "", "wait": lambda: (slow(), 1 / 0)},
        lambda: {"author": name()},
    ]
    site.route(view_of(fragment("f", "{{ wait }}{{ author }}"), lambda: contexts.pop(0)()))
    early = elsewhere(text, site)
    loaded.wait_until_running()
    rename()
    failing = elsewhere(text, site)
    slow.wait_until_running()
    loaded.finish()
    wait_for_waiters(cache, 1)
    late = elsewhere(text, site)
    wait_for_waiters(cache, 2)
    slow.finish()
    failing.result(), early.result()
    assert late.result() == "Bo"


def test_a_page_that_a_replay_refreshed_is_tracked(site, stopped_clock):
    from django_stampede.testing import capture_refreshes

    site.page(lambda request: name())
    site.get()
    stopped_clock.tick(61)
    with capture_refreshes() as refreshes:
        site.get()
    assert len(refreshes) == 1
    assert is_hit(site.get())
    rename()
    assert text(site) == "Bo"


@once
def test_an_early_read_that_missed_no_write_costs_no_rebuild(site):
    renders, writes = Query(title), [retitle]

    def context():
        author = name()
        while writes:
            writes.pop()()
        return {"author": author, "title": renders}

    site.route(view_of(fragment("f", "{{ author }}{{ title }}"), context))
    assert [text(site), text(site), renders.runs] == ["AnnHail", "AnnHail", 1]


@once
def test_an_early_read_is_not_trusted_when_the_ledger_was_lost_since(site, cache, server):
    steps = [lambda: server.delete(*ledger_keys(cache)), rename]

    def context():
        author = name()
        while steps:
            steps.pop()()
        return {"author": author}

    site.route(view_of(fragment("f", "{{ author }}"), context))
    assert [text(site), text(site)] == ["Ann", "Bo"]


@once
def test_pages_and_fragments_can_opt_out_or_lag(site, stopped_clock):
    site.page(lambda request: name(), at="out/", track=False)
    site.page(lambda request: name(), at="lags/", max_lag=30)
    source = fragment("f track=False", "{{ name }}") + fragment("g max_lag=30", "{{ name }}")
    site.route(view_of(source, lambda: {"name": name}))
    urls = "/out/", "/lags/", "/page/"
    assert [text(site, url) for url in urls] == ["Ann", "Ann", "AnnAnn"]
    rename()
    assert [text(site, url) for url in urls] == ["Ann", "Ann", "AnnAnn"]
    stopped_clock.tick(31)
    assert [text(site, url) for url in urls] == ["Ann", "Bo", "AnnBo"]


@once
def test_a_page_counts_a_queryset_that_an_untracked_fragment_ran(site):
    source = fragment("f track=False", "{{ all|length }}") + "{{ all.0 }}"
    site.cached(view_of(source, lambda: {"all": Author.objects.all()}))
    assert text(site) == "1Ann"
    rename()
    assert text(site) == "1Bo"


def test_a_holes_reads_are_not_its_pages(site, ann):
    source = "{{ title }}{% nocache author %}{{ author.name }}{% endnocache %}"
    page_from(site, source, {"title": title, "author": ann})
    assert text(site) == "RainAnn"
    rename()
    assert (is_hit(page := site.get()), page.content) == (True, b"RainBo")
    retitle()
    assert text(site).startswith("Hail")


@pytest.mark.parametrize("shown", ["author.name", "book.title"])
def test_a_fragment_in_a_hole_follows_the_holes_arguments_and_reads(site, ann, shown):
    inside = fragment("f", f"{{{{ {shown} }}}}")
    if shown == "book.title":
        inside = f"{{% with book=author.book_set.first %}}{inside}{{% endwith %}}"
    view = page_from(site, f"{{% nocache author %}}{inside}{{% endnocache %}}", {"author": ann})
    assert text(site) in ("Ann", "Rain")
    for new in ("second", "third"):
        (rename if shown == "author.name" else retitle)(new)
        assert text(site) == new
    assert view.runs == 1


def test_a_write_does_not_end_a_hit_for_miss(site):
    site.page(lambda request: HttpResponse(name(), headers={"Cache-Control": "private"}))
    site.get(), site.get()
    (key,) = default_cache.keys("stampede.page.*")
    rename()
    assert default_cache.inspect(key).state == "stale"


def shuffled():
    return Author.objects.order_by("?")[0].name


def test_the_middleware_does_not_share_a_random_order(site, through, caplog):
    site.page(lambda request: shuffled())
    site.get()
    status = site.get()["Cache-Status"]
    assert "detail=random" in status if through == "middleware" else "; hit" in status
    assert (f"{__file__}:" in caplog.text) == (through == "middleware")


@pytest.mark.parametrize("through", ["middleware"])
@pytest.mark.parametrize(
    "source", [fragment("f", "{{ shuffled }}"), "{% nocache all %}{{ all.0 }}{% endnocache %}"]
)
def test_a_random_order_in_a_part_of_its_own_leaves_the_page_shared(site, source):
    context = {"shuffled": shuffled, "all": "A"}
    site.cached(view_of(source, lambda: context))
    assert text(site).startswith("A")
    assert is_hit(site.get())


@pytest.mark.parametrize(
    ("ignored", "is_stored"),
    [("library.Author.visits", True), ("library.Author.note", False), ("library.Author", False)],
)
def test_only_an_update_of_ignored_fields_lets_a_page_be_stored(
    configure, site, ignored, is_stored
):
    configure(TRACK={"IGNORE": [ignored]})
    site.page(lambda request: str(Author.objects.update(visits=1)))
    site.get()
    assert is_hit(site.get()) == is_stored
