"""A page's HTTP headers: `Cache-Control`, `Cache-Status` (RFC 9211), and conditional requests."""

import math
from collections.abc import Iterable, Sequence

from django.http import HttpRequest, HttpResponseBase
from django.utils.cache import get_conditional_response
from django.utils.http import parse_http_date_safe

from django_stampede.conf.lifetimes import Lifetime
from django_stampede.hooks import events, private
from django_stampede.pages.flags import STATUS
from django_stampede.visitor.inputs import CONDITIONS

STATUS_HEADER = "Cache-Status"
CACHE_NAME = "stampede"
UNBOUNDED = Lifetime(math.inf, math.inf)
# These would let a proxy keep a response that is one visitor's.
_FOR_PROXIES = "public", "s-maxage", "private"


def parse_list(value: str) -> dict[str, str]:
    """The items of a header such as Cache-Control or Vary, whole, by their names in lower case."""
    items: dict[str, str] = {}
    for item in map(str.strip, value.split(",")):
        if item:
            items.setdefault(item.partition("=")[0].strip().lower(), item)
    return items


def names_in(response: HttpResponseBase, header: str) -> frozenset[str]:
    return frozenset(parse_list(response.get(header, "")))


def cookies_set(response: HttpResponseBase) -> dict[str, str]:
    cookies = {name: morsel.value for name, morsel in response.cookies.items()}
    if response.has_header("Set-Cookie"):
        name, _, value = response["Set-Cookie"].partition(";")[0].partition("=")
        cookies[name.strip()] = value
    return cookies


def make_private(response: HttpResponseBase) -> None:
    directives = parse_list(response.headers.get("Cache-Control", ""))
    kept = [item for name, item in directives.items() if name not in _FOR_PROXIES]
    response.headers["Cache-Control"] = ", ".join((*kept, "private"))


def own_lifetime(headers: Iterable[Sequence[str]], made_at: float) -> Lifetime:
    """The lifetime that a response gives itself (RFC 9111, 4.2.1). It bounds the middleware's."""
    named = {name.lower(): value for name, value in headers}
    items = parse_list(named.get("cache-control", ""))
    directives = {name: item.partition("=")[2] for name, item in items.items()}
    max_age = directives.get("s-maxage", directives.get("max-age"))
    if max_age is not None:
        fresh = _seconds(max_age) - _seconds(named.get("age", ""))
    elif "expires" in named:
        fresh = (parse_http_date_safe(named["expires"]) or 0) - made_at
    else:
        return UNBOUNDED
    fresh = max(fresh, 0)
    return Lifetime(fresh, fresh + _seconds(directives.get("stale-while-revalidate", "")))


def _seconds(text: str) -> float:
    """What is not a number counts as none, which is the safe side."""
    digits = text.strip(' \t"')
    return float(digits) if digits.isascii() and digits.isdigit() else 0


def report_status(request: HttpRequest, response: HttpResponseBase, status: str) -> None:
    setattr(request, STATUS, status)
    text = f"{CACHE_NAME}; {status}"
    earlier = response.headers.get(STATUS_HEADER)
    if earlier:
        others = (item for item in earlier.split(", ") if not item.startswith(f"{CACHE_NAME};"))
        text = ", ".join((*others, text))
    response.headers[STATUS_HEADER] = text


def _restore_status(request: HttpRequest, response: HttpResponseBase | None) -> None:
    """Fallback middleware, for one, replaces the response that had our header."""
    status = vars(request).get(STATUS)
    if status and response is not None and STATUS_HEADER not in response.headers:
        report_status(request, response, status)


async def _restore_status_async(request: HttpRequest, response: HttpResponseBase | None) -> None:
    _restore_status(request, response)


events.response_leaving.append(_restore_status)
events.async_response_leaving.append(_restore_status_async)


def conditional(request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
    """Answer the conditions that the view was not shown, as `@condition` would have."""
    if request.META.keys().isdisjoint(CONDITIONS) or getattr(response, "status_code", 0) != 200:
        return response
    etag = response.get("ETag")
    modified = parse_http_date_safe(response.get("Last-Modified", ""))
    if not (etag or modified):
        return response
    answer = get_conditional_response(request, etag, modified, response)  # type: ignore[arg-type]
    if answer is None or answer is response:
        return response
    private.resource_closers(answer).extend(private.resource_closers(response))
    if answer.status_code == 304:
        _keep_policies(response, answer)
    return answer


def _keep_policies(page: HttpResponseBase, answer: HttpResponseBase) -> None:
    """A 304's headers replace those that the browser has kept, so they must be the page's."""
    own = vars(page)
    vars(answer).update({name: own[name] for name in private.RESPONSE_ATTRIBUTES if name in own})
    for name, value in page.items():
        if not name.lower().startswith("content-") or "security-policy" in name.lower():
            answer.headers.setdefault(name, value)
