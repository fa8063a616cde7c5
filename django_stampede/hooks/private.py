"""Every private name of Django, asgiref, django-redis and redis-py that we touch.

tests/hooks/test_private.py has a canary for each, so a rename fails a test, not a privacy rule.
"""

import asyncio
import sys
import threading
from collections.abc import Callable
from functools import partial
from socket import socket
from types import CellType, FrameType, ModuleType
from typing import Any, NamedTuple, TextIO

from asgiref.sync import AsyncToSync, SyncToAsync, _restore_context
from django.core.handlers.base import BaseHandler
from django.core.management.base import OutputWrapper
from django.http import HttpRequest, HttpResponseBase
from django.middleware import csrf
from django.utils import timezone
from django.utils.functional import SimpleLazyObject, empty
from django.utils.translation import trans_real

from django_stampede.hooks.locale import LANGUAGE, ZONE, note_locale

# asgiref

restore_context = _restore_context
# The starts of the names of the context variables that hold a caller's executors and connections.
ASGIREF_VARIABLES = (
    "asgiref.", "thread_sensitive_context", "deadlock_context", "async_single_thread_context",
)  # fmt: skip


def is_short_lived(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether async_to_sync made this loop for a single call."""
    return loop in AsyncToSync.loop_thread_executors


def has_sync_caller() -> bool:
    """Whether this task was started by async_to_sync, whose caller may be in a transaction."""
    return getattr(AsyncToSync.executors, "current", None) is not None


def sync_thread_test() -> Callable[[], bool]:
    """Tells later whether the current thread is the one that runs this task's sync_to_async."""
    # The same order of choice as sync_to_async(thread_sensitive=True).
    executor = getattr(AsyncToSync.executors, "current", None)
    context = SyncToAsync.thread_sensitive_context.get(None)
    if executor is None and context is None:
        executor = AsyncToSync.loop_thread_executors.get(
            asyncio.get_running_loop(), SyncToAsync.single_thread_executor
        )
    return partial(_runs_here, executor, context)


def _runs_here(executor: object, context: Any) -> bool:
    executor = executor or SyncToAsync.context_to_thread_executor.get(context)
    threads = getattr(executor, "_work_thread", None), *getattr(executor, "_threads", ())
    return threading.current_thread() in threads


def storage_of_local(local: object) -> Any:
    return object.__getattribute__(local, "_storage")


def thread_local_in(local: object) -> threading.local | None:
    """Where a thread-critical `Local` keeps its attributes."""
    storage = storage_of_local(local)
    return storage if issubclass(type(storage), threading.local) else None


def attributes_of_local(local: object) -> dict[str, object]:
    """Those of a `Local` that is not thread-critical, in this context."""
    held = storage_of_local(local)._data.get(None)
    return getattr(held, "data", held) or {}  # newer versions wrap the dict


# Python


def is_being_imported(module: object) -> bool:
    attributes = object.__getattribute__(module, "__dict__") if type(module) is ModuleType else {}
    return bool(getattr(attributes.get("__spec__"), "_initializing", False))


def contents_of(cell: CellType) -> tuple[object, ...]:
    """Nothing for a variable of a closure that has no value yet."""
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


# Django, and the packages that extend its requests and responses

unmask_csrf_token: Callable[[str], str] = csrf._unmask_cipher_token  # type: ignore[attr-defined]
CSRF_USED = "CSRF_COOKIE_NEEDS_UPDATE"
CSRF_SECRET = "CSRF_COOKIE"
CSRF_CHECKED = "csrf_processing_done"  # an attribute of the request
MESSAGES = "_messages"
# What outer middleware reads from a response: X-Frame-Options, Django's CSP, django-csp.
RESPONSE_ATTRIBUTES = (
    "xframe_options_exempt", "no_append_slash", "_csp_config", "_csp_ro_config", "_csp_exempt",
    "_csp_update", "_csp_replace", "_csp_config_ro", "_csp_exempt_ro", "_csp_update_ro",
    "_csp_replace_ro",
)  # fmt: skip
# Those that a TemplateResponse, or Django REST framework's, has in order to render itself.
RENDERING_ATTRIBUTES = frozenset(
    {"template_name", "context_data", "using", "_request", "_is_rendered", "_post_render_callbacks"}
    | {"data", "exception", "content_type", "accepted_media_type", "_has_been_logged"}
)
# What Django keeps on a request about its body.
REQUEST_ATTRIBUTES = ("_stream", "_read_started", "_body", "_post", "_files", "_post_parse_error")
HOST_MEMO = "_current_scheme_host"
# Memos of the user, messages and the nonce, which have rules of their own.
USER_MEMOS = ("_cached_user", "_acached_user")
COVERED_ATTRIBUTES = (*USER_MEMOS, "_messages", "_csp_nonce")
# django-components leaves these in its output, and resolves them later from this process's memory.
COMPONENT_MARKERS = ("djc-render-id=", "<!-- _RENDERED ")
# It is in the context while django-components renders a body only to find the fills in it.
COMPONENT_FILL_SEARCH = "_DJANGO_COMPONENTS_GEN_FILL"
current_frame = sys._getframe


# A user's hash, and the password itself between `set_password()` and `save()`.
PASSWORD_ATTRIBUTES = frozenset({"password", "_password"})


def has_activated_language() -> bool:
    """False where `get_language` is sure to give the default, which it is slow to find out."""
    note_locale(LANGUAGE)
    return trans_real._active._storage._data.get(None) is not None  # type: ignore[attr-defined]


def has_activated_zone() -> bool:
    note_locale(ZONE)
    return timezone._active._storage._data.get(None) is not None  # type: ignore[attr-defined]


def source_line(frame: FrameType, line: int) -> int:
    """A Jinja2 template's frames have its file's name, but the lines of its compiled code."""
    template = frame.f_globals.get("__jinja_template__")
    return int(template.get_corresponding_lineno(line)) if template else line


def used_nonce(request: HttpRequest) -> str:
    """The request's CSP nonce, Django's or django-csp's, if anything has asked for it."""
    attributes = vars(unwrap_drf_request(request))  # to a watch, this is no read
    return str(attributes.get("_csp_nonce") or "")


def csrf_secret(request: HttpRequest) -> str | None:
    return dict.get(request.META, CSRF_SECRET)  # nor is this


def lazy_nonce(request: HttpRequest) -> object:
    """What gives the request's CSP nonce when it is printed, or None."""
    nonce = getattr(request, "csp_nonce", None)
    return getattr(request, "_csp_nonce", None) if nonce is None else nonce


def is_for_djangos_page_cache(request: HttpRequest) -> bool:
    return bool(vars(request).get("_cache_update_cache"))


def non_atomic_aliases(view: object) -> set[str]:
    return getattr(view, "_non_atomic_requests", set())


def processor_output(context: Any) -> dict[str, object] | None:
    """What the context processors gave, unless the context was made without them."""
    index = getattr(context, "_processors_index", None)
    return None if index is None else context.dicts[index]


def add_processor_output(context: Any, output: dict[str, object]) -> None:
    """As the context's next layer, where `processor_output` finds it."""
    context._processors_index = len(context.dicts)
    context.dicts.append(output)


def message_storage(request: HttpRequest) -> Any:
    return getattr(request, MESSAGES, None)


def has_queued_messages(storage: object) -> bool:
    """Also once they have been shown, which empties the queue."""
    return bool(queued_messages(storage) or getattr(storage, "added_new", False))


def queued_messages(storage: object) -> list[object]:
    return getattr(storage, "_queued_messages", [])


def is_unevaluated(lazy: Any) -> bool:
    return issubclass(type(lazy), SimpleLazyObject) and vars(lazy)["_wrapped"] is empty


def unwrap_lazy(value: Any) -> object:
    """What an evaluated lazy object stands for. To a watch, this is no use of it."""
    return vars(value)["_wrapped"] if issubclass(type(value), SimpleLazyObject) else value


def given_to_lazy(lazy: Any) -> object:
    """The function of an unevaluated lazy object, or the arguments of a lazy string."""
    own = vars(lazy)
    return (own.get("_args"), own.get("_kw")) if "_setupfunc" not in own else own["_setupfunc"]


def evaluate_lazy(lazy: Any) -> object:
    if lazy._wrapped is empty:
        lazy._setup()
    return lazy._wrapped


def module_that_loads(lazy: Any) -> str:
    return getattr(vars(lazy)["_setupfunc"], "__module__", "")


def loaded_users(request: HttpRequest) -> list[object]:
    """The objects that the request's user is known as so far, without loading it."""
    attributes = vars(request)
    found = (attributes.get(name) for name in ("user", *USER_MEMOS))
    return [unwrap_lazy(user) for user in found if user is not None and not is_unevaluated(user)]


def unwrap_drf_request(request: Any) -> Any:
    # Asking Django's own request for it would count as a read by whatever is being built.
    return request if isinstance(request, HttpRequest) else getattr(request, "_request", request)


def header_store(response: HttpResponseBase) -> dict[str, tuple[str, str]]:
    """Its headers, each as a name and a value, by that name in lower case.

    Django checks each header that it is given, and raises inside for each that a response lacks.
    A hit goes past that, with headers that have been checked or are our own.
    """
    return response.headers._store


def own_reason_phrase(response: HttpResponseBase) -> str | None:
    return response._reason_phrase  # type: ignore[attr-defined,no-any-return]


def resource_closers(response: HttpResponseBase) -> list[Callable[[], object]]:
    return response._resource_closers  # type: ignore[attr-defined,no-any-return]


def template_response_hooks(handler: BaseHandler) -> list[Callable[..., Any]]:
    return list(handler._template_response_middleware)  # type: ignore[attr-defined]


def compares_output(ifchanged: Any) -> bool:
    """Whether this `{% ifchanged %}` was given no variables."""
    return not ifchanged._varlist


def is_test_case_block(block: object) -> bool:
    """Whether a TestCase has opened this `atomic()` block."""
    return bool(getattr(block, "_from_testcase", False))


def raw_stream(output: OutputWrapper) -> TextIO:
    return output._out  # type: ignore[no-any-return]


# django-redis and redis-py


class BackendState(NamedTuple):
    """What django-redis' `RedisCache.__init__` made of the settings."""

    client_class: type
    ignores_exceptions: bool
    logs_ignored: bool


class ClientState(NamedTuple):
    """What a django-redis client was made with."""

    urls: list[str]
    options: dict[str, Any]
    serializer: Any
    compressor: object


def backend_state(backend: Any) -> BackendState:
    return BackendState(
        backend._client_cls, backend._ignore_exceptions, backend._log_ignored_exceptions
    )


def client_state(client: Any) -> ClientState:
    return ClientState(
        list(client._server), client._options, client._serializer, client._compressor
    )


def stop_sharing_pools(factory: Any) -> None:
    factory._pools = {}  # django-redis shares pools by URL alone, whatever their options


def send_in_one_piece(connection: Any, size: int) -> None:
    """redis-py splits a pipeline at each value above 6 KB, and each piece wakes the server."""
    connection._buffer_cutoff = size


def socket_of(connection: Any) -> socket:
    return connection._sock  # type: ignore[no-any-return]


def create_pools_under(factory: Any, lock: Callable[[], Any]) -> None:
    """Make this connection factory hold `lock()` while it looks for a pool or creates one."""
    get_or_create = factory.get_or_create_connection_pool

    def one_at_a_time(params: dict[str, Any]) -> Any:
        with lock():
            return get_or_create(params)

    factory.get_or_create_connection_pool = one_at_a_time


def wrap_client(client: Any, decode: Callable[..., Any], reverse_key: Callable[..., Any]) -> None:
    """Replace two methods of this one django-redis client. Each gets the original first."""
    client.decode = partial(decode, client.decode)
    client.reverse_key = partial(reverse_key, client.reverse_key)


def kept_client(backend: Any) -> Any:
    """The client that a django-redis backend has made, or None. Its `close()` looks there."""
    return backend._client


def keep_client(backend: Any, client: Any) -> None:
    backend._client = client
