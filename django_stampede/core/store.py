"""What the core asks of storage. Each method is atomic for each key that it touches.

Keys are full storage keys. Times are seconds, and `math.inf` is never.
"""

from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from django_stampede.core.counts import CountStore
from django_stampede.core.ledger import LedgerStore

T = TypeVar("T")
Step = Callable[["Store"], Coroutine[Any, Any, T]]
# Which recorded failures stop a claim: none, an `error_ttl`, or a refresh backoff too.
Obey = Literal["nothing", "error_ttl", "backoff"]
# Where a read may be answered: by the primary, by the in-process tier too, or by a replica.
Source = Literal["primary", "local", "replica"]
# When a write applies. Bytes are the fingerprint of the value that must still be there.
Condition = Literal["always", "absent", "present"] | bytes

FIRST_BACKOFF = 1.0
LONGEST_BACKOFF = 30.0
# How long after its backoff a failure still counts towards the next one.
FAILURE_MEMORY = 60.0
# Holders say this often that they are running, so that a server that has lost its permits need
# only pause for a few of these before it grants new ones.
PERMIT_HEARTBEAT = 0.1
PAUSE_AFTER_LOSS = 0.5
# The most runs of one key at once, where they may overlap. claim.lua has the same number.
MAX_OVERLAPPING = 4
TagFilter = Callable[[str], bool]


class Verdict(IntEnum):
    """How a claim ended."""

    CHANGED = 0  # the value is not the one that the caller saw
    WON = 1
    HELD = 2
    BLOCKED = 3  # by a recorded failure
    HANDED = 4  # here is the result of a run that is younger than the caller
    QUEUED = 5  # it would have won, but has no permit yet


class Claim(NamedTuple):
    """The answer to a claim on one key."""

    verdict: Verdict
    # WON: until the old value expires. HELD: until the lease lapses. BLOCKED: until a retry.
    # HANDED: the most that has passed since that run's lease was granted. QUEUED: until it asks.
    left: float = 0.0
    failures: int = 0  # in a row, before this claim
    error: str = ""
    basis: bytes = b""
    raw: bytes = b""  # HANDED: empty if a batch left the key out
    # The key's runs may overlap. A caller who comes later claims for itself, and does not follow.
    overlaps: bool = False
    # WON, but another run has the lease. The result goes to the waiters, and is not stored.
    is_extra: bool = False


class Seen(NamedTuple):
    """What a claimant knows of one key."""

    fingerprint: bytes
    age: float | None  # of its call, or None if it takes no hand-off


class PermitTerms(NamedTuple):
    """Who asks for a permit, and their place in the queue."""

    token: str
    limit: int
    lease: float
    rank: int  # the lower goes first
    age: float
    expects_others: bool  # its process has had permits, so a store that knows of none has lost them


class Terms(NamedTuple):
    """Who asks for a lease, and for how long."""

    token: str
    lease: float
    # A lapsed lease stays this long. Until it is taken over or revoked, its holder may commit.
    grace: float
    permit: PermitTerms | None = None  # asked for with a claim, returned with its end


class Commit(NamedTuple):
    """One write under a lease."""

    key: str
    replaces: bytes
    may_have_expired: bool
    raw: bytes
    ttl: float  # 0 removes the key


class Failure(NamedTuple):
    """What a released lease remembers of a failed run."""

    error: str
    error_ttl: float
    basis: bytes  # the tag generations under which it happened
    counts_for: float = 0.0  # how long it is counted even though there is no stale value
    counts_as: int = 1  # this many failures in a row


class Ending(NamedTuple):
    """The answer to a commit or a release."""

    held: bool  # the lease was still the caller's, and a commit was written
    waited: bool  # another process was waiting for it


class Status(NamedTuple):
    """A key's expiry, lease and last failure."""

    expires_in: float | None  # None: there is no such key
    held_for: float
    error: str | None
    is_awaited: bool = False  # another process waits for the lease


class Probe(NamedTuple):
    """Whether a key exists, found out without reading a value that may be large."""

    expires_in: float | None
    raw: bytes | None  # only where the trailer could make the entry invalid


class Invalidated(NamedTuple):
    """The latest moments, on the deadline clock, at which a tag may have been invalidated."""

    hard: float
    soft: float


class NotAnInteger(Exception):
    """The store cannot add to this value by itself."""


class Health(Protocol):
    """What this process knows of the servers, with no round trip."""

    @property
    def has_outage(self) -> bool:
        """Whether any server is known to be down."""

    def check(self, keys: Iterable[str]) -> None:
        """Raise at once if the server of any of these keys is known to be down."""

    def tag_key(self, tag: str) -> str:
        """A key on the server that has this tag."""

    def is_unavailable(self, error: BaseException) -> bool:
        """Whether the error is the server's condition, as opposed to a fault of the caller's."""

    def listen(self, key: str) -> bool:
        """Start to hear of leases and locks that are let go. False while that does not work."""


