"""A loader is one caller's side of a build: what to run, and what it will take instead."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Literal, NamedTuple

from django_stampede.conf.lifetimes import Lifetime
from django_stampede.core.capture import Capture
from django_stampede.core.counts import CountedKind
from django_stampede.core.entry import Entry
from django_stampede.core.options import UNSET, Options
from django_stampede.runtime.executors import Callback, Executor, LeftRunning

# For a hit-for-miss marker, which stands in place of a page or fragment that cannot be shared.
# It is always stale: one visitor at a time tries to replace it, and the rest render at once.
MARKER_LIFETIME = Lifetime(0, 10)


class Draft(NamedTuple):
    """A value that is about to be stored."""

    value: object
    lifetime: Lifetime
    inherits: bool = False  # it takes on the tags and the staleness of its dependencies
    tracked: bool = True  # False for a marker, which shows no rows
    flags: int = 0  # for its entry, besides those of the options


class Answer(NamedTuple):
    """What a caller got for a key."""

    value: Any
    entry: Entry | None
    # "stored", "built" and "declined" are from its own run. "waited" is from another caller's.
    how: Literal["hit", "rechecked", "stored", "built", "declined", "waited", "gave up"]
    outcome: Any = None  # what its own run returned


class Declined(Exception):
    """A run has nothing to store.

    If `Loader.drafts` raises it, the caller still gets the run's outcome. With a `failure`, the
    run counts as failed for those who wait for it, and in the events.
    """

    def __init__(self, failure: Exception | None = None) -> None:
        super().__init__()
        self.failure = failure


class Loader:
    """Says how to build some keys."""

    # False where an exception may hold one visitor's data.
    shares_errors = True
    # True where a key that the run leaves out has no value.
    is_batch = False
    # Whether its failure says that everyone's run would fail, and not just this caller's.
    speaks_for_all = True
    # True where giving up means running the callback after all, which a cap forbids.
    computes_on_giving_up = False
    # False where a run on another thread finds its tenant by itself.
    needs_callers_context = True
    # The view whose page it builds. The cap is shared out between views.
    view = ""
    # True where a few runs may overlap, if the key keeps changing faster than it can be built.
    may_overlap = False
    # For the statistics: what it builds, and under which name if not the key's.
    kind: CountedKind = "values"
    counted_as = ""

    def __init__(self, names: Mapping[str, str], options: Options) -> None:
        self.names = names  # storage key to the key as the caller wrote it
        self.options = options

    async def run(self, executor: Executor, keys: Sequence[str], left_running: LeftRunning) -> Any:
        raise NotImplementedError

    def watching(self, capture: Capture) -> AbstractContextManager[object]:
        """Is open around the run. A callback that runs in a request may read its visitor."""
        return capture.watch.watching(capture) if capture.watch else nullcontext()

    def visitor_reads(self, capture: Capture, outcome: Any) -> bytes:
        """What the entry is to say of the run's reads of the visitor."""
        return capture.visitor.summarize() if capture.visitor else b""

    def drafts(self, outcome: Any, keys: Sequence[str]) -> Mapping[str, Draft]:
        """What to store of a run's outcome."""
        return {keys[0]: self._draft(keys[0], outcome)}

    async def follow_up(self, executor: Executor, answers: Mapping[str, Answer]) -> None:
        """Is called after the commit, even if the caller has been cancelled meanwhile."""

    def for_last_try(self) -> "Loader":
        """What to run after two runs in a row have failed, if errors are not shared."""
        return self

    def accepts(self, value: object) -> bool:
        """Whether a value that someone else built serves this caller."""
        return True

    def shows(self, entry: Entry) -> bool:
        """False for an accepted entry that proves to be for other visitors."""
        return True

    async def give_up(self, executor: Executor, error: Exception) -> object:
        """The answer when this caller cannot wait any longer for another's run."""
        raise error

    def _draft(self, key: str, value: object) -> Draft:
        return Draft(value, self.options.lifetime_of(value))


class ValueLoader(Loader):
    """One key, from a callback without arguments."""

    def __init__(
        self, key: str, name: str, options: Options, callback: Callback, fallback: object = UNSET
    ) -> None:
        super().__init__({key: name}, options)
        self.callback, self.fallback = callback, fallback

    async def run(self, executor: Executor, keys: Sequence[str], left_running: LeftRunning) -> Any:
        return await executor.call(self.callback, left_running)

    async def give_up(self, executor: Executor, error: Exception) -> object:
        if self.fallback is UNSET:
            raise error
        return await executor.call(self.fallback) if callable(self.fallback) else self.fallback


class BatchLoader(Loader):
    """Many keys, from a callback that is given those to build."""

    is_batch = True

    def __init__(
        self, names: Mapping[str, Any], options: Options, callback: Callable[[list[Any]], object]
    ) -> None:
        super().__init__(names, options)
        self.callback = callback

    async def run(self, executor: Executor, keys: Sequence[str], left_running: LeftRunning) -> Any:
        names = [self.names[key] for key in keys]
        return await executor.call(partial(self.callback, names), left_running)

    def drafts(self, outcome: object, keys: Sequence[str]) -> Mapping[str, Draft]:
        if not isinstance(outcome, Mapping):
            raise TypeError(
                "The callback of remember_many() must return a dict of key to value, "
                f"not {type(outcome).__name__}."
            )
        given = (key for key in keys if self.names[key] in outcome)
        return {key: self._draft(key, outcome[self.names[key]]) for key in given}
