"""A row that a hole was given has, on a hit, all that the view's instance had."""

import itertools

import pytest
from django.apps import apps
from django.db import connection, connections, models
from django.db.models import Count, F, Prefetch, Value
from django.http import HttpResponse
from django.shortcuts import render
from django.utils.functional import cached_property

from django_stampede import invalidate_url, on_each_visit
from tests.support.holes import NOT_SHARED, SHARED, hits_of, install
from tests.support.layers import warnings_in
from tests.support.site import is_hit, status
from tests.tracking.library.models import Author, Book, Shelf


class Helper:
    """What a model may make for each of its instances."""


class Portrait(models.Model):
    """The authors, with their note as a file."""

    name = models.CharField(max_length=50)
    note = models.FileField()

    class Meta:
        app_label = "library"
        db_table = Author._meta.db_table
        managed = False

    def __str__(self):
        return f"{self.name} in {self._language}"

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.helper = Helper()
        self._language = "en"

    @cached_property
    def shout(self):
        return self.name.upper()

    @cached_property
    def books(self):
        return Book.objects.filter(author_id=self.pk)


del apps.all_models["library"]["portrait"]  # other tests go through all models
apps.clear_cache()


@pytest.fixture(autouse=True)
def library(db, monkeypatch):
    monkeypatch.setitem(apps.all_models["library"], "portrait", Portrait)
    ann = Author.objects.create(name="ann", note="ann.png")
    shelves = [Shelf.objects.create(label=label) for label in "xy"]
    for title in "ab":
        Book.objects.create(title=title, author=ann).shelves.set(shelves)
    yield
    monkeypatch.undo()
    apps.clear_cache()


def write_unseen(sql):
    """As another program would, so that the page stays."""
    connection.connection.execute(sql)


def changed(instance, **attributes):
    for name, value in attributes.items():
        setattr(instance, name, value)
    return instance


def with_author_changed():
    book = Book.objects.select_related("author").first()
    book.author.name = "new"
    return book


def prefetching(queryset, **options):
    return lambda: Author.objects.prefetch_related(Prefetch("book_set", queryset, **options)).get()


def hole(body):
    return f"{{% nocache row %}}{body}{{% endnocache %}}"


BOOKS = "{% for book in row.book_set.all %}{{ book }}{{ book.n }}{% endfor %}"
STORED = {
    "annotation": (Author.objects.annotate(n=Count("book")).get, "{{ row.n }}", "2"),
    "extra": (Author.objects.extra(select={"n": "7"}).get, "{{ row.n }}", "7"),
    "attribute": (lambda: changed(Author.objects.get(), n=[1]), "{{ row.n.0 }}", "1"),
    "language": (lambda: changed(Portrait.objects.get(), _language="de"), "{{ row }}", "ann in de"),
    "unsaved": (lambda: changed(Author.objects.get(), name="new"), "{{ row }}", "new"),
    "cached property set": (
        lambda: changed(Portrait.objects.get(), shout="!"),
        "{{ row.shout }}",
        "!",
    ),
    "select_related": (with_author_changed, "{{ row.author }}", "new"),
    "filtered prefetch": (prefetching(Book.objects.filter(title="b")), BOOKS, "b"),
    "empty prefetch": (prefetching(Book.objects.none()), BOOKS, ""),
    "ordered prefetch": (prefetching(Book.objects.order_by("-title")), BOOKS, "ba"),
    "annotated prefetch": (prefetching(Book.objects.annotate(n=Value(1))), BOOKS, "a1b1"),
    "to_attr": (
        prefetching(Book.objects.filter(title="b"), to_attr="some"),
        "{{ row.some.0 }}",
        "b",
    ),
    "nested prefetch": (
        Author.objects.prefetch_related(
            Prefetch("book_set__shelves", Shelf.objects.filter(label="y"))
        ).get,
        "{% for book in row.book_set.all %}{{ book.shelves.all|join:'' }}{% endfor %}",
        "yy",
    ),
    "reverse many-to-many": (
        Shelf.objects.prefetch_related(Prefetch("book_set", Book.objects.filter(title="b"))).first,
        "{{ row.book_set.count }}" + BOOKS,
        "1b",
    ),
    "an object that it leaves alone": (
        lambda: changed(Author.objects.get(), x=Helper()),
        "{{ row }}",
        "ann",
    ),
}


@pytest.mark.parametrize(("load", "body", "expected"), STORED.values(), ids=STORED)
def test_plain_differences_are_stored(site, load, body, expected):
    assert hits_of(site, hole(body), expected, lambda: {"row": load()}) == SHARED


@pytest.mark.parametrize(("load", "body", "expected"), STORED.values(), ids=STORED)
def test_a_fragment_hands_them_on_to_its_page(site, load, body, expected):
    inside = "{% with row=load %}" + hole(body) + "{% endwith %}"
    source = "{% cache_flexible 60 600 f %}" + inside + "{% endcache_flexible %}"
    hits_of(site, source, expected, lambda: {"load": lambda: load()}, visits=1)
    invalidate_url("/page/")
    answers = [site.visitor().request("post"), site.get(), site.get()]
    assert [answer.text for answer in answers] == [expected] * 3 and is_hit(answers[2])


