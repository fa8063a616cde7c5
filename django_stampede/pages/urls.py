"""From a URL that someone names to the tags of its pages, in each of the site's languages."""

from urllib.parse import unquote, urlsplit

from django.conf import settings
from django.conf.urls.i18n import is_language_prefix_patterns_used
from django.http import QueryDict
from django.urls import get_script_prefix, get_urlconf, is_valid_path, translate_url
from django.utils import translation
from django.utils.encoding import escape_uri_path

from django_stampede.pages.keys import DEFAULT_PORTS, keyed_query, normal_host, url_tag


def tags_for_url(url: str) -> list[str]:
    """One for each language in which it has a path."""
    url = str(url)  # it may be from reverse_lazy()
    parts = urlsplit(url.strip())
    is_url_or_path = parts.netloc or parts.path.startswith("/")
    if not is_url_or_path or parts.scheme not in ("", *DEFAULT_PORTS):
        raise ValueError(
            f'{url!r} is neither a URL, such as "https://shop.example/news/", nor a path that '
            'starts with "/".'
        )
    host = normal_host(parts.scheme, parts.netloc).encode("idna").decode()
    query = keyed_query(QueryDict(parts.query))[0]
    paths = paths_in_all_languages(unquote(parts.path) or "/")
    return [url_tag(host, path, query) for path in paths]


def paths_in_all_languages(path: str) -> set[str]:
    """`path` is decoded. A path too many only costs a render."""
    urlconf = get_urlconf() or getattr(settings, "ROOT_URLCONF", None)
    if not (settings.USE_I18N and urlconf):
        return {path}
    mount = (settings.FORCE_SCRIPT_NAME or get_script_prefix()).rstrip("/")
    mount = mount if path.startswith(f"{mount}/") else ""
    inner, codes = path.removeprefix(mount), [code for code, _ in settings.LANGUAGES]
    has_prefixes, has_default_prefix = is_language_prefix_patterns_used(urlconf)
    found, own = {inner}, translation.get_language_from_path(inner) if has_prefixes else None
    if has_prefixes:
        rest = "/" + inner[1:].partition("/")[2] if own else inner
        found.update(f"/{code}{rest}" for code in codes)
        if not has_default_prefix:
            found.add(rest)
    # Django's default list has a hundred languages, and each would build a URL table.
    if settings.is_overridden("LANGUAGES") and len(codes) > 1:
        found |= _translated(inner, [own] if own else codes, codes)
    return {mount + each for each in found}


def _translated(path: str, candidates: list[str], codes: list[str]) -> set[str]:
    """For patterns whose own words are translated."""
    prefix = get_script_prefix().rstrip("/")
    for candidate in candidates:
        with translation.override(candidate):
            if is_valid_path(path):
                urls = (translate_url(escape_uri_path(path), code) for code in codes)
                return {unquote(url).removeprefix(prefix) for url in urls}
    return set()
