"""Pages that earlier releases stored still open."""

import json
from pathlib import Path

import pytest

from tests.support.callers import never
from tests.support.layers import add_layer, sets
from tests.support.site import is_hit, status

FIXTURE = Path(__file__).parent.parent / "fixtures" / "page-format-2.json"


@pytest.mark.parametrize(("through", "flavour"), [("middleware", "sync")])
def test_what_format_2_stored_still_opens(site, configure, server, settings):
    settings.STAMPEDE_PAGES = {"RELEASE": ""}
    configure(params={"KEY_PREFIX": "p2"})
    for key, raw in json.loads(FIXTURE.read_text()).items():
        server.set(key, bytes.fromhex(raw))
    add_layer(site, sets("plan", lambda request: request.headers.get("X-Plan", "free")))
    page = site.page(never)
    hits = [site.get(), site.get(x_plan="gold")]
    assert [(is_hit(hit), hit.content) for hit in hits] == [(True, b"free"), (True, b"gold")]
    page.value = "hers"
    assert status(site.get(x_key="k")) == "fwd=bypass; detail=header"
