"""What reaches a proxy, and when."""

import queue
import threading

import pytest
from django.core.exceptions import ImproperlyConfigured

from django_stampede.conf.pages import site_settings
from django_stampede.proxies import purging
from django_stampede.proxies.keys import ALL_PAGES, tag_key
from testproject.servers import free_port
from tests.support.callers import PATIENCE


def use_proxy(settings, purge):
    proxy = {"BACKEND": "tests.support.varnish.Recording", "OPTIONS": {"purge": purge}}
    settings.STAMPEDE_PAGES = {"PROXIES": [proxy]}


@pytest.fixture
def held(settings):
    """A proxy whose first purge hangs until `release` is set."""
    batches, release = queue.Queue(), threading.Event()
    use_proxy(settings, lambda keys: (batches.put(set(keys)), release.wait(PATIENCE)))
    yield (lambda: batches.get(timeout=PATIENCE)), release
    release.set()


def test_purges_leave_the_callers_thread_and_are_sent_together(cache, held):
    next_batch, release = held
    cache.invalidate_tags("first")
    assert next_batch() == {tag_key("first")}
    for tag in "abab":
        cache.invalidate_tags(tag)
    release.set()
    assert next_batch() - {tag_key("first")} == {tag_key("a"), tag_key("b")}


def test_too_many_keys_become_a_purge_of_all_pages(cache, held, monkeypatch):
    monkeypatch.setattr(purging, "MAX_KEYS", 3)
    cache.invalidate_tags(*"abcd")
    assert held[0]() == {ALL_PAGES}


def test_a_page_that_is_purged_on_its_way_to_the_proxy_is_purged_again(cache, held, monkeypatch):
    monkeypatch.setattr(purging, "REPEAT_AFTER", 0.2)
    next_batch, release = held
    release.set()
    monkeypatch.setattr(purging, "clock", lambda: 0.0)
    cache.invalidate_tags("a")
    first = next_batch()
    monkeypatch.setattr(purging, "clock", lambda: 0.2)
    assert first == next_batch() == {tag_key("a")}


def test_a_failed_purge_is_tried_again_and_logged_once(cache, settings, caplog):
    attempts, arrived = [], threading.Event()

    def purge(keys):
        attempts.append(keys)
        if len(attempts) < 3:
            raise OSError("away")
        arrived.set()

    use_proxy(settings, purge)
    cache.invalidate_tags("a")
    assert arrived.wait(PATIENCE)
    assert caplog.text.count("Could not purge") == 1


def test_a_proxy_that_is_down_fails_no_caller_and_holds_up_no_exit(cache, settings, caplog):
    location = f"http://127.0.0.1:{free_port()}"
    proxy = {"BACKEND": "django_stampede.proxies.Varnish", "LOCATION": location}
    settings.STAMPEDE_PAGES = {"PROXIES": [proxy]}
    cache.invalidate_tags("a")
    purging.finish_purges()
    assert "Varnish was not purged" in caplog.text


def test_an_exiting_process_sends_what_is_left(cache, settings, monkeypatch):
    def no_thread(*args):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(purging, "start_thread", no_thread)
    monkeypatch.setattr(purging, "REPEAT_AFTER", 0)
    use_proxy(settings, (batches := []).append)
    cache.clear()
    purging.finish_purges()
    assert batches == [[ALL_PAGES]]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("varnish", "list of dicts"),
        ([{"BACKEND": "no.Such"}], "cannot be imported"),
        ([{"BACKEND": "json.loads"}], "subclass of Proxy"),
        ([{"BACKEND": "django_stampede.proxies.Varnish", "LOCATION": "host:6081"}], "LOCATION"),
        ([{"BACKEND": "django_stampede.proxies.Varnish", "URL": "http://host"}], "'URL'"),
    ],
)
def test_a_wrong_setting_names_its_cause(settings, given, cause):
    settings.STAMPEDE_PAGES = {"PROXIES": given}
    with pytest.raises(ImproperlyConfigured, match=cause):
        site_settings()
