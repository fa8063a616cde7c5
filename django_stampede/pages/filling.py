"""Holes in a page: taking them out of its shared render, and filling them in each response."""

import gzip
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.middleware.csrf import CsrfViewMiddleware
from django.middleware.gzip import GZipMiddleware
from django.utils.text import compress_string

from django_stampede.holes.collector import HoleCollector, open_collectors
from django_stampede.holes.filling import Filling
from django_stampede.holes.markers import refuse_kept_markers
from django_stampede.holes.scope import Scope
from django_stampede.holes.stored import CannotFill, Holes, splice
from django_stampede.holes.tokens import Tokens
from django_stampede.hooks import private
from django_stampede.hooks.private import CSRF_SECRET, CSRF_USED
from django_stampede.pages.headers import is_untrue_once_filled, make_private
from django_stampede.runtime.executors import Executor
from django_stampede.visitor import advice

Texts = Sequence[tuple[int, str]]  # each hole's, with its offset
# Hits can share the result, as each decodes the arguments anew.
_parse_short = lru_cache(maxsize=256)(Holes.loads)
_LONGEST_KEPT = 16384
_ASCII = "0x<i> &\"'\n"
_LOST = (
    "was rendered by render(), but its view answered with something else. If the view kept that "
    "output, as for a mail, it holds a marker in place of the block. Use render_to_string()."
)


async def cut_holes(
    executor: Executor, response: HttpResponseBase, collector: HoleCollector, tokens: Tokens
) -> Holes:
    """After a render. It leaves the response with the shared part as its content."""
    markers = collector.markers
    status = response.status_code
    cuts_tokens = status == 200
    text = _text_of(response, unzip=bool(markers) or (cuts_tokens and tokens.were_used))
    charset = response.charset if markers else ""
    if markers and not _extends_ascii(charset):
        # As in UTF-16, no marker can be found in those bytes. So the shared part is kept as UTF-8.
        text = text.encode("latin-1").decode(charset).encode().decode("latin-1")
    whole = markers.scrub(text) if status >= 500 else text
    # A view may render a page and then answer with a redirect or an error instead.
    shared, places = markers.cut(whole, may_be_lost=status != 200)
    for location in markers.lost if status < 500 else ():
        advice.warn_once(f"lost {location}", f"{{% nocache %}} in {location} {_LOST}")
    if cuts_tokens:
        shared, places = tokens.cut(shared, places)
    if places or whole != text:
        assert isinstance(response, HttpResponse)
        response.content = shared.encode("latin-1")
    if places:
        _drop_untrue_headers(response)
    if status >= 500:
        collector.calls.clear()
    if not (places or collector.calls):
        return Holes()

    finish = partial(collector.finish, places, may_be_stored=status < 400)
    holes = await executor.call(finish) if collector.rows else finish()
    return holes._replace(charset=charset)


@lru_cache(maxsize=32)
def _extends_ascii(charset: str) -> bool:
    return _ASCII.encode(charset) == _ASCII.encode()


def _drop_untrue_headers(response: HttpResponseBase) -> None:
    for name in list(filter(is_untrue_once_filled, response.headers)):
        del response.headers[name]


def filling_for(request: HttpRequest, stored: str) -> Filling:
    parse = _parse_short if len(stored) <= _LONGEST_KEPT else Holes.loads
    return Filling(parse(stored), Scope(request))


def _is_zipped(response: HttpResponseBase) -> bool:
    return response.headers.get("Content-Encoding") == "gzip"


def _text_of(response: Any, *, unzip: bool) -> str:
    content: bytes = b"" if response.streaming else response.content
    if unzip and content and _is_zipped(response):  # by gzip_page
        content = gzip.decompress(content)
    return content.decode("latin-1")


async def fill(
    executor: Executor, request: HttpRequest, response: HttpResponseBase, filling: Filling
) -> Texts:
    """The one place where a page's holes run. Its build has ended, so their reads are not its."""

    def run() -> Texts:
        holes = filling.holes
        texts: Texts = ()
        # @csrf_protect reads and sets the cookie around the view, which the holes are outside of.
        csrf = CsrfViewMiddleware(lambda request: response) if holes.sets_csrf_cookie else None
        if csrf and CSRF_SECRET not in request.META:
            csrf.process_request(request)
        try:
            texts = filling.texts()
            _insert(response, texts, holes.charset)
        except CannotFill:
            # The view has run for this request, and must not run twice. Its template can.
            if not (holes.own and holes.own.render_again):
                raise
            _set_body(response, holes.own.render_again().encode(holes.charset))
        filling.call(request, response)
        if csrf:
            csrf.process_response(request, response)
        if response.cookies:
            make_private(response)
        return texts

    return await executor.call(run) if filling.may_block else run()


def check_uncached(response: object) -> None:
    is_whole = isinstance(response, HttpResponse) and getattr(response, "is_rendered", True)
    if is_whole and not open_collectors():  # or the markers may be an enclosing render's
        refuse_kept_markers(response.content)  # type: ignore[attr-defined]


def leave_empty(request: HttpRequest, response: HttpResponseBase, holes: Holes) -> None:
    """For a replay, whose response only the outer middleware sees."""
    request.META.pop(CSRF_USED, None)  # with CSRF_USE_SESSIONS it would get a session
    _insert(response, [(offset, "") for offset, _ in holes.places], holes.charset)


def _insert(response: Any, texts: Texts, charset: str) -> None:
    if not texts:
        return
    if not charset:
        charset = response.charset
    elif not _extends_ascii(charset):
        content = splice(response.content, [(at, text.encode()) for at, text in texts])
        _set_body(response, content.decode().encode(charset))
        return
    _set_body(
        response, splice(response.content, [(at, text.encode(charset)) for at, text in texts])
    )


def _set_body(response: Any, content: bytes) -> None:
    """Make the response one visitor's. A worker of 0.2 may have stored it with untrue headers."""
    headers = private.header_store(response)
    if "content-encoding" in headers and _is_zipped(response):
        content = compress_string(content, max_random_bytes=GZipMiddleware.max_random_bytes)
    response.content = content
    for name in list(headers):
        if name == "expires" or is_untrue_once_filled(name):
            del headers[name]
    if "cache-control" in headers:
        make_private(response)
    else:
        headers["cache-control"] = "Cache-Control", "private"
