"""Threads, tasks and waiting: what lets one algorithm serve sync and async callers.

The algorithm is written as coroutines, and `executors.py` decides whether their steps block a
thread or suspend a task. Start there. `primitives.py` has the events and semaphores that both kinds
of caller can wait on.

- A miss builds on its caller's thread or task. `shield.py` keeps the build going if that task is
  cancelled, and `renewer.py` keeps its lease alive.
- A stale hit hands its refresh to the pool in `scheduler.py`. `context.py` carries the caller's
  language, time zone and tenant there.
- `retrying.py` keeps what Redis could not be told, and `pickling.py` makes Django's objects
  store what they seem to.
"""
