"""What both sites must show with learned holes, and with no setting but the middleware."""

from contextlib import contextmanager

from django_stampede.hooks import events
from django_stampede.testing import capture_refreshes


def assert_no_other_settings(settings):
    assert "STAMPEDE" not in settings.CACHES["default"]
    assert settings.STAMPEDE_PAGES.keys() == {"BYPASS_IF"}  # for the comparison


@contextmanager
def counting_replays():
    replays = []

    def note(request):
        if hasattr(request, "stampede_replay"):
            replays.append(request.path)

    events.request_started.append(note)
    try:
        yield replays
    finally:
        events.request_started.remove(note)


def tour_while_it_learns(visitor, urls):
    """Gives how often a page was rendered for the cache, in all."""
    renders = 0
    with counting_replays() as replays:
        for url in urls:
            with capture_refreshes(execute=True):
                tally = visitor.tour([url])
            assert tally.differences == {}
            renders += len(tally.misses)
    return renders + len(replays)
