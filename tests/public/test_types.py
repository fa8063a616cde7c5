import subprocess
import sys

import pytest

from testproject.servers import ROOT


@pytest.mark.slow
def test_user_style_calls_type_check():
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent"]
    assert subprocess.run([*command, "tests/public/typed_calls.py"], cwd=ROOT).returncode == 0
