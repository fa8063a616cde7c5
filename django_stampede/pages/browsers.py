"""`browser_ttl`: letting browsers and proxies keep a page, for those whom we would give it to."""

import time

from django.conf import settings
from django.http import HttpResponseBase
from django.utils import timezone
from django.utils.cache import patch_cache_control, patch_vary_headers

from django_stampede.conf.pages import DEFAULT_BYPASS_HEADERS, site_settings
from django_stampede.core.entry import Entry
from django_stampede.core.expiry import expiry_in
from django_stampede.hooks.request import header_name
from django_stampede.pages.headers import make_private
from django_stampede.pages.stored import Page
from django_stampede.pages.visit import Visit
from django_stampede.visitor.attributes import describe_now
from django_stampede.visitor.audience import ATTRIBUTE, can_differ
from django_stampede.visitor.inputs import LAZY


def allow_caching(
    visit: Visit, page: Page, response: HttpResponseBase, entry: Entry | None
) -> None:
    left = expiry_in(entry.tags if entry else ()) - time.time()  # infinite without `expires_at()`
    patch_cache_control(response, max_age=int(max(min(visit.policy.browser_ttl, left), 0)))
    headers = selecting_headers(visit, page)
    if headers is None:
        make_private(response)
    elif headers:
        patch_vary_headers(response, sorted(map(str.title, headers)))


def selecting_headers(visit: Visit, page: Page) -> set[str] | None:
    """The request headers that led to this page. None if something else took part."""
    site = site_settings()
    request = visit.request
    if site.bypass_if or visit.has_own_arguments or _has_own_locale(visit):
        return None
    headers = set()
    for name in page.vary:
        if not name.startswith(ATTRIBUTE):
            headers.add(name)
        elif describe_now(request, name[1:]) == LAZY:
            continue  # what it read counts instead
        elif not name.startswith(f"{ATTRIBUTE}_") or "." in name or name[1:] in vars(request):
            return None  # one with an underscore that the request lacks is the render's own memo
    audience = page.audience
    keys = {*audience.headers, *_forwarded_address()}
    if site.bypass_headers is not DEFAULT_BYPASS_HEADERS:
        keys.update(site.bypass_headers)
    has_cookies = bool(audience.cookies or site.vary_cookies or site.bypass_cookies)
    if audience.anonymous_only or audience.session_keys or not audience.allows_messages:
        has_cookies = True
    if visit.vary_on_inputs is not None:
        read = [each for each in visit.vary_on_inputs if can_differ(each)]
        if not read or any(each.kind not in ("header", "cookie") for each in read):
            return None
        keys.update(each.name for each in read if each.kind == "header")
        has_cookies |= any(each.kind == "cookie" for each in read)
    if has_cookies:
        keys.add("HTTP_COOKIE")
    if not all(key.startswith("HTTP_") for key in keys):
        return None
    return headers.union(map(header_name, keys))


def _forwarded_address() -> set[str]:
    """The headers from which Django takes the host or the scheme. A proxy's own key lacks them."""
    is_used = {
        "HTTP_X_FORWARDED_HOST": settings.USE_X_FORWARDED_HOST,
        "HTTP_X_FORWARDED_PORT": settings.USE_X_FORWARDED_PORT,
    }
    keys = {*filter(is_used.get, is_used), *(settings.SECURE_PROXY_SSL_HEADER or ())[:1]}
    # A proxy tells the schemes apart by the usual one. What is no header, it cannot be sent.
    return {key for key in keys if key.startswith("HTTP_")} - {"HTTP_X_FORWARDED_PROTO"}


def _has_own_locale(visit: Visit) -> bool:
    """The key holds the language and the time zone, but no Vary says where a visitor chose them."""
    has_zone = timezone.get_current_timezone() is not timezone.get_default_timezone()
    return has_zone or settings.LANGUAGE_COOKIE_NAME in visit.request.COOKIES
