"""What a Redis error means: an outage, a passing refusal, or a mistake in the set-up.

Outages and refusals are the server's condition, and ON_OUTAGE decides what a call does about them.
A mistake in the set-up would never go away, so it is raised with an explanation.
"""

from django.core.exceptions import ImproperlyConfigured
from redis import exceptions

# All that talking to Redis can raise.
ERRORS = (exceptions.RedisError, exceptions.RedisClusterException, OSError)

# The replies of a server that is up but cannot take a write now. Inside a script's error they come
# as text only.
_REFUSALS = ("OOM ", "MISCONF ", "NOREPLICAS ", "BUSY ", "READONLY ", "TRYAGAIN ", "MASTERDOWN ")
_REFUSAL_TYPES = (
    exceptions.OutOfMemoryError,
    exceptions.ReadOnlyError,
    exceptions.TryAgainError,
    exceptions.ClusterError,  # "TTL exhausted", while a slot is between two nodes
    exceptions.MaxConnectionsError,
)
# How servers of different versions word an ACL's refusal inside a script.
_DENIALS = ("ACL failure in script", "The user executing the script", "NOPERM")


class UnsupportedServer(ImproperlyConfigured, exceptions.ResponseError):
    """The server will never take this command, so IGNORE_EXCEPTIONS does not hide it."""


def is_outage(error: BaseException) -> bool:
    """Whether the server cannot be reached. A wrong password or our own full pool is no outage."""
    if isinstance(error, exceptions.RedisClusterException):
        cause = error.__cause__
        # Older redis-py closes connections that other threads are using while it looks for the
        # nodes. Those threads then fail with one of these.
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
        # Our own pool is full. Falling back to computing would only add to the load.
        return False
    return isinstance(error, _REFUSAL_TYPES) or (
        isinstance(error, exceptions.ResponseError)
        and any(word in str(error) for word in _REFUSALS)
    )


def is_cross_slot(error: object) -> bool:
    """Whether the command was refused because its keys are in several Cluster slots."""
    return isinstance(error, exceptions.ClusterCrossSlotError) or (
        isinstance(error, exceptions.ResponseError) and "CROSSSLOT" in str(error)
    )


def is_migrating(error: object) -> bool:
    """Whether the command was refused because its slot is moving between two Cluster nodes."""
    return isinstance(error, exceptions.TryAgainError | exceptions.ClusterError) and not is_outage(
        error
    )


def explained(error: exceptions.RedisError) -> exceptions.RedisError:
    """An `UnsupportedServer` that names the cause if the set-up is at fault, or else the error."""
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
        # redis-py may have cut this word off, and `is_cross_slot` looks for it.
        text = "CROSSSLOT"
    else:
        return error
    return UnsupportedServer(f"Redis refused a script ({text[:200]}). {cause}")
