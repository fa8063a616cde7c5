"""The debug toolbar's panel, in a process of its own, since the toolbar's patches stay."""

import json
import subprocess
import sys

import pytest

from testproject.servers import ROOT


@pytest.mark.slow
def test_the_panel_explains_a_warm_page_as_text():
    command = [sys.executable, "-m", "tests.support.toolbar_site"]
    seen = json.loads(subprocess.check_output(command, cwd=ROOT))
    for way in ("opened", "sync", "async"):
        panel = seen[way]
        assert "stampede; hit" in panel and "This page is partly shared" in panel, way
        assert "cookie &#x27;&lt;cookie&gt;&#x27;" in panel and "&lt;tag&gt;" in panel
        assert "tests/support/toolbar_site.py:" in panel and "<code>page.html:3</code>" in panel
        assert "<cookie>" not in panel and "<tag>" not in panel
    assert "This page is" not in seen["post"]
    # A guest's miss, and then one for each of the three panels. Hits cost none.
    assert seen["visitors"] == ["", "ann", "", "", "POST"]
    # Views that no cache takes part in, and a one-time link, run once.
    assert seen["paid"] == ["/pay/", "/in/a1b2c3d4e5f6g7/", "/exempt/", "/pay/"]
    assert "not rendered again" in seen["/pay/"]
