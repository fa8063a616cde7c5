"""The ASGI scope of a replay, for views and middleware that read `request.scope`."""

from collections.abc import Mapping

from django.http.request import HttpHeaders

from django_stampede.visitor.reads import EVERY

# These say nothing of the visitor.
_COPIED = (
    "type", "asgi", "http_version", "scheme", "path", "raw_path", "root_path", "server",
    "extensions",
)  # fmt: skip
# A page that reads any other, such as "state", cannot be refreshed by a replay.
REPLAYED_KEYS = frozenset({*_COPIED, "method", "query_string", "headers", "client", EVERY})


def scope_like(scope: Mapping[str, object], environ: Mapping[str, str]) -> dict[str, object]:
    """`scope` is the visitor's, and `environ` the replay's."""
    headers = HttpHeaders(environ).items()
    return {key: scope[key] for key in _COPIED if key in scope} | {
        "method": "GET",
        "query_string": environ["QUERY_STRING"].encode("latin-1"),
        "headers": [(name.lower().encode(), value.encode("latin-1")) for name, value in headers],
        "client": (environ["REMOTE_ADDR"], 0),
    }
