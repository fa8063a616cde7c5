"""The writes of open transactions, which only their own connections can see."""

from contextvars import ContextVar

from django_stampede.core.database import Write


class Transaction:
    """One connection's writes since it last committed."""

    def __init__(self) -> None:
        self.began: float | None = None  # its first statement, which may have fixed its snapshot
        self.writes: frozenset[Write] = frozenset()
        self.was_reported = False  # as in a TestCase; undoing the writes is then a write too
        self._savepoints: list[tuple[str, set[Write]]] = [("", set())]  # each with what followed

    def add(self, writes: frozenset[Write]) -> None:
        self._savepoints[-1][1].update(writes)
        if not writes <= self.writes:
            self.writes |= writes

    def savepoint(self, name: str) -> None:
        self._savepoints.append((name, set()))

    def release(self, name: str) -> None:
        kept = self._close(name)
        self._savepoints[-1][1].update(kept)

    def roll_back_to(self, name: str) -> frozenset[Write]:
        """Gives the writes that are undone."""
        undone = self._close(name)
        self.writes = frozenset().union(*(writes for _, writes in self._savepoints))
        self.savepoint(name)
        return undone

    def _close(self, name: str) -> frozenset[Write]:
        for index in range(len(self._savepoints) - 1, 0, -1):
            if self._savepoints[index][0] == name:
                closed, self._savepoints = self._savepoints[index:], self._savepoints[:index]
                return frozenset().union(*(writes for _, writes in closed))
        return frozenset()

    def end(self) -> None:
        self.began = None
        self.writes = frozenset()
        self._savepoints = [("", set())]
        self.was_reported = False
        known = writing.get()
        if self in known:
            writing.set(tuple(other for other in known if other is not self))

    def show_to_caller(self) -> None:
        """Have `pending_writes()` include this transaction's, in the caller's context."""
        known = writing.get()
        if self not in known:
            writing.set((*(other for other in known if other.writes), self))


# The caller's transactions that have written. A task cannot see its connections, but asgiref
# carries this variable between it and the thread that has them.
writing: ContextVar[tuple[Transaction, ...]] = ContextVar("stampede.writing", default=())


def pending_writes() -> frozenset[Write]:
    """What the caller has written and not yet committed, on all its connections."""
    return frozenset().union(*(each.writes for each in writing.get() if not each.was_reported))
