"""The headers that say what the cache did (RFC 9211), and answers to conditions."""

from django.http import HttpRequest, HttpResponseBase
from django.utils.cache import get_conditional_response
from django.utils.http import parse_http_date_safe

from django_stampede.hooks import private
from django_stampede.pages.flags import STATUS
from django_stampede.visitor.watch import CONDITIONS

HEADER = "Cache-Status"
CACHE_NAME = "stampede"


def report(request: HttpRequest, response: HttpResponseBase, status: str) -> None:
    setattr(request, STATUS, status)
    text = f"{CACHE_NAME}; {status}"
    if earlier := response.headers.get(HEADER):
        others = (item for item in earlier.split(", ") if not item.startswith(f"{CACHE_NAME};"))
        text = ", ".join((*others, text))
    response.headers[HEADER] = text


def conditional(request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
    """Answer the conditions that the view was not shown, as `@condition` would have."""
    if request.META.keys().isdisjoint(CONDITIONS) or getattr(response, "status_code", 0) != 200:
        return response
    etag, modified = response.get("ETag"), parse_http_date_safe(response.get("Last-Modified", ""))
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
