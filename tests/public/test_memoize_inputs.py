"""What a memoized function depends on besides its arguments: the locale, and a closure."""

import asyncio
import datetime
import functools
import threading

import pytest
from django.contrib.auth.models import User
from django.db import transaction
from django.db.models.functions import ExtractHour
from django.utils import formats, timezone, translation
from django.utils.timezone import get_current_timezone
from django.utils.translation import gettext, gettext_lazy, ngettext

from django_stampede import memoize
from django_stampede.core.entry import Entry
from django_stampede.keying import digest, spell
from django_stampede.testing import capture_refreshes
from tests.support.site import template

NOON = datetime.datetime(2020, 1, 1, 12, tzinfo=datetime.UTC)
JSON = {"SERIALIZER": "django_redis.serializers.json.JSONSerializer"}
FRAGMENT = (
    "{% load i18n stampede %}"
    "{% cache_flexible 60 600 word %}{% translate 'Monday' %}{% endcache_flexible %}"
)
LOCALES = [("en", "UTC"), ("de", "UTC"), ("en", "Asia/Tokyo"), ("de", "Asia/Tokyo")]
runs = []


@memoize(60)
def monday():
    return gettext("Monday")


USES = {
    "gettext": lambda: gettext("Monday"),
    "plural": lambda: ngettext("%(num)d year", "%(num)d years", 2),
    "lazy": lambda: f"{gettext_lazy('Monday')}",
    "format": lambda: formats.number_format(1.5),
    "zone": lambda: timezone.localtime(NOON).hour,
    "imported zone": lambda: str(get_current_timezone()),
    "both": lambda: formats.date_format(timezone.localtime(NOON), "l H"),
    "zone in German": lambda: gettext("Monday") == "Montag" and timezone.localtime(NOON).hour,
    "memoized": lambda: monday(),
    "fragment": lambda: template(FRAGMENT).render({}),
    "neither": lambda: str(timezone.get_default_timezone()),
}


@memoize((60, 600))
def use(name):
    runs.append(name)
    return USES[name]()


@memoize((60, 600))
async def ause(name):
    runs.append(name)
    return USES[name]()


@pytest.fixture(autouse=True)
def _no_runs_yet(cache):
    runs.clear()


def in_each_locale(function, *args):
    results = []
    for language, zone in LOCALES:
        with translation.override(language), timezone.override(zone):
            results.append(function(*args))
    return results


@pytest.mark.parametrize("name", USES)
def test_each_locale_gets_what_the_function_would_give(name, flavour):
    call = use if flavour == "sync" else lambda name: asyncio.run(ause(name))
    expected = in_each_locale(USES[name])  # so that the cached parts are hits below
    assert in_each_locale(call, name) == in_each_locale(call, name) == expected
    assert len(runs) == (4 if name == "fragment" else len(set(expected)))


def test_a_fragment_counts_where_no_language_was_ever_activated():
    use.uncached("fragment")
    thread = threading.Thread(target=use, args=["fragment"])
    thread.start()
    thread.join(5)
    with translation.override("de"):
        assert use("fragment") == "Montag"


def test_the_calls_own_key_is_as_it_was_and_removing_it_reaches_every_locale(cache, server):
    keys = {n: f"{__name__}.use:{digest(spell({'name': n}))}" for n in ("neither", "both")}
    in_each_locale(use, "neither")
    assert (cache.keys("*"), cache.get(keys["neither"])) == ([keys["neither"]], "UTC")
    in_each_locale(use, "both")
    raw = server.get(cache.make_key(keys["both"]))
    assert (Entry(raw).invalid, raw[-9]) == (False, 3)  # a version that 0.2 takes as a miss
    for drop in (use.invalidate, use.refresh, lambda name: cache.delete(keys[name])):
        runs.clear()
        drop("both")
        assert in_each_locale(use, "both") == in_each_locale(USES["both"])
        assert len(runs) == 4
    assert use.refresh("gettext") == "Monday"


def test_a_stale_result_is_refreshed_without_dropping_the_other_languages(stopped_clock):
    in_each_locale(use, "gettext")
    stopped_clock.tick(100)
    with capture_refreshes(), translation.override("en"):
        use("gettext")
    with capture_refreshes(), translation.override("de"):
        assert (use("gettext"), len(runs)) == ("Montag", 3)
    assert len(runs) == 4


@pytest.mark.django_db
def test_what_is_evaluated_only_to_be_stored_counts(configure):
    @memoize(60)
    def hours():
        return User.objects.values_list(ExtractHour("date_joined"), flat=True)

    @memoize(lambda value: len(value))
    def word():
        return [gettext_lazy("Monday")] * 60

    User.objects.create(date_joined=NOON)
    assert in_each_locale(lambda: hours()[0]) == [12, 12, 21, 21]
    configure(options=JSON)
    assert in_each_locale(lambda: str(word()[0])) == ["Monday", "Montag"] * 2


def times(factor):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args):
            return factor * function(*args)

        return wrapper

    return decorate


def price(number):
    return number


@memoize(60)
@times(2)
def doubled(number):
    return number


class Base:
    @classmethod
    def name(cls):
        return "base"


class Child(Base):
    @memoize(60)
    @classmethod
    def name(cls):
        return super().name()


def closing_over(value):
    @memoize(60)
    def get():
        runs.append(1)
        return value() if callable(value) else value

    return get


def test_closures_share_only_where_their_variables_are_equal():
    values = [1, 2, [1], lambda: 3, lambda: 4, functools.partial(price, 5), closing_over(6)]
    values += [closing_over(7), *(lambda n=n: n for n in (8, 9))]
    for _ in range(2):
        assert [closing_over(value)() for value in values] == [1, 2, [1], 3, 4, 5, 6, 7, 8, 9]
    assert len(runs) == len(values) + 2


def test_a_variable_counts_as_it_is_now_unless_the_function_itself_changes_it():
    rates, calls, count = {"vat": 1}, [], 0

    @memoize(60)
    def rate():
        nonlocal count
        count += 1
        calls.append(object())
        return rates["vat"]

    assert (rate(), rate(), count) == (1, 1, 1)
    rates["vat"] = 2
    assert (rate(), rate(), count) == (2, 2, 2)


def test_a_variable_that_cannot_be_keyed_is_named(rf):
    request = rf.get("/a")

    def path():
        return request.path

    with pytest.raises(TypeError, match=r"'request'.*WSGIRequest.*key="):
        memoize(60)(path)()
    with pytest.raises(TypeError, match="'self'"):
        memoize(60)(request.get_full_path)()
    assert memoize(60, key=lambda: request.path)(path)() == "/a"


@pytest.mark.django_db
def test_recursion_and_decorators():
    @memoize(60)
    @transaction.atomic
    def is_even(n):
        return n == 0 or is_odd(n - 1)

    @memoize(60)
    def is_odd(n):
        return n != 0 and is_even(n - 1)

    @memoize(60)
    def fibonacci(n):
        runs.append(n)
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert (is_even(4), is_odd(4), fibonacci(10), len(runs)) == (True, False, 55, 11)
    assert [memoize(60)(times(factor)(price))(5) for factor in (2, 3)] == [10, 15]


def test_a_function_that_its_name_identifies_keeps_its_key(cache):
    assert (doubled(4), Child.name()) == (8, "base")
    assert cache.get(f"{__name__}.doubled:{digest(spell({'number': 4}))}") == 8
    assert cache.get(f"{__name__}.Child.name:{digest(spell({'cls': Child}))}") == "base"
