"""The ways in which a blocking command gets a connection.

`PinnedPool` is the quick one, for a server with ordinary options. The others leave the work to
redis-py: `ClientPool` for custom classes and options, `SentinelPool` and `ClusterPool`.

A connection may turn out to be closed, or to lead to a primary that has become a replica. Each pool
then tries once more on a new one, unless that could run the command twice.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import redis
from redis import ConnectionPool, Redis, RedisCluster, exceptions
from redis.sentinel import MasterNotFoundError, SentinelConnectionPool

from django_stampede.hooks import private
from django_stampede.stores.redis.errors import ERRORS

RedisCommand = tuple[Any, ...]
# Up to this many bytes, copying a value into the pipeline's buffer costs less than a separate
# write.
ONE_PIECE = 64_000
_RETRY_OPTIONS = ("retry", "retry_on_error", "retry_on_timeout")


class Pipeline(tuple[RedisCommand, ...]):
    """Commands for one round trip. Its reply is a list, with an error for each one that failed."""

    __slots__ = ()


def unless_read_only(replies: list[Any]) -> list[Any]:
    """A pipeline's replies. Raises if one is READONLY, so that all go to the new primary."""
    for reply in replies:
        if isinstance(reply, exceptions.ReadOnlyError):
            raise reply
    return replies


def keeps_connection(error: BaseException) -> bool:
    """Whether the connection is fit for the next command after this error."""
    # An error reply leaves it in step. But after READONLY, a new one may find the new primary.
    return isinstance(error, exceptions.ResponseError) and not isinstance(
        error, exceptions.ReadOnlyError
    )


class Pool(ABC):
    """The connections to one server."""

    # It is called when the server turns out to have closed a connection. The node sets it.
    on_reconnect: Callable[[], None] = staticmethod(lambda: None)

    @abstractmethod
    def send(self, key: str, command: RedisCommand, resend: bool) -> Any:
        """Without `resend`, a command that may have reached the server is not sent again."""

    @abstractmethod
    def close_idle(self) -> None: ...


class _PinnedPipeline(redis.client.Pipeline):
    """A pipeline on a pinned client's one connection, which stays with that client."""

    def __init__(self, pinned: Redis) -> None:
        super().__init__(pinned.connection_pool, pinned.response_callbacks, False, None)
        private.send_in_one_piece(pinned.connection, ONE_PIECE)

    @classmethod
    def of(cls, pinned: Any) -> "_PinnedPipeline":
        """Each pinned client keeps one, as making it is a noticeable part of a set()."""
        pipeline: _PinnedPipeline | None = getattr(pinned, "stampede_pipeline", None)
        if pipeline is None:
            pipeline = pinned.stampede_pipeline = cls(pinned)
        pipeline.connection = pinned.connection
        return pipeline

    def reset(self) -> None:  # type: ignore[override]
        # Let go of the connection, or redis-py would return it to the pool.
        self.connection = None
        # redis-py 5 relies on this to set up a new pipeline.
        super().reset()


class PinnedPool(Pool):
    """Connections that stay checked out, for a server whose options need nothing from the pool.

    Skipping redis-py's pool on each command is what pays for the checks around a hit. Commands
    still go through `execute_command` or a pipeline, where Sentry and OpenTelemetry see them.
    """

    def __init__(self, client: Redis) -> None:
        self._client = client
        # Clients that each hold one connection. A list's pop() and append() need no lock.
        self._idle: list[Redis] = []

    def send(self, key: str, command: RedisCommand, resend: bool) -> Any:
        try:
            pinned = self._idle.pop()
        except IndexError:
            return self._use(self._client.client(), command)
        if not resend and self._was_closed(pinned):
            self.on_reconnect()
            self._discard(pinned)
            return self._use(self._client.client(), command)
        try:
            return self._use(pinned, command)
        except (exceptions.ConnectionError, exceptions.ReadOnlyError):
            # The server may have closed it while it was idle, and the others with it.
            self.close_idle()
            self.on_reconnect()
            if not resend:
                raise
        return self._use(self._client.client(), command)

    def close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._discard(self._idle.pop())

    def _use(self, pinned: Redis, command: RedisCommand) -> Any:
        """Send the command, then keep the connection for the next one, or close it if in doubt."""
        try:
            if type(command) is Pipeline:
                reply = _executed(_PinnedPipeline.of(pinned), command)
            else:
                reply = pinned.execute_command(*command)
        except BaseException as error:
            if keeps_connection(error):
                self._idle.append(pinned)
            else:
                self._discard(pinned)
            raise
        self._idle.append(pinned)
        return reply

    @staticmethod
    def _was_closed(pinned: Any) -> bool:
        """An idle connection has something to read only if the server has hung up."""
        try:
            return bool(pinned.connection.can_read())
        except ERRORS:
            return True

    @staticmethod
    def _discard(pinned: Any) -> None:
        with suppress(*ERRORS):
            pinned.connection.disconnect()
        pinned.close()


