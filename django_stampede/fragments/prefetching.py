"""Which fragments are read together: those of one render of one template."""

from typing import Any

from django.template import Context

from django_stampede.conf.pages import Locale, without_ignored
from django_stampede.core.capture import innermost_build
from django_stampede.core.handle import Handle
from django_stampede.core.prefetch import Habits, Prefetch
from django_stampede.runtime.primitives import BoundedDict
from django_stampede.visitor.watch import current_request

_STATE = "stampede.prefetch"
_habits: BoundedDict[Habits] = BoundedDict(1024)
# The names of fragments that have come first of several. A lone one is spared the rest.
_come_first: BoundedDict[bool] = BoundedDict()


def reader_for(handle: Handle, context: Context, name: str, locale: Locale) -> Handle:
    """The handle with which to look this fragment up."""
    layers = context.render_context.dicts
    if len(layers) < 2:
        return handle
    # It lasts for the outermost template's render, also where a Context is used again.
    state: dict[Any, Any] = layers[1]
    build = innermost_build()
    known = state.get(_STATE)
    if known is None:
        state[_STATE] = known = handle, build, name, None
        if not _come_first.get(name):
            return handle
    first_handle, first_build, first_name, reader = known
    # Race: whoever joins a build before its callback starts takes its result. So a build that
    # began during this render must not be made from what was read before it.
    # Test: test_a_callback_does_not_use_it
    if handle is not first_handle or build is not first_build:
        return handle
    if reader is None:
        if not _come_first.get(first_name):
            _come_first.put(first_name, True)
        is_remote = handle.store.last_change is not None
        habits = _habits_of((_url(), context.template_name, first_name, locale))
        reader = Prefetch.on(handle, habits) if is_remote else handle
        state[_STATE] = handle, build, first_name, reader
    return reader


def _habits_of(render: tuple[object, ...]) -> Habits:
    name = str(hash(render))  # visitors choose the URL, and a collision only wastes a read
    habits = _habits.get(name) or Habits()
    _habits.put(name, habits)
    return habits


def _url() -> tuple[object, ...]:
    request = current_request()
    if request is None:
        return ()
    # Past the watch on a page's render, as the page does not depend on this.
    host, query = (dict.get(request.META, key, "") for key in ("HTTP_HOST", "QUERY_STRING"))
    return host, vars(request)["path"], query and without_ignored(query)
