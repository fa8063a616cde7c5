import os
import subprocess
import sys

import pytest

from testproject.servers import ROOT


@pytest.fixture
def site_env(tmp_path, start_server):
    return {
        "DJANGO_SETTINGS_MODULE": "tests.contrib.settings",
        "ADMIN_DATABASE": str(tmp_path / "site.sqlite3"),
        "REDIS_URL": start_server().url,
    }


@pytest.fixture
def manage(site_env):
    def manage(*args, **env):
        command, env = [sys.executable, "-m", "django", *args], os.environ | site_env | env
        done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    return manage
