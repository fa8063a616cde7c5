"""Replies that say something about the server's set-up."""

from django.core.exceptions import ImproperlyConfigured
from redis import exceptions

ERRORS = (exceptions.RedisError, exceptions.RedisClusterException, OSError)

_REFUSALS = ("OOM ", "MISCONF ", "NOREPLICAS ", "BUSY ", "READONLY ", "TRYAGAIN ", "MASTERDOWN ")
_REFUSAL_TYPES = (
    exceptions.OutOfMemoryError,
    exceptions.ReadOnlyError,
    exceptions.TryAgainError,
    exceptions.ClusterError,  # "TTL exhausted", while a slot is between two nodes
    exceptions.MaxConnectionsError,
)
_DENIALS = ("ACL failure in script", "The user executing the script", "NOPERM")


class UnsupportedServer(ImproperlyConfigured, exceptions.ResponseError):
    """The server will never take this command, so IGNORE_EXCEPTIONS does not hide it."""


def is_outage(error: BaseException) -> bool:
    if isinstance(error, exceptions.RedisClusterException):
        cause = error.__cause__
        # Older clients close a connection under another thread as they look for the nodes.
        raced = isinstance(cause, AttributeError | OSError | ValueError)
        return cause is None or raced or is_outage(cause)
    return isinstance(
        error,
        exceptions.ConnectionError | exceptions.TimeoutError | exceptions.ClusterDownError,
    ) and not isinstance(
        error,
        exceptions.AuthenticationError
        | exceptions.AuthorizationError
        | exceptions.MaxConnectionsError,
    )


def is_refusal(error: BaseException) -> bool:
    """The server is up, but cannot take this command now."""
    if isinstance(error, exceptions.MaxConnectionsError):
        return False  # our own pool is full; computing instead would only add to the load
    return isinstance(error, _REFUSAL_TYPES) or (
        isinstance(error, exceptions.ResponseError)
        and any(word in str(error) for word in _REFUSALS)
    )


def is_cross_slot(error: object) -> bool:
    return isinstance(error, exceptions.ClusterCrossSlotError) or (
        isinstance(error, exceptions.ResponseError) and "CROSSSLOT" in str(error)
    )


def is_migrating(error: object) -> bool:
    return isinstance(error, exceptions.TryAgainError | exceptions.ClusterError) and not is_outage(
        error
    )


def explained(error: exceptions.RedisError) -> exceptions.RedisError:
    """A script's error, with its cause if that lies in the set-up."""
    text = str(error)
    if isinstance(error, exceptions.NoPermissionError) or any(word in text for word in _DENIALS):
        cause = (
            "The ACL must allow +@read +@write +@scripting, on your keys and on those that start "
            'with KEY_PREFIX and ":stampede:".'
        )
    elif text.lower().startswith("unknown command"):
        cause = (
            "StampedeCache needs a server that runs Lua scripts. In tests, use "
            "django_stampede.locmem.LocMemStampedeCache in place of fakeredis."
        )
    elif is_cross_slot(error):
        cause = (
            "A key and its lease must share a Cluster slot. Look for stray braces in KEY_PREFIX, "
            "or a hashing policy of the server's own."
        )
        text = "CROSSSLOT"  # which redis-py may have cut off, and `is_cross_slot` looks for
    else:
        return error
    return UnsupportedServer(f"Redis refused a script ({text[:200]}). {cause}")
