"""Recognising a template engine or loader that Django has made twice.

It makes them on first use, with no lock. Threads that start together each get their own, and go on
rendering with it although only the last is kept.
"""

from operator import attrgetter

from django.template import Engine, Origin

_options_of = attrgetter(
    *("dirs", "app_dirs", "loaders", "file_charset", "libraries", "builtins"),
    *("context_processors", "debug", "string_if_invalid", "autoescape"),
)


def is_same_engine(one: Engine, other: object) -> bool:
    return type(one) is type(other) and _options_of(one) == _options_of(other)


def is_same_origin(one: Origin, other: Origin) -> bool:
    return one == other or (one.name == other.name and _is_same_loader(one.loader, other.loader))


def _is_same_loader(one: object, other: object) -> bool:
    ours, theirs = (dict(getattr(loader, "__dict__", {})) for loader in (one, other))
    if type(one) is not type(other) or not isinstance(engine := ours.pop("engine", None), Engine):
        return False
    return is_same_engine(engine, theirs.pop("engine", None)) and ours == theirs
