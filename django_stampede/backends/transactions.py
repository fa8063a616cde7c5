"""What the caller's open database transaction means for the cache.

Other connections cannot see its writes until it commits. So they may rebuild an entry from the old
rows after the caller has removed it, and they must not be given one that shows the new rows.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created

from django_stampede import conf
from django_stampede.core.database import DatabaseUse
from django_stampede.core.handle import Handle
from django_stampede.hooks import private
from django_stampede.runtime.executors import BLOCKING, drive
from django_stampede.tracking.policy import TrackPolicy
from django_stampede.tracking.transactions import pending_writes, writing


class _ThreadState(threading.local):
    connections: Sequence[BaseDatabaseWrapper] | None = None


_thread = _ThreadState()


def may_be_in_transaction(handle: Handle) -> bool:
    """A quick test. Asking Django each time would add a fifth to the cost of a delete."""
    if not handle.executor.blocks:
        # A task's transaction can be seen only from the thread that has its connection. Few tasks
        # have one, so the others are spared that switch.
        return bool(writing.get()) or private.has_sync_caller()
    if _thread.connections is None:
        _thread.connections = connections.all(initialized_only=True)
    return bool(writing.get()) or any(each.in_atomic_block for each in _thread.connections)


def _forget_connections(**kwargs: object) -> None:
    """A transaction begins by connecting, so no new one goes unnoticed."""
    _thread.connections = None


connection_created.connect(_forget_connections)


def on_commit(repeat: Callable[[], None]) -> bool:
    """Call `repeat` after the commit of each transaction that this thread has open, if any."""
    is_open = False
    for connection in connections.all(initialized_only=True):
        if connection.in_atomic_block:
            connection.on_commit(repeat, robust=True)
            is_open = True
    return is_open


async def delete_again_on_commit(
    handle: Handle, keys: Sequence[str], is_ignored: Callable[[Exception], bool]
) -> None:
    """Call it before a delete. The repeat leaves a plain value, which may be someone's lock."""

    def repeat() -> None:
        store = handle.on(BLOCKING).store
        try:
            store.check(keys)
            drive(store.remove_built(keys))
        except Exception as error:
            if not is_ignored(error):
                raise

    if not (keys and await handle.executor.call(partial(on_commit, repeat))):
        return
    try:
        handle.store.check(keys)
        await handle.store.watch_builds(keys, handle.runtime.settings.max_rebuild)
    except Exception as error:
        if not handle.store.is_unavailable(error):  # the delete itself will report that
            raise


def shows_uncommitted_rows(own: Sequence[DatabaseUse], around: Sequence[DatabaseUse]) -> bool:
    """Whether a build read or wrote a table that has writes which were not committed."""
    writes = pending_writes().union(*(use.uncommitted for use in (*own, *around)))
    if not writes:
        return False
    tables = {table for use in (*own, *around) for _, read in use.queries.copy() for table in read}
    tables.update(write.table for use in own for write in use.written.copy())
    # Not the cache's own policy: a row that is rolled back is wrong even if its table is ignored.
    return TrackPolicy(conf.TrackSettings()).changes_any(writes, tables)
