"""A replay needs a database connection of its own, and Django's pool has only a few."""

import json
import subprocess
import sys

import pytest

from tests.support.postgres import INITDB, postgres_server


@pytest.mark.slow
@pytest.mark.skipif(not INITDB, reason="It needs PostgreSQL.")
def test_members_who_hold_the_whole_pool_do_not_wait_for_a_replay(cache, settings):
    with postgres_server() as port:
        given = json.dumps([port, settings.CACHES["default"]])
        command = [sys.executable, "-m", "tests.support.pooled_site", given]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=100).stdout
    assert json.loads(output) == [[200] * 8, []]
