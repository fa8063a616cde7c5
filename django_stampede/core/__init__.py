"""The algorithm: many callers miss one key together, and its callback runs once.

Values, fragments and pages all come through here. The core knows neither Redis nor Django. It is
given a `Handle` (`handle.py`), which leads to a `Store` (`store.py`), and a `Loader`
(`loaders.py`), which says what to run on a miss. It is written as coroutines, which async callers
await and sync callers run with `drive()`.

A call to `remember()` takes this path. Read the files in this order:

1. `fetch.py` is the way in.
2. `lookup.py` finds the key fresh, stale or missing. `reader.py` reads the entry for it, and checks
   that nothing it was built from has changed. A fresh value is returned, and that is all.
3. `rebuild.py` takes a missing key. One caller in each process leads (`flights.py`), and one of
   those leaders wins the key's lease (`lease.py`). Everybody else waits.
4. `build.py` runs the winner's callback, while a capture (`capture.py`) notes what it does.
   `drafts.py` makes the entry (`entry.py`), which is stored unless the lease was revoked meanwhile.
5. `refresh.py` takes a stale key. The caller gets the old value, and a worker does step 4.

An entry ends with its tags (`tags.py`). A tracked one also ends with the tables that it read
(`tables_read.py`, judged by `tracking/`), and with the cache keys that it read (`keys_read.py`).

A comment that starts with "Race:" names two actors, stands at the code that keeps them apart, and
names the test that fails without that code. docs/architecture.md defines the terms.
"""
