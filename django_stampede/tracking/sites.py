"""Makes a page depend on the current `Site`, which Django keeps in the process for good.

So `get_current()` runs no SQL that we could see, and after another process's write it gives an old
row. Here each call counts as a read, and the row is loaded again once the ledger tells of a write.
"""

import asyncio
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from django.db.models import Model

from django_stampede.core.capture import Capture, capturing, current_capture
from django_stampede.hooks.events import Proceed
from django_stampede.runtime.primitives import BoundedDict
from django_stampede.tracking.copies import sites_changed, sites_checked
from django_stampede.tracking.schema import EVERYTHING, SITES

# From a database's alias to how far it can be behind.
ReplicaLag = Callable[[str], float]
_LONG_AGO = 1e-9  # by `clock()`


class _Loaded(NamedTuple):
    site: Model
    as_of: float  # it shows every write from before this


_loaded: BoundedDict[_Loaded] = BoundedDict()


def current_site(get_current: Proceed, manager: Any, lag_of: ReplicaLag) -> Model:
    site = _get(get_current, lag_of)
    capture = current_capture()
    if capture is None:
        return site
    checked_at = sites_checked.at
    if _as_of(site) <= sites_changed.at and not _is_in_event_loop():
        manager.clear_cache()
        site = _get(get_current, lag_of)
    as_of = _as_of(site)
    if as_of > sites_changed.at:
        as_of = max(as_of, checked_at)
    capture.database.add_query(site._state.db or "", SITES, max(as_of, _LONG_AGO))
    return site


def _get(get_current: Proceed, lag_of: ReplicaLag) -> Model:
    """Call it, and if it loads the row, remember as of when."""
    with capturing(Capture("block")) as block:
        site: Model = get_current()
    for (alias, _), read_at in block.database.queries.items():
        is_uncommitted = any(w.table in (*SITES, EVERYTHING) for w in block.database.uncommitted)
        as_of = -math.inf if is_uncommitted else read_at - lag_of(alias)
        _loaded.put(str(id(site)), _Loaded(site, as_of))
    return site


def _as_of(site: Model) -> float:
    loaded = _loaded.get(str(id(site)))  # it holds the site, so no other object can have that id
    return loaded.as_of if loaded else -math.inf


def _is_in_event_loop() -> bool:
    """There the call works only as long as it needs no query."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
