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
    """A cache's servers, and what this process keeps open to them for both of its stores."""

    # One for all caches, as two of them can share their keys.
    last_change: ClassVar[object] = object()

    def __init__(
        self, topology: Topology, names: KeyNames, wakeups: Wakeups, longest_build: float
    ) -> None:
        self.topology = topology
        self.names = names
        self.longest_build = longest_build
        # When this process had sent each of its invalidations' notices, by token.
        self.own_notices: BoundedDict[float] = BoundedDict()
        self.tiers: dict[Node, LocalTier] = {}
        self._wakeups = wakeups
        self._listeners: dict[Hashable, Listener] = {}
        self._lock = threading.Lock()

    def keep_local_copies(self, local: LocalSettings, prefix: str) -> None:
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
        Servers.last_change = object()
        if self.tiers:
            keys = None if keys is None else list(keys)
            for tier in self.tiers.values():
                tier.forget(keys)

    def listen(self, key: str) -> bool:
        topology = self.topology
        if topology.closes_connections:
            return False
        source = topology.broadcaster(key)
        with self._lock:
            if (listener := self._listeners.get(source)) is None:
                if (connect := topology.connector(topology.primary(key))) is None:
                    return False
                listener = Listener(connect, self.names.channel, self._wakeups)
                self._listeners[source] = listener
        listener.start()
        return listener.is_live

    def disconnect(self) -> None:
        with self._lock:
            listeners, self._listeners = list(self._listeners.values()), {}
        for subscription in (*listeners, *self.tiers.values()):
            subscription.stop()
        self.topology.disconnect()