UNSTORED = {
    "an object": (lambda: changed(Author.objects.get(), x=range(3)), "{{ row.x|length }}", "3"),
    "a file": (
        lambda: changed(Portrait.objects.get(), note=Portrait(note="b").note),
        "{{ row.note }}",
        "b",
    ),
    "an unsaved relation": (
        lambda: changed(Book.objects.first(), author=Author(name="n")),
        "{{ row.author }}",
        "n",
    ),
    "a query on a prefetch": (
        prefetching(Book.objects.filter(title="b")),
        "{{ row.book_set.first }}",
        "b",
    ),
}


@pytest.mark.parametrize(("load", "body", "expected"), UNSTORED.values(), ids=UNSTORED)
def test_a_use_of_anything_else_keeps_the_page_out(site, caplog, load, body, expected):
    assert hits_of(site, hole(body), expected, lambda: {"row": load()}) == NOT_SHARED
    (warning,) = warnings_in(caplog)
    assert "page.html, line 1 needs the attribute library." in warning


def test_reading_a_file_or_a_cached_property_is_no_change(site):
    shown = (
        "{{ row.note.name }} {{ row.shout }} {{ row.books|length }}{% if row.helper %}.{% endif %}"
    )
    context = {"rows": Portrait.objects.all}
    source = "{% for row in rows %}" + shown + hole(shown) + "{% endfor %}"
    assert hits_of(site, source, "ann.png ANN 2." * 2, lambda: context) == SHARED
    write_unseen("UPDATE library_author SET name = 'bob', note = 'bob.png'")
    assert is_hit(hit := site.get()) and hit.text == "ann.png ANN 2.bob.png BOB 2."


def test_whole_relations_are_loaded_afresh(site):
    load = Author.objects.prefetch_related("book_set__shelves").get
    hits_of(site, hole(BOOKS), "ab", lambda: {"row": load()})
    write_unseen("INSERT INTO library_book (title, author_id) SELECT 'c', id FROM library_author")
    assert is_hit(hit := site.get()) and hit.text == "abc"


def test_two_instances_of_one_row_and_one_that_a_tag_changes(site):
    shown = "{% nocache a b %}{{ a.n }}{{ b.n }} {% endnocache %}"
    source = shown + "{% set_attribute a 'n' 3 %}" + shown

    def context():
        return {"a": changed(Author.objects.get(), n=1), "b": changed(Author.objects.get(), n=2)}

    assert hits_of(site, source, "12 32 ", context) == SHARED


def test_an_unsaved_change_ends_with_the_value_that_it_replaced(site):
    def context():
        author = Author.objects.get()
        return {"row": changed(author, name=author.name.upper())}

    hits_of(site, hole("{{ row }}"), "ANN", context)
    write_unseen("UPDATE library_author SET name = 'bob'")
    answers = [site.get() for _ in range(3)]
    assert [answer.text for answer in answers] == ["BOB"] * 3 and is_hit(answers[2])


def test_a_write_during_the_render_is_no_unsaved_change(site):
    def context():
        author = Author.objects.annotate(n=Value(1)).get()
        write_unseen("UPDATE library_author SET visits = 1")
        return {"row": author}

    hits_of(site, hole("{{ row.visits }}"), "0", context, visits=1)
    assert is_hit(hit := site.get()) and hit.text == "1"


def test_an_async_view(each_site):
    install(each_site.settings, {"page.html": hole("{{ row.n }}")})

    async def view(request):
        row = await Author.objects.annotate(n=F("visits") + 1).aget()
        return render(request, "page.html", {"row": row})

    each_site.cached(view)
    answers = [each_site.get() for _ in range(2)]
    assert [answer.text for answer in answers] == ["1", "1"] and is_hit(answers[1])


def note(request, response, row, name):
    response["Note"] = str(getattr(row, name))


@pytest.mark.parametrize(("value", "expected"), [(1, "hit"), (range(1), "fwd")])
def test_on_each_visit_gets_them_too(site, value, expected):
    def view(request):
        response = HttpResponse()
        on_each_visit(request, response, note, changed(Author.objects.get(), n=value), "n")
        return response

    site.cached(view)
    answers = [site.get() for _ in range(3)]
    assert [answer["Note"] for answer in answers] == [str(value)] * 3
    assert status(answers[2]).startswith(expected)


class Router:
    def __init__(self, *aliases):
        self.aliases = itertools.cycle(aliases)

    def db_for_read(self, model, **hints):
        return next(self.aliases) if model is Author else None


@pytest.fixture
def replica(monkeypatch, settings):
    """Another name for the same database."""
    monkeypatch.setitem(settings.DATABASES, "replica", settings.DATABASES["default"])
    connections["replica"] = connections["default"]
    yield
    del connections["replica"]


@pytest.mark.parametrize(
    ("aliases", "using", "expected"),
    [
        (["replica"], None, "default"),
        (["replica", "default", "default"], None, "default"),
        (["default"], "replica", "replica"),
    ],
)
def test_the_routers_choose_on_each_hit_unless_the_view_did(
    site, settings, replica, aliases, using, expected
):
    settings.DATABASE_ROUTERS = [router := Router(*aliases)]
    source = hole("{{ row.book_set.all.db }}")
    hits_of(site, source, "replica", lambda: {"row": Author.objects.using(using).get()}, visits=1)
    router.aliases = itertools.cycle(["default"])
    assert is_hit(hit := site.get()) and hit.text == expected
