import pytest
from django.core.checks import run_checks
from django.core.exceptions import ImproperlyConfigured

from tests.support.callers import never
from tests.support.tracking import name


@pytest.mark.parametrize(
    ("track", "message"),
    [
        ({"IGNORE": ["libary"]}, "Did you mean 'library'?"),
        ({"IGNORE": ["library.Autor"]}, "Did you mean 'Author'?"),
        ({"IGNORE": ["library.Author.vists"]}, "Did you mean 'visits'?"),
        ({"IGNORE": "library"}, "must be a list of strings"),
        ({"MAX_LAG": {"library.Author.name": 1}}, "is a field"),
        ({"MAX_LAG": {"library.": 1}}, "library has no model ''"),
        ({"MAX_LAG": {"library": -1}}, "must not be negative"),
        ({"MAX_LAG": 30}, "must be a dict"),
        ({"REPLICA_LAG": {"replica": 1}}, "not in DATABASES"),
        ({"MAXLAG": {}}, "Did you mean 'MAX_LAG'?"),
        (True, "must be a dict"),
    ],
)
def test_a_wrong_setting_is_a_check_error(configure, track, message):
    configure(TRACK=track)
    (error,) = run_checks(tags=["caches"])
    assert error.is_serious()
    assert message in error.msg


def test_a_right_one_is_not(configure):
    ignore = ["auth", "library.Book", "library.Book.author", "library.Book.shelves"]
    configure(TRACK={"IGNORE": ignore, "MAX_LAG": {"*": "2"}, "REPLICA_LAG": {"default": 1}})
    assert run_checks(tags=["caches"]) == []


@pytest.mark.parametrize(
    "options", [{"track": "no"}, {"max_lag": -1}, {"max_lag": "1"}, {"track": False, "max_lag": 1}]
)
def test_wrong_arguments(cache, options):
    with pytest.raises((TypeError, ValueError), match=r"track|max_lag"):
        cache.remember("k", 60, never, **options)


def test_it_needs_the_app(configure, settings):
    settings.INSTALLED_APPS = [app for app in settings.INSTALLED_APPS if app != "django_stampede"]
    with pytest.raises(ImproperlyConfigured, match="INSTALLED_APPS"):
        configure().get("k")


def test_entries_from_before_stay_hits_but_tracked_ones_need_a_tracker(configure, settings, ann):
    from django.core.cache import caches

    tracked = settings.CACHES
    caches["default"].remember("new", 60, name)
    settings.CACHES = {"default": {**tracked["default"], "STAMPEDE": {}}}
    caches["default"].remember("old", 60, name)
    assert caches["default"].get("new") is None
    settings.CACHES = tracked
    assert caches["default"].remember("old", 60, never) == "Ann"
