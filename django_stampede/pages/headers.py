"""A page's HTTP headers: `Cache-Control`, `Cache-Status` (RFC 9211), and conditional requests."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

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
# So would these, whatever Cache-Control says, and the likes of CDN-Cache-Control (RFC 9213).
_PROXY_HEADERS = frozenset({"surrogate-control", "edge-control", "x-accel-expires"})
# These are true of one exact body (RFC 9110, 9421 and 9530).
_BODY_HEADERS = frozenset(
    {"etag", "last-modified", "content-length", "content-md5", "digest", "content-digest"}
    | {"repr-digest", "unencoded-digest", "signature", "signature-input"}
)
_AGAINST_STALE = ("must-revalidate", "proxy-revalidate")  # RFC 9111, 4.2.4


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


def _is_for_proxies(name: str) -> bool:
    return name.lower() in _PROXY_HEADERS or name.lower().endswith("-cache-control")


@lru_cache(maxsize=256)
def is_untrue_once_filled(name: str) -> bool:
    """Whether a header describes the shared part alone, or lets a proxy keep the whole."""
    return name.lower() in _BODY_HEADERS or _is_for_proxies(name)


def make_private(response: HttpResponseBase) -> None:
    for header in list(filter(_is_for_proxies, response.headers)):
        del response.headers[header]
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


def directive_against_stale(headers: Iterable[Sequence[str]]) -> str:
    """The directive by which a response must not be served stale, if it has one."""
    for name, value in headers:
        if name.lower() == "cache-control":
            return next((each for each in _AGAINST_STALE if each in parse_list(value)), "")
    return ""


def own_age(headers: Iterable[Sequence[str]]) -> int:
    """The age that a response had already, as one that the view fetched from elsewhere may."""
    for name, value in headers:
        if len(name) == 3 and name.lower() == "age":
            return int(min(_seconds(value), 2**31))  # RFC 9111, 1.2.2
    return 0


def _seconds(text: str) -> float:
    """What is not a number counts as none, which is the safe side."""
    digits = text.strip(' \t"')
    return float(digits) if digits.isascii() and digits.isdigit() else 0


def report_status(request: HttpRequest, response: HttpResponseBase, status: str) -> None:
    setattr(request, STATUS, status)
    text = f"{CACHE_NAME}; {status}"
    earlier = status_in(response)
    if earlier:
        others = (item for item in earlier.split(", ") if not item.startswith(f"{CACHE_NAME};"))
        text = ", ".join((*others, text))
    private.header_store(response)["cache-status"] = STATUS_HEADER, text


def status_in(response: HttpResponseBase) -> str:
    return private.header_store(response).get("cache-status", ("", ""))[1]


def _finish(request: HttpRequest, response: HttpResponseBase | None) -> None:
    """Mend what the outer layers have done to our headers."""
    status = vars(request).get(STATUS)
    if not status or response is None:
        return
    if not status_in(response):  # fallback middleware has replaced the response
        report_status(request, response, status)
    # CommonMiddleware gives a 304 the length 0, but only the page's is allowed (RFC 9110, 8.6).
    if response.status_code == 304 and response.headers.get("Content-Length") == "0":
        del response.headers["Content-Length"]


async def _finish_async(request: HttpRequest, response: HttpResponseBase | None) -> None:
    _finish(request, response)


events.response_leaving.append(_finish)
events.async_response_leaving.append(_finish_async)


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
        lower = name.lower()
        # Without the page's own language, LocaleMiddleware would put in the request's.
        is_kept = lower == "content-language" or "security-policy" in lower
        if is_kept or not lower.startswith("content-"):
            answer.headers.setdefault(name, value)
