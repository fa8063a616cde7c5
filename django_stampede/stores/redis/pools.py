"""The ways to get a connection for a command: from redis-py's pools, or pinned for speed."""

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
# Up to this many bytes, copying a value costs less than sending it apart.
ONE_PIECE = 64_000
_RETRY_OPTIONS = ("retry", "retry_on_error", "retry_on_timeout")


class Pipeline(tuple[RedisCommand, ...]):
    """Commands for one round trip. Its reply is a list, with an error for each one that failed."""

    __slots__ = ()


def unless_read_only(replies: list[Any]) -> list[Any]:
    """A pipeline's replies, unless they show that it should go to a new primary."""
    for reply in replies:
        if isinstance(reply, exceptions.ReadOnlyError):
            raise reply
    return replies


def keeps_connection(error: BaseException) -> bool:
    # After READONLY, a new connection may find the new primary.
    return isinstance(error, exceptions.ResponseError) and not isinstance(
        error, exceptions.ReadOnlyError
    )


class Pool(ABC):
    """The connections to one server."""

    @abstractmethod
    def send(self, key: str, command: RedisCommand, resend: bool) -> Any:
        """Without `resend`, a command that may have reached the server is not sent again."""

    @abstractmethod
    def close_idle(self) -> None: ...


class _PinnedPipeline(redis.client.Pipeline):
    """Uses a client's one connection, and leaves it to that client."""

    def __init__(self, pinned: Redis) -> None:
        super().__init__(pinned.connection_pool, pinned.response_callbacks, False, None)
        self.connection = pinned.connection
        private.send_in_one_piece(pinned.connection, ONE_PIECE)

    def reset(self) -> None:  # type: ignore[override]
        self.connection = None  # or it would go back to the pool
        super().reset()  # redis-py 5 also sets a new pipeline up by this


class PinnedPool(Pool):
    """Connections that stay checked out, for a server whose options need nothing from the pool.

    Skipping redis-py's pool on each command is what pays for the checks around a hit. Commands
    still go through `execute_command` or a pipeline, where Sentry and OpenTelemetry see them.
    """

    def __init__(self, client: Redis) -> None:
        self._client = client
        self._idle: list[Redis] = []

    def send(self, key: str, command: RedisCommand, resend: bool) -> Any:
        try:
            pinned = self._idle.pop()
        except IndexError:
            return self._use(self._client.client(), command)
        if not resend and self._was_closed(pinned):
            self._discard(pinned)
            return self._use(self._client.client(), command)
        try:
            return self._use(pinned, command)
        except (exceptions.ConnectionError, exceptions.ReadOnlyError):
            # The server may have closed it while it was idle, and the others with it.
            self.close_idle()
            if not resend:
                raise
        return self._use(self._client.client(), command)

    def close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._discard(self._idle.pop())

    def _use(self, pinned: Redis, command: RedisCommand) -> Any:
        try:
            if type(command) is Pipeline:
                reply = _executed(_PinnedPipeline(pinned), command)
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
        with self._connection() as connection:  # `execute_command` would retry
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

    redis-py asks Sentinel only for a new connection, and the old primary takes writes for a while.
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
                        pool.get_master_address()  # drops the connections to another one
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
        # Told the node, redis-py follows redirects but does not retry.
        return cluster.execute_command(*command, target_nodes=self._primary(cluster, key))

    def close_idle(self) -> None:
        """The topology does that, once for all the nodes."""

    def _pipelined(self, cluster: RedisCluster, key: str, commands: Pipeline) -> list[Any]:
        node = cluster.get_redis_connection(self._primary(cluster, key))
        try:
            replies = _pipelined(node, commands)
        except (exceptions.ConnectionError, exceptions.ReadOnlyError):  # it may have failed over
            return [self._alone(command) for command in commands]
        redirects = exceptions.AskError, exceptions.TryAgainError, exceptions.ClusterDownError
        return [
            self._alone(command) if isinstance(reply, redirects) else reply
            for command, reply in zip(commands, replies, strict=True)
        ]

    def _alone(self, command: RedisCommand) -> Any:
        try:
            return self.send(command[3 if command[0].startswith("EVAL") else 1], command, True)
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
    if "inuse_connections" in inspect.signature(pool.disconnect).parameters:
        pool.disconnect(inuse_connections=False)
    else:  # an older blocking pool cannot tell them apart
        pool.disconnect()


def _pipelined(client: Redis, commands: Pipeline) -> list[Any]:
    return _executed(client.pipeline(transaction=False), commands)


def _executed(pipeline: redis.client.Pipeline, commands: Pipeline) -> list[Any]:
    for command in commands:
        pipeline.execute_command(*command)
    return unless_read_only(pipeline.execute(raise_on_error=False))
