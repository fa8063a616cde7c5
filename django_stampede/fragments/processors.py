"""What a fragment reads of the visitor through the variables of context processors.

The processors ran before the fragment began, perhaps with no watch open. So if a fragment has used
one of their variables, they are run once more, to see what that variable is made from.
"""

import contextvars
from collections.abc import Collection
from typing import Any

from django.http import HttpRequest
from django.template import Context

from django_stampede.core.capture import Capture, open_captures
from django_stampede.hooks import private
from django_stampede.visitor.inputs import Input
from django_stampede.visitor.watch import RequestWatch, watch_of

# Django's processors give these as objects whose each use is seen.
_WATCHED_ANYWAY = frozenset(
    {"request", "user", "perms", "messages", "csrf_token", "csp_nonce", "DEFAULT_MESSAGE_LEVELS"}
)


def note_reads_of_processors(context: Context, request: HttpRequest, used: Collection[str]) -> None:
    """They count as reads by the builds that are open."""
    names = set(used) - _WATCHED_ANYWAY
    if not (names and context.template):
        return
    watch = watch_of(request)
    for processor in context.template.engine.template_context_processors:
        if processor.__module__.startswith("django."):
            continue
        # In a context of its own, so that it counts only if one of its variables was used.
        run = contextvars.copy_context().run
        for kind, name in run(_inputs_behind, names, processor, request, watch):
            watch.note(kind, name)


def _inputs_behind(
    names: set[str], processor: Any, request: HttpRequest, watch: RequestWatch
) -> Collection[Input]:
    capture = Capture("block")
    open_captures.set((capture,))
    with watch.watching(capture, varies_on_url=True) as reads:
        output = processor(request) or {}
        for name in names.intersection(output):
            if private.is_unevaluated(output[name]):
                bool(output[name])
    return reads.inputs if names.intersection(output) else ()
