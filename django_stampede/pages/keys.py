"""What a page is stored under, and the tags through which a URL reaches all its variants."""

import re
from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote

from django.http import HttpRequest, QueryDict

from django_stampede.conf.pages import site_settings
from django_stampede.core.entry import PATH_TAG_PREFIX
from django_stampede.keying import digest, spell
from django_stampede.pages.config import PagePolicy
from django_stampede.visitor.inputs import active_locale

KEY_PREFIX = "stampede.page."
URL_TAG_PREFIX = "stampede.url."
_LONG_RUNS = re.compile(r"[A-Za-z0-9]{12,}")
_LONGEST_SPELLED_PATH = 200
DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class Address(NamedTuple):
    scheme: str
    host: str
    path: str
    query: str  # sorted by name, without the ignored parameters


@lru_cache(maxsize=1024)
def url_tags(address: Address) -> tuple[str, ...]:
    """One for each way in which `invalidate_url` can name the address."""
    queries = ("", address.query) if address.query else ("",)
    hosts = "", address.host
    exact = (url_tag(host, address.path, query) for query in queries for host in hosts)
    return *exact, path_tag(address.host, address.path)


def path_tag(host: str, path: str) -> str:
    """The one tag that spells its path out, so that a scan can find pages by a prefix.

    A path is cut before what may be a secret, and where it is too long. It then ends in a star.
    """
    tokens = (run.start() for run in _LONG_RUNS.finditer(path) if _is_token(run[0]))
    spelled = quote_path(path[: next(tokens, None)])[:_LONGEST_SPELLED_PATH]
    star = "" if spelled == quote_path(path) else "*"
    return f"{path_tag_prefix(host)}{spelled}{star}"


def path_tag_prefix(host: str) -> str:
    return f"{PATH_TAG_PREFIX}{digest(host)[:8]}."


def quote_path(path: str) -> str:
    return quote(path, errors="replace")


def has_token(address: Address) -> bool:
    """Whether it looks like a one-time link, such as an activation link in a mail."""
    runs = _LONG_RUNS.findall(f"{address.path} {address.query}")
    return any(map(_is_token, runs))


def _is_token(run: str) -> bool:
    return not (run.isalpha() and run[1:].islower())


def url_tag(host: str, path: str, query: str) -> str:
    return f"{URL_TAG_PREFIX}{digest(repr((host, path, query)))}"


def normal_host(scheme: str, host: str) -> str:
    return host.lower().removesuffix(DEFAULT_PORTS.get(scheme, ""))


def keyed_query(params: QueryDict) -> tuple[str, bool]:
    """The query as it stands in a key, and whether parameters were left out."""
    ignored = site_settings().ignore_params.match
    kept = sorted(item for item in params.lists() if not ignored(item[0]))
    return repr(kept) if kept else "", len(kept) < len(params)


def address_of(request: HttpRequest) -> tuple[Address, bool]:
    """A request's address, and whether it has ignored parameters."""
    # Middleware may have added parameters.
    has_query = request.META.get("QUERY_STRING") or vars(request).get("GET")
    query, has_ignored = keyed_query(request.GET) if has_query else ("", False)
    scheme = request.scheme or "http"
    host = normal_host(scheme, request.get_host())
    return Address(scheme, host, public_path(request), query), has_ignored


def public_path(request: HttpRequest) -> str:
    """The path as `reverse()` gives it. Under ASGI, `request.path` can lack the script name."""
    path, script_name = request.path, request.META.get("SCRIPT_NAME")
    return script_name.rstrip("/") + path if script_name and path == request.path_info else path


def page_key(request: HttpRequest, policy: PagePolicy, address: Address, extra: object) -> str:
    site = site_settings()
    parts = address, policy.view, policy.key_prefix, active_locale()
    if site.vary_cookies or extra:
        cookies = [request.COOKIES.get(name) for name in site.vary_cookies]
        return _key_of(*parts, cookies, extra and spell(extra)) + site.key_suffix
    return _plain_key_of(*parts) + site.key_suffix


def _key_of(address: Address, *others: object) -> str:
    return KEY_PREFIX + digest(repr((*address, *others)))


@lru_cache(maxsize=1024, typed=True)
def _plain_key_of(address: Address, *others: Hashable) -> str:
    return _key_of(address, *others, [], {})
