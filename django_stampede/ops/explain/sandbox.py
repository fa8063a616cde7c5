"""How an explained request leaves nothing behind: a rollback, and a login that ends with it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, cast

from django.conf import settings
from django.contrib import auth
from django.contrib.sessions.backends.base import SessionBase
from django.core.exceptions import ImproperlyConfigured, ObjectDoesNotExist
from django.db import DatabaseError, connections, transaction
from django.db.models import Model
from django.http import HttpRequest

if TYPE_CHECKING:
    from django.contrib.auth.base_user import BaseUserManager

# Should the process be killed, a session in a cache or a file ends by itself after this long.
SESSION_LIFETIME = 300


class BadUser(Exception):
    """Nobody can be logged in under this name. The message says why."""


@contextmanager
def rolled_back() -> Iterator[None]:
    with ExitStack() as stack:
        for alias in connections:
            try:
                connections[alias].ensure_connection()
            except (DatabaseError, ImproperlyConfigured):
                continue  # what cannot be reached cannot be written either
            stack.enter_context(transaction.atomic(using=alias))
            stack.callback(transaction.set_rollback, True, using=alias)
        yield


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
