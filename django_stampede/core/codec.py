"""From values to stored bytes and back, through django-redis' serializer and compressor."""

import math
import pickle
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from django_stampede.core.entry import INTEGER, MAGIC, NO_TAGS, UNTIMED, Entry
from django_stampede.core.tables_read import TablesRead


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
        self._encode = encode
        self._decode = decode
        self._serializer = serializer
        self._plain_pickle = plain_pickle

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
        encoded = self._encode(value)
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
            return Entry(self.plain(value))
        payload, flag = self.payload(value)
        return Entry.build(payload, flags | flag, fresh_for, tags)

    def rewritten(
        self,
        entry: Entry,
        flags: int,
        tables_read: TablesRead | None = None,
        visitor_reads: bytes = b"",
    ) -> Entry:
        """The entry with more in its trailer, which it may not have had so far."""
        payload = entry.payload
        flags |= entry.flags
        if entry.stored_at is None and payload.removeprefix(b"-").isdigit():
            payload, flag = self.payload(int(payload))
            flags |= flag
        return entry.rewritten(payload, flags, tables_read, visitor_reads)

    def value(self, entry: Entry) -> Any:
        if self._plain_pickle and entry.raw[:1] == pickle.PROTO:
            return pickle.loads(entry.raw)  # stops before the trailer, so nothing is copied
        if entry.flags & INTEGER:
            return self._serializer.loads(entry.payload)
        return self._decode(entry.payload)
