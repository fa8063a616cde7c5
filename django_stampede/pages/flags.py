"""Attributes that we set on requests and views. No client can set one."""

# On a view: it has one of our decorators. On a request: such a view has answered it.
DECORATED = "_stampede_decorated"
# On a request: a view with @cache_exempt took part in it.
EXEMPT = "_stampede_exempt"
# On a request, while a view with @cache_flexible is answering it.
HANDLED = "_stampede_handled"
# On a request, while it is being rendered for the cache.
WATCHED = "_stampede_watched"
# On a request: what we put into its response's Cache-Status.
STATUS = "_stampede_status"
# On a request: the statistics and the `bypass` event have heard of it.
COUNTED = "_stampede_counted"
# On a replay: what became of it, for its sender.
OUTCOME = "_stampede_outcome"
# On a stored page's response: the language that its view left active.
LANGUAGE = "_stampede_language"
