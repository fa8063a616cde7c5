"""The errors that a caller of the cache may want to catch."""

from redis.exceptions import LockError


class StampedeError(Exception):
    """The base of every error that django-stampede defines."""


class WaitTimeout(StampedeError):
    """Another caller was still rebuilding the key when `wait` ran out."""


class LockTimeout(StampedeError, LockError):
    """The lock was still held when the wait for it ran out."""


class RebuildFailed(StampedeError):
    """The callback raised less than `error_ttl` ago, so it was not run again."""


class RecursiveRebuild(StampedeError):
    """A callback asked for the key that it is building."""
