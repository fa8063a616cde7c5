"""The signal, and the tools that watch a cache."""

import dataclasses
import json
import subprocess
import sys

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from django_stampede.contrib import opentelemetry
from django_stampede.signals import cache_event
from testproject.servers import ROOT
from tests.support.callers import Loader, never, spawn
from tests.support.internals import wait_for_followers, wait_for_refreshes


def test_each_kind_of_event(cache, flavoured, events):
    cache, load = flavoured(cache), Loader(held=True)
    leader = spawn(cache.remember, "k", 60, load)
    load.wait_until_running()
    cache.remember("k", 60, never, wait=0, fallback=None)
    follower = spawn(cache.remember, "k", 60, never)
    wait_for_followers(cache, "k", 1)
    load.finish()
    assert leader.result() == follower.result() == cache.remember("k", 60, never)
    cache.flexible("k", (60, 600), Loader(KeyError()))
    wait_for_refreshes(cache)
    cache.refresh("k", 60, lambda: cache.delete("k"))
    kinds = [event.kind for event in events]
    assert kinds[:4] == ["timeout", "rebuilt", "waited", "hit"]
    assert (sorted(kinds[4:6]), kinds[6:]) == (["failed", "stale"], ["fenced"])
    assert {(event.alias, event.key, event.duration > 0) for event in events} == {
        ("default", "k", True)
    }
    assert isinstance(events[kinds.index("failed")].error, KeyError)
    with pytest.raises(dataclasses.FrozenInstanceError):
        events[0].key = "other"


def test_no_event_is_made_for_nobody_and_a_failing_receiver_breaks_nothing(cache, monkeypatch):
    with monkeypatch.context() as patch:
        # The toolbar and the lab stay connected once another test has loaded them.
        patch.setattr(cache_event, "receivers", [])
        patch.setattr("django_stampede.signals.CacheEvent", never)
        assert cache.remember("k", 60, lambda: 1) == cache.remember("k", 60, never)

    def broken(**kwargs):
        raise KeyError

    cache_event.connect(broken)
    assert cache.remember("k", 60, never) == cache.remember("other", 60, lambda: 1)
    cache_event.disconnect(broken)


def test_metrics_have_no_key_in_their_labels(cache):
    reader = InMemoryMetricReader()
    opentelemetry.instrument(MeterProvider([reader]))
    for _ in range(3):
        cache.remember("secret", 60, lambda: 1)
    opentelemetry.uninstrument()
    counter, histogram = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    assert [(dict(point.attributes), point.value) for point in counter.data.data_points] == [
        ({"kind": "rebuilt", "alias": "default"}, 1),
        ({"kind": "hit", "alias": "default"}, 2),
    ]
    assert sum(point.count for point in histogram.data.data_points) == 3


@pytest.mark.parametrize("tool", ["toolbar", "sentry", "tracing"])
@pytest.mark.slow
def test_tools_that_patch_the_cache_and_redis(deployment, tool):
    # In a process of their own, since their patches cannot be undone.
    command = [
        sys.executable,
        "-m",
        "tests.support.instrumented",
        tool,
        deployment.config["LOCATION"],
    ]
    seen = json.loads(subprocess.check_output(command, cwd=ROOT))
    for view in ("sync", "async"):
        if tool == "toolbar":
            assert "&lt;key&gt;" in seen[view]
            assert "<td>hit</td>" in seen[view]
        else:
            assert "GET" in seen[view]
            assert "EVALSHA" in seen[view]
            assert tool == "sentry" or "DEL SET" in seen[view]  # a pipeline
