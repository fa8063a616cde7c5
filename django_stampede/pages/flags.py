"""Attributes that we set on requests and views. No client can set one."""

# On a view: it has one of our decorators. On a request: such a view has answered it.
DECORATED = "_stampede_decorated"
# On a request: a view with @cache_exempt took part in it.
EXEMPT = "_stampede_exempt"
# On a request, while a view with @cache_flexible is answering it.
HANDLED = "_stampede_handled"
# On a request, while it is being rendered for the cache.
WATCHED = "_stampede_watched"
# On a request: the watch that hears of its reads.
INPUT_WATCH = "_stampede_input_watch"
# On a request: what to call as its response leaves, and None once it has.
TRANSIT = "_stampede_transit"
# On a request: what we put into its response's Cache-Status.
STATUS = "_stampede_status"
# On a request: the arguments from its URL, before any `process_view` could change them.
RESOLVED = "_stampede_resolved"
# On a request: the statistics and the `bypass` event have heard of it.
COUNTED = "_stampede_counted"
# On a request that is a replay. Public, so that other middleware can tell.
REPLAY = "stampede_replay"
# How all of these start. Python's own attributes are no inputs either.
PREFIXES = ("_stampede_", "stampede_", "__")
