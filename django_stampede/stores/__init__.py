"""Where entries, leases, permits, tags and locks are kept.

The core knows storage only as the protocols in `core/store.py`. This package implements them:

- `redis/` on Redis, for `StampedeCache`.
- `memory/` in this process, for `LocMemStampedeCache`.
- `outage.py` on top of the memory store, for a process that cannot reach Redis.

A backend makes its stores once in each process. The core then calls them with full storage keys and
with bytes: a store never sees a Python value.
"""
