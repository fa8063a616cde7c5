"""The store protocols in this process's memory.

A call goes to `MemoryStore` in `store.py`, takes its lock, and returns without ever suspending. So
the same object serves sync and async callers. `bookkeeping.py` has the parts that belong to the
whole cache rather than to a key: permits, the ledger and the statistics.
"""
