"""Where the engine hands a request over to `explain_cache`, which renders and stores nothing."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal, Protocol

from django.http import HttpRequest

if TYPE_CHECKING:
    from django_stampede.core.handle import Handle
    from django_stampede.core.loaders import Loader
    from django_stampede.holes.fragment import Fragment
    from django_stampede.pages.outcome import Outcome
    from django_stampede.pages.visit import Visit

# All but the first two come with a name.
ReadKind = Literal["user", "session", "meta", "cookie", "attribute", "session-key"]
# Is told of every read as it happens, where the rules need only the first.
OnRead = Callable[[ReadKind, str], None]


class Explainer(Protocol):
    """Takes the place of the cache's lookups and writes, for one request."""

    def renders_despite(self, request: HttpRequest, reason: str) -> bool:
        """The request would go past the cache. True to find the page's other causes as well."""

    async def outcome_of(self, visit: "Visit") -> "Outcome":
        """That of a miss."""

    async def fragment(
        self, handle: "Handle", loader: "Loader", render: Callable[[], str]
    ) -> "Fragment":
        """That of a miss."""


current_explainer: ContextVar[Explainer | None] = ContextVar("stampede.explainer", default=None)
