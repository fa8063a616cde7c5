"""MAX_CONCURRENT_REBUILDS: the right to run a callback at all, whatever its key.

A permit is asked for with the claim, and goes back with the commit, so a free one costs no round
trip. A caller that gets none waits in the store's queue, and holds no lease meanwhile.

The store shares the permits out between views. A free one goes to the view that holds fewest, and
the last one only to a view that holds none.
"""

import os
import zlib
from collections.abc import Sequence
from contextlib import suppress

from django_stampede.core.handle import Handle
from django_stampede.core.options import Options
from django_stampede.core.store import PERMIT_HEARTBEAT, PermitTerms
from django_stampede.runtime.executors import BLOCKING, Executor, drive
from django_stampede.runtime.primitives import clock
from django_stampede.runtime.renewer import Renewal


class Permit:
    """One caller's place: first in the queue, then among the holders."""

    def __init__(self, handle: Handle, options: Options, view: str = "") -> None:
        self.token = f"permit:{os.urandom(12).hex()}"  # also the name under which it is woken
        if view:
            self.token += f"@{zlib.crc32(view.encode()):x}"
        self.is_queued = False
        self._options = options
        self._arrived = clock()
        self._handle = handle  # of the store that was asked last
        self._is_at_store = False  # that store may have it in its queue, or among its holders
        # The server is down, as opposed to refusing writes. Only then can we tell when it is back.
        self._was_cut_off = False
        self._renewal: Renewal | None = None
        self._renewed_until = 0.0

    @property
    def is_granted(self) -> bool:
        return self._is_at_store and not self.is_queued

    def ask_with(self, handle: Handle) -> PermitTerms:
        """The terms to send to this handle's store."""
        self._handle = handle
        self._is_at_store = True
        self.is_queued = False
        self._was_cut_off |= handle.is_fallback and handle.runtime.stores.blocking.has_outage
        return self._terms()

    def _terms(self) -> PermitTerms:
        runtime = self._handle.runtime
        cap = runtime.settings.max_concurrent_rebuilds or 1
        # In an outage no process hears from the others, so each keeps to its share.
        limit = runtime.census.share_of(cap) if self._handle.is_fallback else cap
        rank = int(self._options.queues_last)
        age = clock() - self._arrived
        lease = runtime.settings.lease
        return PermitTerms(self.token, limit, lease, rank, age, runtime.has_had_permits)

    def _fallback_terms(self) -> PermitTerms:
        runtime = self._handle.runtime
        share = runtime.census.share_of(runtime.settings.max_concurrent_rebuilds or 1)
        return self._terms()._replace(limit=share)

    async def wait(self, longest: float) -> tuple[Handle, bool]:
        """Keep the place in the queue for one pause.

        Returns the handle to go on with, and whether it is time to claim: the permit is granted,
        or its queue has moved to another store.
        """
        handle = self._handle
        runtime = handle.runtime
        key = handle.store.permit_key()
        runtime.has_had_permits |= not handle.is_fallback
        # Race: a holder passes its permit on after we have asked and before we wait, so that the
        # wake-up finds nobody listening. So start to listen before asking.
        # Test: test_a_permit_that_is_passed_on_just_after_the_asking_wakes_its_waiter
        with runtime.wakeups.watch([self.token]) as woken:
            try:
                handle.check([key], self._options)
                ask_again = await handle.store.ask_for_permit(self.ask_with(handle))
            except Exception as error:
                await self.give_back(handle.executor)
                self._handle = handle.fall_back(error, self._options)
                return self._handle, True
            self.is_queued = bool(ask_again)
            pause = min(ask_again, longest, handle.recheck_interval(key))
            is_granted = not ask_again or await handle.executor.wait(woken, pause)
        if self._was_cut_off and not runtime.stores.blocking.has_outage:
            await self.give_back(handle.executor)
            self._handle = handle.on_server()
            self._was_cut_off = False
            return self._handle, True
        return handle, is_granted

    def keep_renewing(self) -> None:
        runtime = self._handle.runtime
        runtime.has_had_permits |= not self._handle.is_fallback
        self._renewed_until = clock() + runtime.settings.max_rebuild
        # Race: Redis goes away while this build runs, and another caller asks the fallback store
        # for a permit. So both stores count this one.
        # Test: test_a_run_from_before_an_outage_counts_during_it
        drive(runtime.fallback.blocking.renew_permits([self._fallback_terms()]))
        self._renewal = runtime.renewer.keep(PERMIT_HEARTBEAT, _renew, self, self._abandon)

    def forget(self) -> None:
        """The store has taken it back, along with a claim, a commit or a release."""
        self._is_at_store = self.is_queued = False
        renewal = self._renewal
        if renewal is None:
            return
        self._renewal = None
        runtime = self._handle.runtime
        runtime.renewer.drop(renewal)
        drive(runtime.fallback.blocking.return_permit(self._fallback_terms()))
        if self._handle.is_fallback:
            # If the server came back during the run, the renewals have registered it there too.
            self._handle = self._handle.on_server()
            self._is_at_store = True

    async def give_back(self, executor: Executor) -> None:
        """Return the permit, or leave the queue. It does nothing the second time."""
        while self._is_at_store:
            handle = self._handle.on(executor)
            terms = self._terms()
            self.forget()
            with suppress(Exception):  # it will lapse
                handle.store.check([handle.store.permit_key()])
                await handle.store.return_permit(terms)

    def _abandon(self) -> None:
        drive(self.give_back(BLOCKING))


def _renew(permits: Sequence[Permit]) -> list[bool]:
    """Renew all of a process's permits, in both stores. False for each that is past its time."""
    runtime = permits[0]._handle.runtime
    now = clock()
    live = [permit._fallback_terms() for permit in permits if permit._renewed_until > now]
    if live:
        drive(runtime.fallback.blocking.renew_permits(live))
        store = runtime.stores.blocking
        limit = runtime.settings.max_concurrent_rebuilds or 1
        store.check([store.permit_key()])
        drive(store.renew_permits([terms._replace(limit=limit) for terms in live]))
    return [permit._renewed_until > now for permit in permits]
