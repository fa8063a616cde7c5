"""What a cache's sync store and async store share in one process."""

import logging
import select
import threading
from collections.abc import Hashable, Iterable
from typing import ClassVar

from django_stampede.conf import LocalSettings
from django_stampede.runtime.primitives import BoundedDict, Wakeups
from django_stampede.stores.redis.local import LocalTier
from django_stampede.stores.redis.names import KeyNames
from django_stampede.stores.redis.node import Node
from django_stampede.stores.redis.pubsub import Listener
from django_stampede.stores.redis.topology import Topology

logger = logging.getLogger("django_stampede")


class Servers:
    """A cache's topology, its LOCAL tiers, and the connections that listen for wake-ups."""

    # Replaced after each change that this process makes, so that whoever read a value ahead of time
    # can tell that it may be old. All caches share it, as two aliases can have the same keys.
    last_change: ClassVar[object] = object()

    def __init__(
        self, topology: Topology, names: KeyNames, wakeups: Wakeups, longest_build: float
    ) -> None:
        self.topology = topology
        self.names = names
        self.longest_build = longest_build
        # When this process posted each of its own invalidation notices, by the notice's token.
        self.own_notices: BoundedDict[float] = BoundedDict()
        self.tiers: dict[Node, LocalTier] = {}
        self._wakeups = wakeups
        self._listeners: dict[Hashable, Listener] = {}
        self._lock = threading.Lock()

    def keep_local_copies(self, local: LocalSettings, prefix: str) -> None:
        """Turn LOCAL on for keys with this prefix, or log why it cannot work here."""
        reason = self.topology.untrackable()
        if not hasattr(select, "poll"):
            reason = "this platform has no poll()"
        if reason:
            logger.warning("LOCAL is off: %s.", reason)
            return
        nodes = self.topology.primaries()
        for node in nodes:
            if connect := self.topology.connector(node):
                share = local.max_bytes // len(nodes)
                self.tiers[node] = LocalTier(connect, prefix, share, local.max_age)

    def forget(self, keys: Iterable[str] | None) -> None:
        """Note that this process has changed these keys, or all if None, and drop their copies."""
        Servers.last_change = object()
        if self.tiers:
            keys = None if keys is None else list(keys)
            for tier in self.tiers.values():
                tier.forget(keys)

    def listen(self, key: str) -> bool:
        """Start to listen for this key's wake-ups. Returns whether they are arriving yet."""
        topology = self.topology
        if topology.closes_connections:
            return False
        source = topology.broadcaster(key)
        with self._lock:
            listener = self._listeners.get(source)
            if listener is None:
                connect = topology.connector(topology.primary(key))
                if connect is None:
                    return False
                listener = Listener(connect, self.names.channel, self._wakeups)
                self._listeners[source] = listener
        listener.start()
        return listener.is_live

    def disconnect(self) -> None:
        with self._lock:
            listeners = list(self._listeners.values())
            self._listeners = {}
        for subscription in (*listeners, *self.tiers.values()):
            subscription.stop()
        self.topology.disconnect()
