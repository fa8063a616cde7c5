"""The ledger's stamp travels with the claim."""

import time
from contextlib import ExitStack

import pytest

from tests.support.commands import before_a_resent_claim, before_reply, is_claim
from tests.support.internals import (
    held_back,
    location_and_params,
    wait_for_followers,
    wait_for_holder,
)
from tests.support.tracking import elsewhere, name, rename


@pytest.fixture
def other(cache):
    """As in another process, it hears of this one's writes only from the ledger."""
    location, params = location_and_params(cache)
    return type(cache)(location, {**params, "STAMPEDE": {"TRACK": {}, "WAIT": 30}})


def test_a_late_claim_hands_no_row_from_before_a_write_to_a_later_caller(
    cache, other, ann, monkeypatch
):
    cache.remember("scripts are loaded", 60, name)
    waiting, gate = [], ExitStack()

    def write_and_ask():
        elsewhere(rename).result()
        has_arrived = gate.enter_context(held_back(other))
        waiting.append(elsewhere(other.remember, "k", 60, name))
        has_arrived()
        time.sleep(0.02)  # the server tells who came first only to the millisecond

    def show(row):
        gate.close()
        wait_for_holder(other)
        return name() and row

    def view():
        row, has_stepped_in = name(), before_a_resent_claim(monkeypatch, write_and_ask)
        return cache.remember("k", 60, lambda: show(row)), has_stepped_in()

    assert cache.remember("view", 60, view) == ("Ann", True)
    assert waiting[0].result() == "Bo"


def test_nor_does_a_slow_reply_to_a_follower(other, ann, monkeypatch):
    other.remember("scripts are loaded", 60, name)
    following = []

    def write_and_ask():
        elsewhere(rename).result()
        following.append(elsewhere(other.remember, "k", 60, name))
        wait_for_followers(other, "k", 1)

    def view():
        row = name()
        before_reply(monkeypatch, is_claim, write_and_ask)
        return other.remember("k", 60, lambda: name() and row)

    assert (other.remember("view", 60, view), following[0].result()) == ("Ann", "Bo")
