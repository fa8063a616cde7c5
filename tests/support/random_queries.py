"""Random reads and writes of the test library, over so few values that they often meet."""

import random
from contextlib import suppress
from uuid import UUID

from django.db import IntegrityError, connection, transaction
from django.db.models import (
    Count,
    Exists,
    F,
    FilteredRelation,
    Func,
    IntegerField,
    Max,
    Model,
    OuterRef,
    Prefetch,
    Q,
    Subquery,
    Sum,
    Window,
)
from django.db.models.expressions import RawSQL
from django.db.models.functions import RowNumber, Upper

from tests.tracking.library.models import Author, Book, Booking, Copy, Novel, Shelf

KEYS = range(1, 9)


def uuid(number):
    return UUID(int=number * 0x9E3779B97F4A7C15F39CC0605CEDC834 % 2**128)


def plain(value):
    """What a caller can tell of a result, related and prefetched rows included."""
    if isinstance(value, Model):
        fields = {name: plain(each) for name, each in vars(value).items() if name[0] != "_"}
        related = {name: str(each) for name, each in value._state.fields_cache.items()}
        prefetched = getattr(value, "_prefetched_objects_cache", {})
        return fields, related, {name: plain(rows) for name, rows in prefetched.items()}
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if hasattr(value, "__iter__") and not isinstance(value, str):
        return [plain(each) for each in value]
    return value


def _condition(rng):
    key, other = rng.sample(KEYS, 2)
    word = rng.choice("abc")
    level = rng.randrange(4)
    copies = Copy.objects.filter(book=OuterRef("pk"), wear__gte=level)
    condition = rng.choice([
        Q(), Q(pk=key), Q(pk__in=[key, other]), Q(author=key), Q(author__in=[key, other]),
        Q(author=None), Q(title=word), Q(title__gt=word), Q(author__visits__gte=level),
        Q(author__note=word), Q(shelves=key), Q(shelves__label=word), Q(novel__genre=word),
        Q(copy=uuid(key)), Q(copy__wear=level), Q(copy__booking__fee=level), Q(Exists(copies)),
        Q(author__book=key), Q(author__book__title=word), Q(pk=F("author__visits")),
        Q(author__name=f"n{key}"), Q(author__in=Author.objects.filter(note=word)),
        Q(pk__in=Book.objects.filter(author=key).values("pk")),
    ])  # fmt: skip
    chance = rng.random()
    if chance < 0.1:
        return ~condition
    if chance < 0.2:
        return condition | _condition(rng)
    return condition & _condition(rng) if chance < 0.4 else condition


def read(seed):
    """The same query for the same seed. Each is ordered, so that it has only one right answer."""
    rng = random.Random(seed)
    key, other = rng.sample(KEYS, 2)
    level = rng.randrange(4)
    order = rng.choice(["pk", "-pk", "title", "-title", "author__note", F("title").desc()]), "pk"
    books = Book.objects.filter(_condition(rng)).order_by(*order)
    authors = Author.objects.order_by("pk")
    copies = Copy.objects.order_by("wear", "book", "pk")
    latest = Book.objects.filter(author=OuterRef("pk")).order_by("-title").values("title")[:1]
    worn = FilteredRelation("copy", condition=Q(copy__wear=level))
    rank = Window(RowNumber(), partition_by="author", order_by=("title", "pk"))
    unquoted = Func(template="visits", output_field=IntegerField())
    by_hand = RawSQL("SELECT MAX(wear) FROM library_copy", (), IntegerField())
    query = rng.choice([
        lambda: books, lambda: books[:2], lambda: books[1:3], books.first, books.count,
        books.exists, books.distinct, books.iterator, books.distinct().count, books[:3].count,
        lambda: books.values_list("title"),
        lambda: books.values("pk", "author__visits"),
        lambda: books.only("title")[:3],
        lambda: books.select_related("author")[:3],
        lambda: books.annotate(upper=Upper("title"), count=Count("copy")),
        lambda: books.annotate(worn=worn).values_list("pk", "worn__wear"),
        lambda: books.annotate(rank=rank).filter(rank=1).values_list("pk"),
        lambda: books.aggregate(Max("title"), Sum("author__visits")),
        lambda: books.values("title").annotate(count=Count("pk")).order_by("title"),
        lambda: books.prefetch_related(Prefetch("shelves", Shelf.objects.order_by("pk"))),
        lambda: books.prefetch_related(Prefetch("copy_set", copies)),
        lambda: books.prefetch_related(Prefetch("copy_set", copies[:1], to_attr="best")),
        lambda: books.order_by().values("title").union(authors.order_by().values("note"))
            .order_by("title"),
        lambda: authors.filter(pk=key),
        lambda: authors.filter(pk=key, visits__gte=level),
        lambda: authors.filter(name=f"n{key}"),
        lambda: authors.filter(name__in=[f"m{each}" for each in KEYS]),
        lambda: authors.filter(name__in=[f"n{each}" for each in KEYS]),
        lambda: authors.filter(name__in=[f"n{key}", f"m{key}", f"m{other}"], visits__gte=level)[:1],
        lambda: Book.objects.filter(author=key).order_by(*order)[:2],
        lambda: Book.objects.filter(author__in=[key, other]).order_by(*order)[1:],
        lambda: authors.order_by("visits", "pk")[:2],
        lambda: authors.annotate(latest=Subquery(latest)),
        lambda: authors.annotate(count=Count("book")).filter(count__gte=level),
        lambda: authors.alias(number=unquoted).filter(number=level),
        lambda: authors.extra(where=["visits = %s"], params=[level]),
        lambda: authors.annotate(most=by_hand)[:1],
        lambda: Novel.objects.filter(author=key).order_by("genre", "pk"),
        lambda: Novel.objects.filter(pk=key),
        lambda: copies.filter(pk=uuid(key)),
        lambda: copies.filter(book__in=[key, other]),
        lambda: copies[:2],
        lambda: Booking.objects.filter(copy=uuid(key)).order_by("day"),
        lambda: Booking.objects.filter(pk=(uuid(key), level)),
    ])  # fmt: skip
    return plain(query())


