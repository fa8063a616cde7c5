"""From the pages that are not shared to a pattern for EXCLUDE_PATHS."""

import re
from itertools import takewhile

from django.http import HttpRequest

from django_stampede.ops.explain.explanation import Explanation, Section
from django_stampede.pages.flags import DECORATED

_TURNED_AWAY = 302, 303, 307, 401, 403
_NOT_UNDER_THE_MIDDLEWARE = "excluded", "exempt", "no-view", "dummy-cache"


def section_of(request: HttpRequest | None, page: Explanation) -> Section | None:
    if request is None or (match := request.resolver_match) is None or hasattr(request, DECORATED):
        return None
    details = {cause.detail for cause in page.causes if cause.effect == "stops"}
    if not details.isdisjoint(_NOT_UNDER_THE_MIDDLEWARE):
        return None
    # Up to the route's first argument. A route that takes any path says nothing about sections.
    pairs = zip(
        request.path_info.split("/")[1:-1], match.route.lstrip("^").split("/"), strict=False
    )
    folder = "".join(f"/{name}" for name, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    mount = request.path.removesuffix(request.path_info)
    has_arguments = match.args or match.kwargs
    prefix = f"{mount}{folder}/" if folder and has_arguments else request.path
    is_refused = page.status in _TURNED_AWAY or not details.isdisjoint(("private", "no-store"))
    return Section(prefix, is_refused)


class Sections:
    """Which parts of a site hold only pages that look like one visitor's."""

    def __init__(self) -> None:
        self._refused: set[str] = set()
        self._doubtful: set[str] = set()
        self._shared: set[str] = set()

    def add(self, page: Explanation) -> None:
        if (section := page.section) is None:
            return
        is_for_guests = any(cause[:2] == ("limits", "credentials") for cause in page.causes)
        if section.is_refused:
            self._refused.add(section.prefix)
        elif page.status == 200:
            is_doubtful = is_for_guests or page.verdict == "not shared"
            (self._doubtful if is_doubtful else self._shared).add(section.prefix)

    def patterns(self) -> list[str]:
        # Until some page is shared, the others may only be held back by the layout they all have.
        refused, doubtful = self._refused, self._doubtful
        personal = refused | doubtful if self._shared else refused - doubtful
        around_shared = {folder for prefix in self._shared for folder in _folders_around(prefix)}
        return _patterns(personal - self._shared - around_shared - {"/"})


def _folders_around(prefix: str) -> list[str]:
    return [prefix[: slash.end()] for slash in re.finditer("/", prefix[:-1])]


def _patterns(prefixes: set[str]) -> list[str]:
    widest = sorted(each for each in prefixes if prefixes.isdisjoint(_folders_around(each)))
    folders = [re.escape(prefix[1:-1]) for prefix in widest if prefix.endswith("/")]
    pages = [re.escape(prefix[1:]) for prefix in widest if not prefix.endswith("/")]
    return [f"^/({'|'.join(names)}){end}" for names, end in ((folders, "/"), (pages, "$")) if names]
