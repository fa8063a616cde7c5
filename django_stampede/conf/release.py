"""The default release: a digest of the code that makes pages.

It goes into the keys of pages and fragments, so a deploy gets its own and a restart keeps them. It
covers the files that `sources.py` finds, the installed packages and the static files' manifest.
Each process computes it once, when it is first needed.
"""

import hashlib
import logging
import os
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path

from django.contrib.staticfiles.storage import staticfiles_storage
from django.core.exceptions import ImproperlyConfigured

from django_stampede.conf.sources import Project, installed_packages
from django_stampede.keying import digest

logger = logging.getLogger("django_stampede")
_LENGTH = 12
_LONGEST_WAIT = 30.0
# Django imports this module as it starts. A worker that is forked later inherits the time, along
# with the code.
_loaded_at = time.time()
_known: str | None = None
_is_reloading = False
_lock = threading.RLock()


def default_release() -> str:
    """Of the threads that ask together, one reads the files and the others wait."""
    global _known
    if _known is not None:
        return _known
    lock = _lock
    is_locked = lock.acquire(timeout=_LONGEST_WAIT)
    try:
        release = _known or _compute_or_invent()
        _known = release
        return release
    finally:
        if is_locked:
            lock.release()


def forget_release() -> None:
    """For the development server, which loads an edited template without a restart."""
    global _known, _is_reloading
    with _lock:
        _is_reloading = True
        _known = None


def _compute_or_invent() -> str:
    try:
        return _compute()
    except Exception:
        logger.exception(
            "Could not work out the release, so this process shares no pages or fragments with "
            'others. To name it yourself, set STAMPEDE_PAGES["RELEASE"].'
        )
        return f"unknown-{secrets.token_hex(4)}"


def _compute() -> str:
    packages = installed_packages()
    project = Project(packages)
    parts = {package.version for package in packages}
    parts.add(_static_manifest())
    paths = [package.path for package in packages]
    for source in project.sources():
        with suppress(OSError), open(source.path, "rb") as file:
            parts.add(f"{source.name} {hashlib.blake2b(file.read()).hexdigest()}")
            paths.append(source.path)
    release = digest(repr(sorted(parts)))[:_LENGTH]

    # Race: a deploy replaces the files while this process runs the old code. Its pages must not be
    # stored as the new release's. The times are read last, so they cover all that was read above.
    # Test: test_a_worker_that_was_overtaken_by_a_deploy_does_not_take_its_release
    links = [path for root in project.roots for path in _links_to(root)]
    change = _last_change([*paths, *links])
    if change is None:
        return release
    changed_at, path = change
    if not _is_reloading:
        logger.warning(
            "%s changed after this process had started, so it shares no pages or fragments with "
            'those that start later. Restart it, or set STAMPEDE_PAGES["RELEASE"].',
            path,
        )
    return f"{release}-changed-{digest(repr((_loaded_at, changed_at)))[:8]}"


def _static_manifest() -> str:
    """As the storage has loaded it, which is what `{% static %}` will use from now on."""
    try:
        names = getattr(staticfiles_storage, "hashed_files", {})
    except ImproperlyConfigured:  # the site has no static files
        names = {}
    return repr(sorted(names.items()))


def _links_to(root: str) -> list[str]:
    """Many deploys end by pointing a link, such as `current`, at another folder."""
    return [str(path) for path in (Path(root), *Path(root).parents) if path.is_symlink()]


def _last_change(paths: list[str]) -> tuple[float, str] | None:
    """The last of these to change, and when, if that was after this process had loaded its code."""
    changes = []
    for path in paths:
        with suppress(OSError):
            # Unlike the modification time, this is not copied along with a file.
            changes.append((os.lstat(path).st_ctime, path))
    now = time.time()  # a time in the future is another machine's clock, and no change
    return max((change for change in changes if _loaded_at < change[0] <= now), default=None)


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=_new_lock)