class ClientPool(Pool):
    """A redis-py client's own pool, with all that its class and its options make it do."""

    def __init__(self, client: Redis) -> None:
        self._client = client
        self._pool = client.connection_pool
        self._retries = any(map(self._pool.connection_kwargs.get, _RETRY_OPTIONS))

    def send(self, key: str, command: RedisCommand, resend: bool) -> Any:
        try:
            return self._send(command, resend)
        except exceptions.ReadOnlyError:
            # The pool hands out the same connection next. A new one may find the new primary.
            with self._connection() as connection:
                connection.disconnect()
        except (MasterNotFoundError, exceptions.AuthenticationError):
            raise
        except exceptions.ConnectionError:
            self.on_reconnect()
            if self._retries or not resend:
                raise
        return self._send(command, resend)

    def close_idle(self) -> None:
        close_idle(self._pool)

    def _send(self, command: RedisCommand, resend: bool) -> Any:
        if type(command) is Pipeline:
            return _pipelined(self._client, command)
        if resend or not self._retries:
            return self._client.execute_command(*command)
        # The options make `execute_command` retry, and this command must not run twice.
        with self._connection() as connection:
            connection.send_command(*command)
            return connection.read_response()

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        connection = self._pool.get_connection(*(["_"] if redis.VERSION < (5, 3) else []))
        try:
            yield connection
        except BaseException as error:
            if not isinstance(error, exceptions.ResponseError):
                connection.disconnect()
            raise
        finally:
            self._pool.release(connection)


class SentinelPool(ClientPool):
    """A Sentinel primary's pool, which shares news of a failover with django-redis' pool.

    redis-py asks Sentinel only when it opens a connection, and the old primary still takes writes
    for a while. So one pool could write to the old primary while the other uses the new one. When
    their addresses differ, both are made to ask again.
    """

    def __init__(self, client: Redis, inherited: SentinelConnectionPool) -> None:
        super().__init__(client)
        self._both: list[Any] = [self._pool, inherited]
        self._addresses: set[object] = set()

    def send(self, key: str, command: RedisCommand, resend: bool) -> Any:
        addresses = {pool.master_address for pool in self._both} - {None}
        if addresses != self._addresses:
            if len(addresses) > 1:
                for pool in self._both:
                    with suppress(*ERRORS):
                        # If the address has changed, this drops the pool's old connections.
                        pool.get_master_address()
            self._addresses = {pool.master_address for pool in self._both} - {None}
        return super().send(key, command, resend)


class ClusterPool(Pool):
    """A Cluster client, which routes each command and has a pool for each node."""

    def __init__(self, connect: Callable[[], RedisCluster]) -> None:
        self._connect = connect

    def send(self, key: str, command: RedisCommand, resend: bool) -> Any:
        cluster = self._connect()
        if type(command) is Pipeline:
            return self._pipelined(cluster, key, command)
        uses_replicas = cluster.read_from_replicas or getattr(
            cluster, "load_balancing_strategy", None
        )
        if resend and not uses_replicas:
            return cluster.execute_command(*command)
        # When it is told the node, redis-py follows redirects, but neither retries nor reads from a
        # replica.
        return cluster.execute_command(*command, target_nodes=self._primary(cluster, key))

    def close_idle(self) -> None:
        """The topology does that, once for all the nodes."""

    def _pipelined(self, cluster: RedisCluster, key: str, commands: Pipeline) -> list[Any]:
        """Send a pipeline straight to the key's primary. What that turns away goes one by one."""
        node = cluster.get_redis_connection(self._primary(cluster, key))
        try:
            replies = _pipelined(node, commands)
        except (exceptions.ConnectionError, exceptions.ReadOnlyError):
            # The node may have failed over. The Cluster client finds its successor.
            return [self._alone(command) for command in commands]
        redirects = exceptions.AskError, exceptions.TryAgainError, exceptions.ClusterDownError
        return [
            self._alone(command) if isinstance(reply, redirects) else reply
            for command, reply in zip(commands, replies, strict=True)
        ]

    def _alone(self, command: RedisCommand) -> Any:
        """One command of a pipeline, routed by redis-py. Returns its reply or its error."""
        key = command[3 if command[0].startswith("EVAL") else 1]
        try:
            return self.send(key, command, resend=True)
        except (exceptions.ResponseError, exceptions.ClusterError) as error:
            if isinstance(error, exceptions.ClusterDownError):
                raise
            return error

    @staticmethod
    def _primary(cluster: RedisCluster, key: str) -> Any:
        try:
            return cluster.get_node_from_key(key)
        except exceptions.SlotNotCoveredError:
            cluster.nodes_manager.initialize()
            return cluster.get_node_from_key(key)


def close_idle(pool: ConnectionPool) -> None:
    """Close a redis-py pool's connections, sparing those in use where it can tell them apart."""
    if "inuse_connections" in inspect.signature(pool.disconnect).parameters:
        pool.disconnect(inuse_connections=False)
    else:  # the blocking pool of an older redis-py
        pool.disconnect()


def _pipelined(client: Redis, commands: Pipeline) -> list[Any]:
    return _executed(client.pipeline(transaction=False), commands)


def _executed(pipeline: redis.client.Pipeline, commands: Pipeline) -> list[Any]:
    for command in commands:
        pipeline.execute_command(*command)
    return unless_read_only(pipeline.execute(raise_on_error=False))
