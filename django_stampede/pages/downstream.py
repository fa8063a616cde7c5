"""`browser_ttl`: letting browsers and proxies keep a page, for those whom we would give it to."""

from django.conf import settings
from django.http import HttpResponseBase
from django.utils import timezone
from django.utils.cache import patch_cache_control, patch_vary_headers

from django_stampede.pages.config import DEFAULT_BYPASS_HEADERS, header_name, site_settings
from django_stampede.pages.record import ATTRIBUTE, Page
from django_stampede.pages.visit import Visit
from django_stampede.visitor.attributes import LAZY, describe
from django_stampede.visitor.dependence import is_shared


def allow_caching(visit: Visit, page: Page, response: HttpResponseBase) -> None:
    patch_cache_control(response, max_age=visit.policy.browser_ttl)
    if (headers := _selecting_headers(visit, page)) is None:
        patch_cache_control(response, private=True)
    elif headers:
        patch_vary_headers(response, sorted(map(str.title, headers)))


def _selecting_headers(visit: Visit, page: Page) -> set[str] | None:
    """The request headers that led to this page. None if something else took part."""
    site, request, keyed = site_settings(), visit.request, visit.vary_on_reads
    if site.bypass_if or visit.has_own_arguments or _has_own_locale(visit):
        return None
    headers = set()
    for name in page.vary:
        if not name.startswith(ATTRIBUTE):
            headers.add(name)
        elif describe(vars(request), name[1:]) == LAZY:
            continue  # what it read counts instead
        elif not name.startswith(f"{ATTRIBUTE}_") or name[1:] in vars(request):
            return None  # one with an underscore that the request lacks is the render's own memo
    keys = {*page.audience.headers}
    if site.bypass_headers is not DEFAULT_BYPASS_HEADERS:
        keys.update(site.bypass_headers)
    if keyed:
        read = {key for key in keyed.meta if not is_shared(key)}
        if keyed.attributes or not (read or keyed.cookies):
            return None
        keys |= read
    if (
        page.audience.cookies
        or site.vary_cookies
        or site.bypass_cookies
        or (keyed and keyed.cookies)
    ):
        keys.add("HTTP_COOKIE")
    if not all(key.startswith("HTTP_") for key in keys):
        return None
    return headers.union(map(header_name, keys))


def _has_own_locale(visit: Visit) -> bool:
    """The key holds the language and the time zone, but no Vary says where she chose hers."""
    has_zone = timezone.get_current_timezone() is not timezone.get_default_timezone()
    return has_zone or settings.LANGUAGE_COOKIE_NAME in visit.request.COOKIES
