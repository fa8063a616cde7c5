"""Each page in tests/support/package_site.py is the uncached one, for guests and members."""

import json
import os
import subprocess
import sys

import pytest

from testproject.servers import ROOT

# By package, the pages of which members get no hits.
NOT_SHARED = {
    "allauth": set(),
    "components": {
        "for members", "in a component", "in a slot", "in a written hole", "with assets",
    },
    "cotton": set(),
    "crispy": {"for members"},  # the hole would need the view's form
    "sekizai": set(),
    "toolbar": set(),
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("package", NOT_SHARED)
def test_pages_with_a_packages_tags(package):
    command = [sys.executable, "-m", "tests.support.package_site", package]
    env = {**os.environ, "DJANGO_SETTINGS_MODULE": ""}
    run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    shared = json.loads(run.stdout)
    assert {page for page in shared if not shared[page]} == NOT_SHARED[package]
