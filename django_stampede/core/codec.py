"""From values to stored bytes and back, through django-redis' serializer and compressor."""

import math
import pickle
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Protocol

from django_stampede.core.entry import INTEGER, MAGIC, NO_TAGS, UNTIMED, Entry
from django_stampede.core.keys_read import KeysRead
from django_stampede.core.tables_read import TablesRead
from django_stampede.runtime.pickling import Pickled, pickle_result

_SCALARS = (str, bytes, int, float, type(None))


class Serializer(Protocol):
    def dumps(self, value: object, /) -> bytes: ...
    def loads(self, value: bytes, /) -> Any: ...


class Codec:
    """Values to entries and back, through the backend's own encoding."""

    def __init__(
        self,
        encode: Callable[[Any], bytes | int],
        decode: Callable[[bytes], Any],
        serializer: Serializer,
        *,
        plain_pickle: bool,
    ) -> None:
        self._backend_encode = encode
        self._decode = decode
        self._serializer = serializer
        self._plain_pickle = plain_pickle

    def prepare(self, value: object, request: object = None) -> object:
        """A result in the form in which it is stored: see `runtime/pickling.py`."""
        if issubclass(type(value), (Pickled, *_SCALARS)) or self._pickle_protocol is None:
            return value
        try:
            return pickle_result(value, self._pickle_protocol, request)
        except (pickle.PicklingError, AttributeError, TypeError):
            if self._plain_pickle:
                raise
            return value  # the serializer may be one that can do more, such as dill

    @cached_property
    def _pickle_protocol(self) -> int | None:
        """None for JSON and its like, which refuse Django's objects by themselves."""
        sample = self._serializer.dumps([])
        return sample[1] if sample[:1] == pickle.PROTO and sample[-1:] == pickle.STOP else None

    def _encode(self, value: object) -> bytes | int:
        if type(value) is not Pickled:
            return self._backend_encode(value)
        if self._plain_pickle:
            return value.data
        return self._backend_encode(value if value.is_changed else value.value)

    def plain(self, value: object) -> bytes:
        """The bytes that django-redis would store."""
        encoded = self._encode(value)
        if isinstance(encoded, int):
            return b"%d" % encoded
        if isinstance(encoded, str):
            encoded = encoded.encode()
        # A value that ends like a trailer gets a real one, so it cannot be taken for one.
        return Entry.build(encoded, UNTIMED).raw if encoded.endswith(MAGIC) else encoded

    def payload(self, value: object) -> tuple[bytes, int]:
        """The bytes to put before a trailer, and the flag that describes them."""
        encoded = self._encode(self.prepare(value))
        flag = 0
        if isinstance(encoded, int):
            # Plain django-redis could not read bare digits with a trailer behind them.
            encoded = self._serializer.dumps(value)
            flag = INTEGER
        return encoded.encode() if isinstance(encoded, str) else encoded, flag

    def entry(
        self,
        value: object,
        flags: int,
        fresh_for: float = math.inf,
        tags: Mapping[str, bytes] = NO_TAGS,
    ) -> Entry:
        if flags == UNTIMED and not tags:
            return Entry(self.plain(self.prepare(value)))
        payload, flag = self.payload(value)
        return Entry.build(payload, flags | flag, fresh_for, tags)

    def rewritten(
        self,
        entry: Entry,
        flags: int,
        tables_read: TablesRead | None = None,
        visitor_reads: bytes = b"",
        keys_read: KeysRead | None = None,
    ) -> Entry:
        """The entry with more in its trailer, which it may not have had so far."""
        payload = entry.payload
        flags |= entry.flags
        if entry.stored_at is None and payload.removeprefix(b"-").isdigit():
            payload, flag = self.payload(int(payload))
            flags |= flag
        return entry.rewritten(payload, flags, tables_read, visitor_reads, keys_read)

    def value(self, entry: Entry) -> Any:
        if self._plain_pickle and entry.raw[:1] == pickle.PROTO:
            return pickle.loads(entry.raw)  # stops before the trailer, so nothing is copied
        if entry.flags & INTEGER:
            return self._serializer.loads(entry.payload)
        return self._decode(entry.payload)
