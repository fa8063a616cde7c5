"""Seeing each node, look-up and context processor of one template's render.

Only `Node.render_annotated` is patched for all renders. The rest is seen through a subclass that
the watched render's contexts are given.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import SimpleNamespace
from typing import Any, NoReturn, Protocol

from django.http import HttpResponse
from django.template import Context, Node, Template
from django.template.backends import django as backend

from django_stampede.hooks import events
from django_stampede.hooks.patching import Patch

Processor = Callable[[Any], Any]
_WATCHER = "_stampede_watcher"
_Render = Callable[[Node, Context], str]


class TemplateWatcher(Protocol):
    """Is told of one render, with all that it extends, includes and renders by other means."""

    def processors(self, template: Template) -> Sequence[Processor]:
        """Those to run in place of the engine's."""

    def begin(self, context: Context) -> None:
        """The processors have run."""

    def end(self) -> None: ...

    def enter(self, node: Node, context: Context) -> str | bool:
        """Text to put in the node's place, or else whether to call `leave` once it has run."""

    def leave(self, text: str | None) -> bool:
        """`text` is None if the node has raised. True if no other node is around it."""

    def looked_up(self, layers: Sequence[Any], name: object) -> None: ...


class StopRender(BaseException):
    """Ends a watched render, whose output is then of no use. No tag swallows it."""


_watcher: ContextVar[TemplateWatcher | None] = ContextVar("stampede.template", default=None)


def _render_annotated(original: _Render) -> _Render:
    get_watcher = _watcher.get
    is_djangos = original.__code__.co_qualname == "Node.render_annotated"

    def render_annotated(self: Node, context: Context) -> str:
        # Each node of each template comes here. Calling the original would cost it a second call.
        if is_djangos and get_watcher() is None:
            try:
                return self.render(context)
            except Exception as error:
                if context.template.engine.debug:  # type: ignore[union-attr]
                    vars(error).setdefault("_culprit_node", self)
                    original(_Failed(error), context)
                raise

        watcher = get_watcher()
        answer = watcher is not None and watcher.enter(self, context)
        if watcher is None or answer is False:
            return original(self, context)
        if answer is not True:
            return answer
        try:
            text = original(self, context)
        except StopRender:
            if watcher.leave(None):
                return ""
            raise
        except BaseException:
            watcher.leave(None)
            raise
        watcher.leave(text)
        return text

    return render_annotated


class _Failed(Node):
    """Raises an error again, for Django to add its template's lines to it."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def render(self, context: Context) -> NoReturn:
        raise self._error


def _make_context(original: Callable[..., Context]) -> Callable[..., Context]:
    def make_context(*args: object, **kwargs: object) -> Context:
        context = original(*args, **kwargs)
        for listener in tuple(events.context_made):
            listener(context)
        return context

    return make_context


def _content(original: Any) -> property:
    def set_content(response: HttpResponse, value: object) -> None:
        for listener in tuple(events.content_set):
            listener(value)
        original.fset(response, value)

    def get_content(response: HttpResponse) -> object:
        for listener in tuple(events.content_read):
            listener()
        return original.fget(response)

    return property(get_content, set_content)


PATCHES = (
    Patch(Node, "render_annotated", _render_annotated),
    Patch(backend, "make_context", _make_context),
    Patch(HttpResponse, "content", _content),
)


def watch_render(context: Context, watcher: TemplateWatcher) -> None:
    """For a new `RequestContext`. The watcher hears of the next render with it."""
    watch_lookups(context)
    vars(context)[_WATCHER] = watcher


def watch_lookups(context: Context) -> None:
    if not hasattr(type(context), "stampede_is_watched"):
        context.__class__ = _watched_context(type(context))


def _announcing(base: type, *, has_layers: bool) -> dict[str, object]:
    def announcing(method: Any) -> object:
        def look_up(self: Any, key: object, *args: object, **kwargs: object) -> object:
            watcher = _watcher.get()
            if watcher is not None:
                watcher.looked_up(self.dicts if has_layers else (self,), key)
            return method(self, key, *args, **kwargs)

        return look_up

    names = "__getitem__", "__contains__", "get"
    return {name: announcing(getattr(base, name)) for name in names}


# What `Context.flatten()` gives. Making it is no use of a variable, but a look-up in it is.
_FlatContext = type(
    "dict",
    (dict,),
    _announcing(dict, has_layers=False) | {"__reduce__": lambda flat: (dict, (dict(flat),))},
)


@cache
def _watched_context(base: Any) -> type:
    def flatten(context: Context) -> object:
        flat = base.flatten(context)
        return _FlatContext(flat) if type(flat) is dict and _watcher.get() else flat

    @contextmanager
    def bind_template(context: Context, template: Template) -> Iterator[None]:
        watcher: TemplateWatcher | None = vars(context).pop(_WATCHER, None)
        if watcher is None:
            with base.bind_template(context, template):
                yield
            return
        # Django asks the template for nothing but its engine's processors.
        engine = SimpleNamespace(template_context_processors=tuple(watcher.processors(template)))
        with base.bind_template(context, SimpleNamespace(engine=engine)):
            context.template = template
            watcher.begin(context)
            token = _watcher.set(watcher)
            try:
                yield
            finally:
                _watcher.reset(token)
                watcher.end()

    members = _announcing(base, has_layers=True)
    members |= {"flatten": flatten, "bind_template": bind_template, "stampede_is_watched": True}
    return type(base.__name__, (base,), members)
