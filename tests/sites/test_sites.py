"""Runs each site's scenarios in a process of its own, as each has its own settings and apps."""

import os
import subprocess
import sys

import pytest

from testproject.servers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.mark.parametrize(
    ("package", "site", "module", "recipe"),
    [
        ("oscar", "oscar_shop", "learned", "docs"),
        ("oscar", "oscar_shop", "edits", "docs"),
        ("oscar", "oscar_shop", "scenarios", "by hand"),
        ("wagtail", "wagtail_site", "learned", "docs"),
        ("wagtail", "wagtail_site", "edits", "docs"),
        ("wagtail", "wagtail_site", "scenarios", "by hand"),
        ("cms", "cms_site", "edits", "docs"),
    ],
)
def test_the_site(package, site, module, recipe, start_server, tmp_path):
    pytest.importorskip(package, reason="It is in the `sites` dependency group.")
    env = {**os.environ, "SITE_FOLDER": str(tmp_path), "REDIS_URL": start_server().url}
    env["RECIPE"] = recipe
    command = [sys.executable, "-m", "pytest", "-q", "-s", "--noconftest", "--timeout=300"]
    command += ["-p", "tests.sites.fixtures", "-p", "no:cacheprovider"]
    command += [f"--ds=tests.sites.{site}.settings", f"tests/sites/{site}/{module}.py"]
    assert subprocess.run(command, env=env, cwd=ROOT).returncode == 0
