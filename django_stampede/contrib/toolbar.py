"""A django-debug-toolbar panel. Needs the `toolbar` extra."""

from contextvars import ContextVar
from typing import Any

from debug_toolbar.panels import Panel
from django.http import HttpRequest, HttpResponseBase
from django.template.loader import render_to_string

from django_stampede.ops.explain.panel import Asked, asked_by, panel_context
from django_stampede.pages.headers import STATUS_HEADER
from django_stampede.signals import CacheEvent, cache_event

MAX_ROWS = 1000
# Named so that a background refresh does not inherit it.
_rows: ContextVar[list[dict[str, Any]] | None] = ContextVar("stampede.toolbar", default=None)


def _record(sender: object, event: CacheEvent, **kwargs: object) -> None:
    if (rows := _rows.get()) is not None and len(rows) < MAX_ROWS:
        rows.append(
            {
                "alias": event.alias,
                "key": str(event.key or ""),
                "state": f"{event.kind} ({event.reason})" if event.reason else event.kind,
                "age": event.age,
                "wait": event.duration * 1000,
                "error": repr(event.error) if event.error else "",
            }
        )


class StampedePanel(Panel):  # type: ignore[misc]
    title = "Stampede"
    template = "stampede/panel.html"
    is_async = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._calls: list[dict[str, Any]] = []

    @property
    def nav_subtitle(self) -> str:
        calls = self.get_stats().get("calls", [])
        return f"{len(calls)} events in {sum(call['wait'] for call in calls):.1f} ms"

    def enable_instrumentation(self) -> None:
        cache_event.connect(_record)
        _rows.set(self._calls)

    def disable_instrumentation(self) -> None:
        _rows.set(None)

    def generate_stats(self, request: HttpRequest, response: HttpResponseBase) -> None:
        said = response.get(STATUS_HEADER, "")
        self.record_stats({"calls": self._calls, "status": said, "asked": asked_by(request)})

    @property
    def content(self) -> str:
        """The page is rendered again only now, when someone has opened the panel."""
        stats = self.get_stats()
        explained = panel_context(Asked(*asked)) if (asked := stats.get("asked")) else {}
        return render_to_string(self.template, {**stats, **explained})
