"""Makes entries follow the database: a committed write ends whatever was built from its tables.

The *ledger*, in Redis, has a *stamp* for each table, which says when it was last written. An entry
keeps the names of the tables that it read, and the ledger's stamp from before it read them. It is
outdated once one of those tables has a higher stamp.

Each statement takes this path:

1. `listening.py` hears of it from the hooks, and hands it to its connection's `observer.py`.
2. `statements.py` tells from the SQL which of the tables in `schema.py` it reads and writes.
   It uses the small parser in `sql.py`.
3. `catalog.py` adds what the database does by itself, as by triggers. `databases.py` keeps each
   database's catalog, and `vendors.py` reads it.
4. Reads are noted in the open capture. Writes wait in `transactions.py` until they are committed.
5. Each cache's `tracker.py` then stamps those that its `policy.py` does not ignore. While Redis is
   away they wait in `backlog.py`.

Each entry takes this one:

1. Before the build, `tracker.py` takes the ledger's stamp.
2. After it, `recording.py` turns the capture into the `TablesRead` that is stored with the entry.
3. On a hit, `tracker.py` compares that with `mirror.py`, this process's copy of the ledger.

Two steps spare most entries that read a written table:

1. `shapes.py` works out the `marks.py` of each query of the ORM, which say what parts of a table it
   reads or writes. An entry is left alone unless a write has stamped one of its marks.
2. `selects.py` notes each SELECT with a digest of its rows, apart from its `quiet.py` columns. The
   entry keeps those as `probes.py`, and is rechecked by running them again.

`api.py` is for reads and writes that leave no SQL to see, and `sites.py` for the current `Site`.
`copies.py` tells when the catalog or that `Site` must be read again.
"""
