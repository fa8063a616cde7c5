"""Tracking together with hand-offs between processes, and with the cap."""

from contextlib import suppress
from functools import partial

import pytest
from django.core.cache import caches
from django.db import transaction

from django_stampede import WaitTimeout, depends_on
from tests.support.callers import eventually, results
from tests.support.internals import wait_for_followers
from tests.support.tracker import as_request, claims_held, waits_held
from tests.support.tracking import Query, elsewhere, name, rename
from tests.tracking.library.models import Author

pytestmark = pytest.mark.usefixtures("ann")


@pytest.fixture
def processes(settings, cache):
    """Two caches on the same keys, each with a runtime of its own, as two processes have."""
    given = settings.CACHES["default"]
    settings.CACHES = {"default": given, "other": {**given, "TIMEOUT": 1}}
    return caches["default"], caches["other"]


def test_an_edit_costs_one_rebuild_among_all_who_ask(processes):
    first, second = processes
    first.remember("k", 60, name)
    rename()
    query = Query(held=True)
    callers = [elsewhere(first.remember, "k", 60, query) for _ in range(4)]
    query.wait_until_running()
    callers += [elsewhere(second.remember, "k", 60, query) for _ in range(4)]
    for cache in processes:
        wait_for_followers(cache, "k", 3)
    query.finish()
    assert (results(callers), query.runs) == (["Bo"] * 8, 1)


@pytest.mark.parametrize("read_before_it_came", [False, True])
def test_a_hand_off_needs_inputs_that_are_younger_than_its_taker(processes, read_before_it_came):
    first, second = processes
    loaded, run, blocker = Query(held=True), Query(lambda: None, held=True), Query(held=True)

    def early_request():
        author = loaded()

        def load():
            depends_on(Author)
            shown = author if read_before_it_came else "handed over"
            return run() or shown

        return first.remember("k", 60, load)

    blocking = elsewhere(first.remember, "k", 60, blocker)
    blocker.wait_until_running()
    request = as_request(early_request) if read_before_it_came else early_request
    early = elsewhere(request)
    loaded.wait_until_running()
    rename()
    with waits_held(second) as wait:
        late = elsewhere(second.remember, "k", 60, name)
        wait.wait_until_running()
        blocker.finish(), blocking.result(), loaded.finish()
        run.wait_until_running()
        wait.finish()
        eventually(lambda: wait.runs > 1)  # she now waits for the second run
    rename("Cy")  # so that the result can only be handed over
    run.finish()
    early.result()
    assert late.result() == ("Cy" if read_before_it_came else "handed over")


def test_a_transactions_own_build_respects_the_cap(configure):
    cache, holder = configure(MAX_CONCURRENT_REBUILDS=1), Query(lambda: 1, held=True)
    cache.remember("k", 60, name)
    holding = elsewhere(cache.remember, "other", 60, holder)
    holder.wait_until_running()
    with transaction.atomic():
        rename()
        with pytest.raises(WaitTimeout):
            cache.remember("k", 60, name, wait=0.05)
        holder.finish(), holding.result()
        assert [cache.remember("k", 60, name, wait=5) for _ in range(2)] == ["Bo", "Bo"]


def test_followers_do_not_queue_behind_results_that_are_too_old_for_them(cache):
    """Each view loads the author, and then a write overtakes it, so no result serves another."""
    callers, loaded, running = 6, [], Query(lambda: None, held=True)
    first_two = [lambda: None] * 2

    def request(gate):
        author = gate()

        def load():
            depends_on(Author)
            (first_two.pop() if first_two else running)()
            return author

        return cache.remember("k", 60, load)

    requests = []
    for number in range(callers):
        loaded.append(gate := Query(held=True))
        requests.append(elsewhere(as_request(partial(request, gate))))
        gate.wait_until_running()
        rename(str(number))
    with claims_held(cache) as claim:
        for gate in loaded:
            gate.finish()
        wait_for_followers(cache, "k", callers - 1)
        claim.finish()
    eventually(lambda: running.runs > 1)  # at once, and not each after the other
    running.finish()
    assert results(requests) == ["Ann", *map(str, range(callers - 1))]


@pytest.mark.parametrize("outcome", ["error", "left out", "left out in another process"])
def test_an_entry_follows_the_tables_behind_a_part_that_was_not_found(processes, outcome):
    first, second = processes
    found = Query(lambda keys: Author.objects.filter(name="Bo").exists(), held=True)

    def load(keys):
        if not (exists := found(keys)) and outcome == "error":
            raise LookupError
        return {"part": "Bo"} if exists else {}

    def whole(cache):
        with suppress(LookupError):
            return cache.remember_many(["part"], 60, load).get("part")

    if "process" in outcome:  # only a run that starts after she came is handed over
        blocker = Query(lambda keys: {}, held=True)
        blocking = elsewhere(first.remember_many, ["part"], 60, blocker)
        blocker.wait_until_running()
        with waits_held(second) as wait:
            follower = elsewhere(second.remember, "k", 60, partial(whole, second))
            wait.wait_until_running()
            blocker.finish(), blocking.result()
            leader = elsewhere(whole, first)
            found.wait_until_running()
            wait.finish()
            eventually(lambda: wait.runs > 1)
    else:
        leader = elsewhere(whole, first)
        found.wait_until_running()
        follower = elsewhere(first.remember, "k", 60, partial(whole, first))
        wait_for_followers(first, "part", 1)
    found.finish()
    assert (leader.result(), follower.result(), found.runs) == (None, None, 1)
    rename()
    assert first.remember("k", 60, partial(whole, first)) == "Bo"
