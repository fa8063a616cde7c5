"""What a fragment reads of the visitor through the variables of context processors.

The processors ran before the fragment began, perhaps with no watch open. So if a fragment has used
one of their variables, they are run once more, to see what that variable is made from.
"""

import contextvars
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from django.contrib.auth.context_processors import PermWrapper
from django.http import HttpRequest
from django.template import Context

from django_stampede.core.capture import Capture, open_captures
from django_stampede.hooks import private
from django_stampede.hooks.context import LookUps
from django_stampede.hooks.objects import unwatched
from django_stampede.visitor.inputs import PROCESSORS_GAVE, SESSION, SESSION_IS_MODIFIED, Input
from django_stampede.visitor.watch import watch_of

# These have rules of their own.
_COVERED = frozenset({"request", "csrf_token", "csp_nonce", "DEFAULT_MESSAGE_LEVELS"})
# Django's own tags look for these.
_OF_THE_ENGINE = frozenset({"True", "False", "None", "forloop", "block"})


def remember_what_they_gave(context: Context, request: HttpRequest) -> None:
    """So that a copy which lacked a variable is not served where a processor gives it."""
    output = private.processor_output(context)
    if output is not None:
        vars(request)[PROCESSORS_GAVE] = dict.keys(output)


def note_reads_of_processors(context: Context, request: HttpRequest, looked_up: LookUps) -> None:
    """They count as reads by the builds that are open."""
    processors = context.template.engine.template_context_processors if context.template else ()
    given = dict(private.processor_output(context) or {})
    note_reads_behind(processors, given, request, looked_up)


def note_reads_behind(
    all_processors: Iterable[Callable[[HttpRequest], Any]],
    given: Mapping[str, object],
    request: HttpRequest,
    looked_up: LookUps,
) -> None:
    """The same for any template engine. `given` has the processors' variables."""
    processors = [each for each in all_processors if not each.__module__.startswith("django.")]
    if not processors:
        return
    watch = watch_of(request)
    for name in looked_up.missing - _OF_THE_ENGINE - _COVERED:
        if name.isidentifier() and name[0] != "_":
            watch.note("variable", name)

    names = {n for n in looked_up.found - _COVERED if not _is_watched(given.get(n), request)}
    # The last processor that gives a name wins.
    while names and processors:
        # In a context of its own, so that it counts only if one of its variables was used.
        run = contextvars.copy_context().run
        gave, inputs = run(_inputs_behind, names, processors.pop(), request)
        names -= gave
        for kind, name in inputs if gave else ():
            watch.note(kind, name)


def _is_watched(value: object, request: HttpRequest) -> bool:
    """Whether each use of it is seen, as of Django's `user`, `perms` and `messages`."""
    with unwatched():
        parts = getattr(request, "user", None), private.message_storage(request)
    if type(value) is PermWrapper:
        value = value.user
    return value is not None and id(value) in map(id, (*parts, *private.loaded_users(request)))


def _inputs_behind(
    names: set[str], processor: Callable[[HttpRequest], Any], request: HttpRequest
) -> tuple[set[str], Collection[Input]]:
    """Which of the names the processor gives, and what it reads."""
    capture = Capture("block")
    open_captures.set((capture,))
    with _effects_undone(request), watch_of(request).watching(capture, varies_on_url=True) as reads:
        output = processor(request) or {}
        gave = names.intersection(output)
        for name in gave:
            if private.is_unevaluated(output[name]):
                bool(output[name])
    inputs = set(reads.inputs)
    # Its first run may have taken the key out of the session, in this request or in a later one.
    if any(each.kind == "session-key" for each in inputs):
        inputs.add(SESSION_IS_MODIFIED)
        if _changed_session(request) is not None:
            inputs.add(SESSION)
    return gave, inputs


def _changed_session(request: HttpRequest) -> Any:
    session = vars(request).get("session")
    with unwatched():
        return session if getattr(session, "modified", False) else None


@contextmanager
def _effects_undone(request: HttpRequest) -> Iterator[None]:
    """A processor that counts in the session, or adds a message, has done so already."""
    session = _changed_session(request)
    with unwatched():
        data = None if session is None else deepcopy(dict(session.items()))
        queue = private.queued_messages(private.message_storage(request))
        length = len(queue)
    try:
        yield
    finally:
        del queue[length:]
        with unwatched():
            if data is not None and data != dict(session.items()):
                session.clear()
                session.update(data)
