"""The methods that users call on a cache, whatever its store.

`cache.py` and `locmem.py` subclass `StampedeBackend`, and say which store it has. A call takes this
path:

1. Its method in `api.py` checks the arguments.
2. `base.py` gives it a handle: this process's runtime for the cache, with the sync or the async
   executor.
3. The work is one coroutine for both kinds of caller. `remember`, `flexible` and `remember_many` go
   to the core. `put`, `refresh` and the invalidations go to `writes.py`, Django's own methods to
   `commands.py` and `get_or_set.py`, and locks to `locks.py`.
4. An async method awaits that coroutine. A sync method runs it with `drive()`.

On the way, `plain_keys.py` tells whatever is being built which keys were read, and
`transactions.py` minds the caller's open transaction. The rest of the package finds a backend by
its alias through `aliases.py`.
"""
