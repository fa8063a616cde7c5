import threading
from collections import OrderedDict
from typing import Generic, TypeVar

V = TypeVar("V")


class Hints(Generic[V]):
    """A bounded map of things that are safe to forget. A read is one lookup, with no lock."""

    def __init__(self, limit: int = 4096) -> None:
        self._limit = limit
        self._items: OrderedDict[str, V] = OrderedDict()
        self._lock = threading.Lock()
        self.get = self._items.get

    def put(self, key: str, value: V) -> None:
        with self._lock:
            self._items[key] = value
            self._items.move_to_end(key)
            if len(self._items) > self._limit:
                self._items.popitem(last=False)

    def discard(self, key: str) -> None:
        with self._lock:
            self._items.pop(key, None)
