"""What the patches announce. To listen, append a function to one of these lists.

They are plain lists, not Django signals, for two reasons. Each request and each query pays for
them. And under ASGI a signal's receivers run in a context of their own, so a context variable
that one sets would not reach the view.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Literal

from django.db.backends.base.base import BaseDatabaseWrapper
from django.http import HttpRequest, HttpResponseBase
from django.template import Context
from django.urls import ResolverMatch

# Does the thing that is being announced. The listener must call it, and return its result.
Proceed = Callable[[], Any]
TransactionStep = Literal["commit", "rollback", "autocommit on", "close"]

# With the outermost layer of a handler's middleware.
middleware_loaded: list[Callable[[object], None]] = []
# Before any middleware has seen the request.
request_started: list[Callable[[HttpRequest], None]] = []
# Before the URL's converters run.
url_resolving: list[Callable[[HttpRequest], None]] = []
# Before any `process_view` can change the arguments from the URL.
url_resolved: list[Callable[[HttpRequest, ResolverMatch], None]] = []
# After all `process_view` methods.
view_starting: list[Callable[[], None]] = []
# After all middleware. The response is None if there is none, as when the client has hung up.
response_leaving: list[Callable[[HttpRequest, HttpResponseBase | None], None]] = []
async_response_leaving: list[Callable[[HttpRequest, HttpResponseBase | None], Awaitable[None]]] = []

# Around each statement, with its connection, the driver's cursor and its SQL.
statement_running: list[Callable[[Proceed, BaseDatabaseWrapper, Any, object], object]] = []
# Around each query of the ORM, with its `queries.OrmQuery`.
query_running: list[Callable[[Proceed, Any], object]] = []
# With the field, if `fields.watch` was called for it.
field_read: list[Callable[[Any], None]] = []
# With a function that gives the models which a search index is asked about.
index_searched: list[Callable[[Callable[[], Any]], None]] = []
# Around a block of psycopg's, such as `pipeline()`, at whose end its statements may be committed.
driver_block: list[Callable[[BaseDatabaseWrapper], AbstractContextManager[None]]] = []
# Around each call that can end a transaction.
transaction_ending: list[Callable[[Proceed, BaseDatabaseWrapper, TransactionStep], None]] = []

# Around `Site.objects.get_current()`, with that manager.
site_wanted: list[Callable[[Proceed, Any], object]] = []

# With the instances that a query is about to give. The listener returns them, or wraps them.
instances_loading: list[Callable[[Iterator[Any]], Iterator[Any]]] = []

# With the masked token, as `get_token` returns it.
csrf_token_made: list[Callable[[str], None]] = []

# With the dotted name of a thread-local's attribute or a context variable, while that is watched.
variable_read: list[Callable[[str], None]] = []

# With the context that Django has made for a template's render, before any processor has run.
context_made: list[Callable[[Context], None]] = []
# With what is assigned to any response's content.
content_set: list[Callable[[object], None]] = []
# When any response is asked for its content.
content_read: list[Callable[[], None]] = []
