"""What the algorithm works with: one `Runtime` per process, reached through a `Handle`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeVar

from django_stampede.conf import InvalidSettings, Settings
from django_stampede.core.census import Census
from django_stampede.core.codec import Codec
from django_stampede.core.counts import Counter
from django_stampede.core.database import UncommittedTest
from django_stampede.core.flights import Flights
from django_stampede.core.keys_read import KeysOfCache
from django_stampede.core.options import TRY_ANYWAY, OnOutage, Options, make_options
from django_stampede.core.store import Backlog, Store
from django_stampede.core.tracker import Tracker
from django_stampede.runtime.executors import Executor, drive
from django_stampede.runtime.primitives import BoundedDict, Turnstiles, Wakeups
from django_stampede.runtime.renewer import Renewer
from django_stampede.runtime.scheduler import Scheduler
from django_stampede.signals import Emitter

T = TypeVar("T")
EXIT_GRACE = 3.0
# A wake-up is only a hint, so waiters also look for themselves.
RECHECK_WHEN_LISTENING = 1.0
RECHECK_WHEN_DEAF = 0.1


class Stores(NamedTuple):
    """The same data, for an executor that blocks and for one that suspends."""

    blocking: Store
    awaiting: Store


class Storage(NamedTuple):
    """What a backend brings to its runtime."""

    codec: Codec
    wakeups: Wakeups
    stores: Stores
    disconnect: Callable[[], None] = lambda: None


class Runtime:
    """What all the backend instances of one cache share within one process.

    Making one starts nothing: threads and connections come when they are first needed.
    """

    def __init__(
        self,
        settings: Settings,
        emit: Emitter,
        storage: Storage,
        fallback: Store,
        backlog: Backlog | None = None,
    ) -> None:
        self.settings = settings
        self.emit = emit
        self.codec, self.wakeups, self.stores, self.disconnect = storage
        self.fallback = Stores(fallback, fallback)  # for as long as the server is away
        self.backlog = backlog  # None with ON_OUTAGE "raise"
        self.tracker: Tracker | None = None  # where writes are reported to this cache
        self.counter = Counter(self.stores.blocking) if settings.stats else None
        # The name by which other caches' entries know this one. Not every backend is in CACHES.
        self.alias = emit.alias or f"unnamed-{id(self)}"
        # The core cannot ask Django, so the backend replaces these two.
        self.find_cache: Callable[[str], Runtime | None] = lambda alias: None
        self.shows_uncommitted_rows: UncommittedTest = lambda own, around: False
        self.census = Census(self.stores.blocking)
        self.flights = Flights(settings.max_rebuild, self.wakeups)
        self.renewer = Renewer()
        self.scheduler = Scheduler(settings)
        self.turnstiles = Turnstiles()
        self.has_had_permits = False
        self.has_warned_of_keys = False
        self.key_differs_on_worker: BoundedDict[bool] = BoundedDict()
        # Tags that an entry had beyond those its caller names, to ask for in the same trip.
        self.unnamed_tags: BoundedDict[tuple[str, ...]] = BoundedDict()
        # The keys of this cache that an entry was last built from, likewise.
        self.keys_behind: BoundedDict[KeysOfCache] = BoundedDict()
        # Until when this process leaves a key's lease to the others that waited for it.
        self.yields_until: BoundedDict[float] = BoundedDict()

    def cannot_track(self) -> Exception:
        """The error for a call with track=True, if this cache has no tracker."""
        problem = (
            "track=True needs a cache that is told of database writes. "
            'Add "TRACK": {} here, or leave track out.'
        )
        return InvalidSettings(f'CACHES["{self.emit.alias}"]["STAMPEDE"]', [problem])

    def shut_down(self) -> None:
        self.census.close()
        self.scheduler.finish(EXIT_GRACE)
        self.renewer.abandon()
        if self.tracker:
            self.tracker.shut_down()
        if self.backlog:
            self.backlog.flush()
        if self.counter:
            self.counter.close()


@dataclass(slots=True)
class Handle:
    """One caller's way into a cache: its runtime, how it waits, and how it makes keys."""

    runtime: Runtime
    executor: Executor
    stores: Stores
    make_key: Callable[[object, int | None, str | None], str]
    has_key_function: bool
    store: Store = field(init=False)
    options: Callable[..., Options] = field(init=False)  # `make_options` for this cache

    def __post_init__(self) -> None:
        self.store = self.stores.blocking if self.executor.blocks else self.stores.awaiting
        self.options = partial(make_options, self.runtime.settings)

    def on(self, executor: Executor) -> "Handle":
        return replace(self, executor=executor)

    def on_server(self) -> "Handle":
        return replace(self, stores=self.runtime.stores)

    def recheck_interval(self, key: str) -> float:
        return RECHECK_WHEN_LISTENING if self.store.listen(key) else RECHECK_WHEN_DEAF

    def check(self, keys: Iterable[str], options: Options) -> None:
        """Raise at once if the server is known to be down, unless the call tries it anyway."""
        if options.on_outage is not TRY_ANYWAY:
            self.store.check(keys)

    def fall_back(self, error: Exception, options: Options, keys: Iterable[str] = ()) -> "Handle":
        """The handle to go on with after the store has raised. All outages are decided here.

        If the call overwrites `keys`, they are removed there now, and from the server later.
        """
        if not (options.on_outage is OnOutage.FALL_BACK and self.store.is_unavailable(error)):
            raise error
        if options.force and self.is_refused_write():
            raise error
        overwritten = dict.fromkeys(keys if options.force else (), b"")
        handle = self.in_outage(overwritten)
        drive(handle.store.write(overwritten, 0))
        return handle

    def is_refused_write(self) -> bool:
        """After a failed write: the server is there but full, and no memory takes the value."""
        return self.runtime.settings.on_outage != "memory" and not self.store.has_outage

    def in_outage(self, keys: Iterable[str] = (), tags: Iterable[str] = ()) -> "Handle":
        if self.runtime.backlog:
            self.runtime.backlog.begin(keys, tags)
        return replace(self, stores=self.runtime.fallback)

    @property
    def is_fallback(self) -> bool:
        return self.stores is self.runtime.fallback

    async def naming(self, make: Callable[[], T]) -> T:
        """Make keys on the thread that Django would: a KEY_FUNCTION may read a tenant from it."""
        made: T = await self.executor.call(make) if self.has_key_function else make()
        return made

    async def key(self, name: object, version: int | None = None, prefix: str | None = None) -> str:
        if self.has_key_function:
            return await self.naming(partial(self.make_key, name, version, prefix))
        return self.make_key(name, version, prefix)

    async def keys(self, names: Iterable[T], version: int | None) -> dict[str, T]:
        """Each storage key, with the key as the caller wrote it."""
        return await self.naming(lambda: {self.make_key(n, version, None): n for n in names})