class ValueStore(Protocol):
    """Entries, as bytes."""

    @property
    def last_change(self) -> object:
        """Another object after each change that this process makes. None if reads take no trip."""

    def forget(self, keys: Iterable[str]) -> None:
        """Drop in-process copies of keys that were changed behind the store's back."""

    async def get(self, key: str, source: Source) -> bytes | None: ...

    async def get_with_clock(self, key: str, source: Source) -> Sequence[bytes | None]:
        """The value and the ledger's clock: `read`, for the usual tracked hit."""

    async def read(
        self, keys: Sequence[str], tags: Sequence[str], source: Source
    ) -> list[bytes | None]:
        """The keys' values, followed by the tags' generations."""

    async def fingerprints(self, keys: Sequence[str], source: Source) -> list[bytes]:
        """Each key's `fingerprint_of`, worked out where the value is."""

    async def probe(self, key: str, source: Source) -> Probe: ...

    async def write(
        self, values: Mapping[str, bytes], ttl: float | None, condition: Condition = "always"
    ) -> int:
        """Write and revoke the leases. A ttl of 0 removes; None keeps the present one."""

    async def remove_matching(self, pattern: str, batch: int) -> int: ...

    async def clear(self) -> None: ...

    async def increment(self, key: str, delta: int, create: bool) -> int | None: ...

    async def expire(self, key: str, ttl: float) -> bool: ...


class LeaseStore(Protocol):
    """Leases, and the writes that they fence."""

    async def status(self, key: str, waiting: bool) -> Status: ...

    async def claim(
        self, terms: Terms, seen: Mapping[str, Seen], obey: Obey, overrule: bytes
    ) -> list[Claim]:
        """Take each lease whose value is the one seen. A failure on `overrule` is ignored.

        With a permit in the terms, the caller has that if it won any key, and otherwise not.
        """

    async def allow_overlap(self, key: str, spacing: float, ttl: float) -> None:
        """For `ttl`, a caller who came after the key's runs began may start another.

        They start at least `spacing` apart, and MAX_OVERLAPPING go on at once.
        """

    async def renew(self, leases: Sequence[tuple[str, Terms]]) -> list[bool]:
        """False for each that is gone, and that nobody waits for."""

    async def commit(self, terms: Terms, commits: Sequence[Commit]) -> list[Ending]: ...

    async def release(
        self, terms: Terms, keys: Sequence[str], failure: Failure | None
    ) -> list[Ending]: ...

    async def revoke(self, keys: Sequence[str]) -> None: ...

    async def watch_builds(self, keys: Sequence[str], ttl: float) -> None:
        """For that long, remember which values of these keys were committed under a lease."""

    async def remove_built(self, keys: Sequence[str]) -> None:
        """Revoke the leases, and remove each value that was so committed or has a trailer."""


class PermitStore(Protocol):
    """The permits of MAX_CONCURRENT_REBUILDS. A caller is woken under its token."""

    def permit_key(self) -> str:
        """A key on the server that has them."""

    async def ask_for_permit(self, permit: PermitTerms) -> float:
        """0 if it is granted. Otherwise the caller is queued, and must ask again in that time."""

    async def return_permit(self, permit: PermitTerms) -> None:
        """Give it back, or leave the queue."""

    async def renew_permits(self, permits: Sequence[PermitTerms]) -> None:
        """Count them as held, whatever the limit."""

    async def count_processes(self, token: str, ttl: float) -> int:
        """Count this process as alive for `ttl`, and return how many are."""


class TagStore(Protocol):
    """The tags' generations."""

    async def pin_tags(self, tags: Sequence[str], ttl: float) -> list[bytes]:
        """The tags' generations, made where missing, and kept until settled or `ttl` is over."""

    async def settle_tags(
        self, tags: Mapping[str, bytes], pinned: Iterable[str], ttl: float
    ) -> list[bytes | None]:
        """Unpin, and keep those still in the given generation for `ttl`. Gives today's ones."""

    async def invalidate_tags(self, tags: Sequence[str], soft: bool) -> None: ...

    async def invalidate_tags_starting_with(
        self, prefixes: tuple[str, ...], soft: bool, only: TagFilter = bool
    ) -> None:
        """Each that exists for the whole call. `last_invalidated` does not hear of these."""

    async def last_invalidated(self, tags: Sequence[str]) -> list[Invalidated]: ...


class LockStore(Protocol):
    """Named locks."""

    async def lock(self, key: str, token: bytes, ttl: float, unique: bool) -> bool:
        """`unique`: no other attempt has this token, so finding it there means success."""

    async def unlock(self, key: str, token: bytes | None) -> bool:
        """A token of None releases whoever holds it."""

    async def extend_lock(self, key: str, token: bytes, ttl: float, replace: bool) -> bool: ...


class Backlog(Protocol):
    """Removals that wait for the server to come back."""

    def check(self, keys: Iterable[str], tags: Iterable[str]) -> None:
        """Raise at once if the server of any of these is known to be down."""

    def begin(
        self, keys: Iterable[str] = (), tags: Iterable[str] = (), prefixes: Iterable[str] = ()
    ) -> None:
        """Get the fallback store ready, and note these. Raises if there is no room for them."""

    def flush(self) -> None:
        """A last try, at exit."""

    def close(self) -> None: ...


class Store(
    Health,
    ValueStore,
    LeaseStore,
    PermitStore,
    TagStore,
    LockStore,
    LedgerStore,
    CountStore,
    Protocol,
):
    """All of them, on one set of data."""

    async def together(self, main: Step[T], /, *others: Step[object]) -> T:
        """Run them in no set order, in as few round trips as can be. They await only the store."""
