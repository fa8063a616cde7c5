"""How a request that an operator's command makes up leaves nothing behind.

Its transaction is rolled back, nothing is cached from the rows that it wrote, and its login ends
with it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from importlib import import_module
from typing import TYPE_CHECKING, Any, cast

from asgiref.sync import iscoroutinefunction
from django.conf import settings
from django.contrib import auth
from django.contrib.sessions.backends.base import SessionBase
from django.core.cache import caches
from django.core.exceptions import ImproperlyConfigured, ObjectDoesNotExist
from django.db import DatabaseError, connections, transaction
from django.db.models import Model
from django.http import HttpRequest

from django_stampede.core.build import store_vetoes
from django_stampede.tracking.statements import classify

if TYPE_CHECKING:
    from django.contrib.auth.base_user import BaseUserManager

# Should the process be killed, a session in a cache or a file ends by itself after this long.
SESSION_LIFETIME = 300
# The cache methods that store what they are given, with what each returns when it succeeds.
_PLAIN_WRITES: dict[str, object] = {"set": True, "add": True, "set_many": [], "put": None}
_SESSION_KEYS = "django.contrib.sessions."


class BadUser(Exception):
    """Nobody can be logged in under this name. The message says why."""


@contextmanager
def rolled_back(aliases: Iterable[str] = connections) -> Iterator[None]:
    with ExitStack() as stack:
        for alias in aliases:
            try:
                connections[alias].ensure_connection()
            except (DatabaseError, ImproperlyConfigured):
                continue  # what cannot be reached cannot be written either
            stack.enter_context(transaction.atomic(using=alias))
            stack.callback(transaction.set_rollback, True, using=alias)
        yield


class QueryLog:
    """A wrapper for `connection.execute_wrapper()`."""

    def __init__(self) -> None:
        self.count = 0
        self.has_written = False

    def __call__(self, execute: Callable[..., Any], sql: object, *args: Any) -> Any:
        *_, context = args
        statements = classify(str(sql), context["connection"].vendor)
        self.count += any(each.writes or not each.control for each in statements)
        self.has_written |= any(statement.writes for statement in statements)
        return execute(sql, *args)


@contextmanager
def guarding_caches() -> Iterator[QueryLog]:
    """From the block's first database write on, nothing is cached: it may show the new rows."""
    queries = QueryLog()

    def has_written() -> bool:
        return queries.has_written

    with ExitStack() as stack:
        for connection in connections.all():
            stack.enter_context(connection.execute_wrapper(queries))
        for alias in caches:
            with suppress(ImproperlyConfigured):  # a cache that cannot be made stores nothing
                stack.callback(caches.__setitem__, alias, caches[alias])
                caches[alias] = _guarded(caches.create_connection(alias), queries)
        store_vetoes.append(has_written)
        stack.callback(store_vetoes.remove, has_written)
        yield queries


def _guarded(backend: Any, queries: QueryLog) -> Any:
    """`backend` is an instance of the block's own, so no other code sees it change."""

    def guard(method: Callable[..., Any], success: object) -> Callable[..., Any]:
        def is_dropped(key: object = "", *args: object, **kwargs: object) -> bool:
            # A session must be found again, and is deleted when the request is over.
            return queries.has_written and not str(key).startswith(_SESSION_KEYS)

        def write(*args: object, **kwargs: object) -> object:
            return success if is_dropped(*args, **kwargs) else method(*args, **kwargs)

        async def awrite(*args: object, **kwargs: object) -> object:
            return success if is_dropped(*args, **kwargs) else await method(*args, **kwargs)

        return wraps(method)(awrite if iscoroutinefunction(method) else write)

    for name, success in _PLAIN_WRITES.items():
        for twin in (name, f"a{name}"):
            if hasattr(backend, twin):
                setattr(backend, twin, guard(getattr(backend, twin), success))
    return backend


def with_cookies(environ: Mapping[str, Any], cookies: Mapping[str, str]) -> dict[str, Any]:
    header = "; ".join(f"{name}={value}" for name, value in cookies.items())
    return {**environ, "stampede.cookies": cookies} | ({"HTTP_COOKIE": header} if header else {})


def user_named(name: str) -> Model:
    try:
        users = cast("BaseUserManager[Model]", auth.get_user_model()._default_manager)
        return users.get_by_natural_key(name)
    except ObjectDoesNotExist:
        raise BadUser(f"There is no user {name!r}.") from None
    except (ImproperlyConfigured, LookupError):
        raise BadUser("This site has no users: django.contrib.auth is not installed.") from None


def login_of(user: Model) -> dict[str, str]:
    """What a session holds for this user. `login()` itself would set `last_login`."""
    for path in settings.AUTHENTICATION_BACKENDS:
        load = getattr(auth.load_backend(path), "get_user", None)
        if load and load(user.pk):
            return {
                auth.SESSION_KEY: user._meta.pk.value_to_string(user),
                auth.BACKEND_SESSION_KEY: path,
                auth.HASH_SESSION_KEY: getattr(user, "get_session_auth_hash", str)(),
            }
    raise BadUser(f"No authentication backend lets {str(user)!r} in. Is the account inactive?")


def start_session(login: dict[str, str]) -> str:
    """Gives the value of its cookie."""
    session = session_store()()
    session.update(login)
    session.set_expiry(SESSION_LIFETIME)
    session.save()
    return str(session.session_key)


def check_login(request: HttpRequest) -> None:
    """Or a guest's page would pass for the user's."""
    if auth.SESSION_KEY not in getattr(request, "session", ()):
        raise BadUser(
            "The user was not logged in. That needs SessionMiddleware, sessions that are read "
            "from the database they are written to, and a view that does not log out."
        )


def end_session(key: str) -> None:
    session_store()().delete(key)


def session_store() -> type[SessionBase]:
    store: type[SessionBase] = import_module(settings.SESSION_ENGINE).SessionStore
    return store
