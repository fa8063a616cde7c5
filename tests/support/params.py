"""Names of deployments, as parameters for fixtures. Only the quick ones are in the default run."""

import pytest


def _slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


EVERY_TOPOLOGY = ["standalone", *_slow("shards", "sentinel", "cluster")]
EVERY_STORE = [
    "standalone",
    "locmem",
    *_slow("local_tier", "shards", "sentinel", "cluster", "one_endpoint"),
]
