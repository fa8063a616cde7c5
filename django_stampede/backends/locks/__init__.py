"""Named locks, on the same Redis key and with the same token rules as redis-py's."""

from django_stampede.backends.locks.awaiting import AsyncLock
from django_stampede.backends.locks.blocking import Lock

__all__ = ["AsyncLock", "Lock"]