def _rename(author):
    initial = "m" if author.name.startswith("n") else "n"
    author.name = f"{initial}{author.pk}"
    author.save()


def _write(rng):
    key, other = rng.sample(KEYS, 2)
    word = rng.choice("abc")
    level = rng.randrange(4)
    author = Author.objects.filter(pk=other).first()
    book = Book.objects.filter(pk=other).first()
    shelf = Shelf.objects.filter(pk=key).first()
    copy = Copy.objects.filter(pk=uuid(other)).first()
    unique = {} if connection.vendor == "mysql" else {"unique_fields": ["pk"]}
    two = [Book(pk=key, title=word, author=author), Book(pk=other, title=word)]
    everyday = [
        lambda: Author(pk=key, name=f"{rng.choice('nm')}{key}", visits=level, note=word).save(),
        lambda: author and _rename(author),
        lambda: Author.objects.filter(pk=key).update(visits=level),
        lambda: Author.objects.filter(pk__in=[key, other]).update(note=word),
        lambda: Book(pk=key, title=word, author=author).save(),
        lambda: Book.objects.filter(pk=key).update(title=word),
        lambda: Book.objects.filter(pk=key).update(author=author),
        lambda: Book.objects.bulk_update(two, ["title"]),
        lambda: Book.objects.bulk_create(two, ignore_conflicts=True),
        lambda: Novel(pk=key, id=key, title=word, genre=word, author=author).save(),
        lambda: Novel.objects.filter(pk=key).update(title=word, genre=rng.choice("abc")),
        lambda: Shelf(pk=key, label=word).save(),
        lambda: book and shelf and book.shelves.add(shelf),
        lambda: book and Copy(pk=uuid(key), book=book, wear=level).save(),
        lambda: Copy.objects.filter(pk=str(uuid(key))).update(wear=level),
        lambda: copy and Booking(copy=copy, day=level, fee=rng.randrange(4)).save(),
    ]
    sweeping = [
        lambda: Book.objects.filter(_condition(rng)).update(title=word),
        lambda: Book.objects.filter(Q(pk=key) | Q(title=word)).update(author=author),
        lambda: Author.objects.exclude(pk=key).update(visits=level),
        lambda: Book.objects.bulk_create(
            two, update_conflicts=True, update_fields=["title"], **unique
        ),
        lambda: Copy.objects.filter(pk=uuid(key), booking=None).update(id=uuid(other)),
        lambda: Author.objects.filter(pk=key).delete(),
        lambda: Book.objects.filter(pk=key).delete(),
        lambda: Copy.objects.filter(wear=level).delete(),
        lambda: book and book.shelves.clear(),
    ]
    with suppress(IntegrityError), transaction.atomic():
        rng.choice(everyday if rng.random() < 0.75 else sweeping)()


def write(seed):
    """One write, or a transaction of several of which some may be rolled back."""
    rng = random.Random(seed)
    if rng.random() < 0.8:
        _write(rng)
        return
    with transaction.atomic():
        _write(rng)
        with transaction.atomic():
            _write(rng)
            transaction.set_rollback(rng.random() < 0.5)
        _write(rng)
        transaction.set_rollback(rng.random() < 0.2)
