"""From a URL that someone names to the tags of its pages, in each of the site's languages."""

from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from django.conf import settings
from django.conf.urls.i18n import is_language_prefix_patterns_used
from django.http import QueryDict
from django.urls import get_script_prefix, get_urlconf, is_valid_path, translate_url
from django.utils import translation
from django.utils.encoding import escape_uri_path

from django_stampede.core.entry import PATH_TAG_PREFIX
from django_stampede.core.store import TagFilter
from django_stampede.pages import keys


class UrlPattern(NamedTuple):
    """The pages that a URL names. No host is every host, and no query every query."""

    host: str
    path: str  # decoded, and without its star
    paths: frozenset[str]  # that, in each language, and with the slash that Django would append
    query: str
    is_prefix: bool

    def tags(self) -> dict[str, str]:
        """For a URL with no star: its tags, each with its path."""
        return {keys.url_tag(self.host, path, self.query): path for path in sorted(self.paths)}

    @property
    def path_tag_prefix(self) -> str:
        return keys.path_tag_prefix(self.host) if self.host else PATH_TAG_PREFIX

    def path_filter(self) -> TagFilter:
        """For a URL with a star: a test of whether a `keys.path_tag` may be one of its pages'."""
        starts = tuple(map(keys.quote_path, self.paths))

        def matches(tag: str) -> bool:
            spelled = tag.removeprefix(PATH_TAG_PREFIX).partition(".")[2]
            if spelled.startswith(starts):
                return True
            # What was cut off may be the rest of the prefix.
            return spelled.endswith("*") and any(s.startswith(spelled[:-1]) for s in starts)

        return matches


def parse_pattern(url: str) -> UrlPattern:
    url = str(url)  # it may be from reverse_lazy()
    parts = urlsplit(url.strip())
    is_url_or_path = parts.netloc or parts.path.startswith("/")
    if not is_url_or_path or parts.scheme not in ("", *keys.DEFAULT_PORTS):
        raise ValueError(
            f'{url!r} is neither a URL, such as "https://shop.example/news/", nor a path that '
            'starts with "/".'
        )
    if "*" in parts.netloc:
        raise ValueError(f'{url!r} has a star in its host. A star can only end a path: "/blog/*".')
    host = keys.normal_host(parts.scheme, parts.netloc).encode("idna").decode()
    query = keys.keyed_query(QueryDict(parts.query))[0]
    is_prefix = parts.path.endswith("*") and not parts.query
    path = unquote(parts.path[:-1] if is_prefix else parts.path) or "/"
    paths = paths_in_all_languages(path)
    if settings.APPEND_SLASH and not (is_prefix or path.endswith("/") or is_route(path)):
        paths |= paths_in_all_languages(f"{path}/")
    return UrlPattern(host, path, frozenset(paths), query, is_prefix)


def is_route(path: str) -> bool:
    """Whether the URLconf has a view for this decoded path, in the language that it names."""
    if not _urlconf():
        return False
    inner = path.removeprefix(_mount_of(path))
    language = translation.get_language_from_path(inner) or settings.LANGUAGE_CODE
    with translation.override(language):
        return bool(is_valid_path(inner, _urlconf()))


def _urlconf() -> str | None:
    return get_urlconf() or getattr(settings, "ROOT_URLCONF", None)


def _mount_of(path: str) -> str:
    """The script name, if the path starts with it."""
    mount = (settings.FORCE_SCRIPT_NAME or get_script_prefix()).rstrip("/")
    return mount if path.startswith(f"{mount}/") else ""


def paths_in_all_languages(path: str) -> set[str]:
    """`path` is decoded. A path too many only costs a render."""
    urlconf = _urlconf()
    if not (settings.USE_I18N and urlconf):
        return {path}
    mount = _mount_of(path)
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
