"""The store protocols on Redis.

A call takes this path:

1. `store.py` has `RedisStore`. Its methods, most of which stand in `values.py`, `leases.py` and
   `tags.py`, turn the call into commands, or into the Lua that `scripts.py` loads from `lua/`.
   `names.py` names the helper keys that stand beside a value.
2. `sender.py` splits the keys into groups that may share a command, and asks `topology.py` which
   server has each group. `gathering.py` lets several calls share their round trips.
3. `transport.py` carries the command, by blocking or on the event loop. That is the only difference
   between the sync store and the async one.
4. `node.py` is one server. It bounds the commands that are under way, and remembers an outage. It
   takes a connection from `pools.py`, which `options.py` has set up from django-redis' OPTIONS.

`servers.py` holds what the two stores share. That includes two connections which only listen: one
for wake-ups, in `pubsub.py`, and one for the LOCAL tier, in `local.py`. `errors.py` tells a server
in trouble from a mistake in the call.
"""
