import subprocess
import sys

import pytest
from django.contrib.messages.storage.cookie import CookieStorage
from django.contrib.sessions.backends.signed_cookies import SessionStore
from django.utils.functional import SimpleLazyObject

from django_stampede import hooks
from django_stampede.hooks import csrf, database, drivers, handler, locale, queries, tracing
from django_stampede.hooks.patching import Patch, PatchSet
from django_stampede.hooks.request import WatchedRequest
from testproject.servers import ROOT
from tests.support.explaining import explain

LASTING = (*handler.PATCHES, *database.PATCHES, *csrf.PATCHES, *queries.PATCHES)


def current(patches):
    return [vars(patch.owner).get(patch.name) for patch in patches]


def test_uninstall_gives_back_djangos_own_and_install_patches_once():
    hooks.uninstall()
    try:
        originals = current(LASTING)
        assert all("django_stampede" not in each.__code__.co_filename for each in originals[:5])
    finally:
        hooks.install()
        hooks.install()
    assert [each.__wrapped__ for each in current(LASTING)] == originals


def test_importing_the_package_patches_nothing():
    code = (
        "from django.core.handlers.base import BaseHandler\n"
        "before = dict(vars(BaseHandler))\n"
        "import django_stampede, django_stampede.middleware\n"
        "assert dict(vars(BaseHandler)) == before\n"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_a_patch_that_another_package_has_wrapped_is_left_in_its_chain():
    class Owner:
        def method(self):
            return "django"

    patches = PatchSet(Patch(Owner, "method", lambda original: lambda self: f"{original(self)} us"))
    patches.apply()
    ours = Owner.method
    Owner.method = lambda self: f"{ours(self)} sentry"
    patches.remove()
    patches.apply()
    assert Owner().method() == "django us sentry"


@pytest.mark.django_db
def test_explaining_leaves_no_patch_behind(site):
    site.page(lambda request: str(request.user))
    before = current(tracing.PATCHES.patches), dict(vars(SimpleLazyObject))
    assert explain()["verdict"] == "partly shared"
    assert (current(tracing.PATCHES.patches), dict(vars(SimpleLazyObject))) == before


def test_the_architecture_page_lists_each_patch():
    page = (ROOT / "docs" / "architecture.md").read_text()
    optional = (*drivers.SQLITE_PATCHES.patches, *drivers.psycopg_patches().patches)
    every = (*LASTING, *optional, *locale.PATCHES, *tracing.PATCHES.patches)
    assert [patch.name for patch in every if patch.name not in page] == []


def test_a_watched_request_tells_of_each_use_and_is_then_as_it_was(rf):
    request = rf.get("/")
    assert not request.COOKIES
    user = request.user = SimpleLazyObject(lambda: "ann")
    session = request.session = SessionStore()
    storage = request._messages = CookieStorage(request)
    parts = request, user, session, storage
    before = [type(part) for part in parts], dict(vars(request))
    heard = []
    watched = WatchedRequest(request, lambda *use: heard.append(use))
    assert (str(user), str(user), session.get("theme"), len(storage)) == ("ann", "ann", None, 0)
    storage.add(40, "Saved")
    session["theme"] = "dark"
    watched.undo()
    assert heard.count(("user", "")) >= 2
    kinds = {"user", "session-key", "messages", "message-added", "session", "session-change"}
    assert {kind for kind, _ in heard} >= kinds
    assert ([type(part) for part in parts], dict(vars(request))) == before
