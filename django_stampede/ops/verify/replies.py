"""A response as text that is the same whenever the visitor would see the same."""

import difflib
import gzip
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.middleware.csrf import CSRF_TOKEN_LENGTH
from django.utils.html import escapejs

from django_stampede.hooks import private
from django_stampede.pages.headers import STATUS_HEADER, parse_list

MAX_DIFF_LINES = 20
LONGEST_DIFF_LINE = 160
# They tell of the cache or the clock, or are computed from a body that has tokens in it.
_NOT_COMPARED = frozenset({
    STATUS_HEADER.lower(), "age", "date", "expires", "server-timing", "content-length", "etag",
    "content-digest", "repr-digest", "djdt-store-id", "djdt-request-id",
})  # fmt: skip
# `per_user` and `browser_ttl` add to these, so the cache may give more items than the view.
_LISTS = "cache-control", "vary"
_LONG_RUNS = re.compile(rf"[a-zA-Z0-9]{{{CSRF_TOKEN_LENGTH},}}")
# A token can touch other letters, as in "%3D<token>". A longer run is data, such as base64.
_LONGEST_RUN = CSRF_TOKEN_LENGTH + 32


class Reply(NamedTuple):
    """One response, and what it took."""

    status: int
    cache_status: str
    lines: list[str]  # its status, headers, cookies and body
    list_items: frozenset[str]  # of Cache-Control and Vary
    queries: int

    @property
    def is_hit(self) -> bool:
        return "stampede; hit" in self.cache_status

    @property
    def detail(self) -> str:
        """Why it is no hit."""
        found = re.search(r"stampede; .*?detail=([\w-]+)", self.cache_status)
        return found[1] if found else "miss" if "stampede;" in self.cache_status else "no-view"


def reply_of(request: HttpRequest, response: HttpResponseBase, queries: int) -> Reply:
    text = "\n".join([*_head(response), "", _body(response)])
    lists = {name: parse_list(response.get(name, "")).values() for name in _LISTS}
    items = (f"{name}: {item.lower()}" for name in lists for item in lists[name])
    lines = _masked(text, request).split("\n")
    status = response.get(STATUS_HEADER, "")
    return Reply(response.status_code, status, lines, frozenset(items), queries)


def _head(response: HttpResponseBase) -> Iterator[str]:
    yield f"HTTP {response.status_code}"
    for name, value in sorted((name.lower(), value) for name, value in response.items()):
        if name not in _NOT_COMPARED and name not in _LISTS:
            yield f"{name}: {value}"
    for name, cookie in sorted(response.cookies.items()):
        attributes = (f"; {key}={v}" for key, v in cookie.items() if v and key != "expires")
        yield f"set-cookie: {name}={cookie.value}{''.join(attributes)}"


def _body(response: HttpResponseBase) -> str:
    if not isinstance(response, HttpResponse):
        return "(a stream, which may never end, and is not compared)"
    content = response.content
    if response.get("Content-Encoding") == "gzip":  # Django pads it at random
        content = gzip.decompress(content)
    return content.decode(response.charset, "backslashreplace")


def _masked(text: str, request: HttpRequest) -> str:
    """Only this request's own secrets are masked, so another visitor's show as a difference."""
    secret = request.META.get(private.CSRF_SECRET)

    def without_token(match: re.Match[str]) -> str:
        run = match[0]
        for start in range(len(run) - CSRF_TOKEN_LENGTH + 1 if len(run) <= _LONGEST_RUN else 0):
            token = run[start : start + CSRF_TOKEN_LENGTH]
            if private.unmask_csrf_token(token) == secret:
                return run.replace(token, "<csrf token>")
        return run

    if secret:
        text = _LONG_RUNS.sub(without_token, text).replace(secret, "<csrf secret>")
    nonce = private.used_nonce(request)
    if nonce:
        text = text.replace(nonce, "<nonce>").replace(escapejs(nonce), "<nonce>")
    session_key = getattr(getattr(request, "session", None), "session_key", None)
    return text.replace(session_key, "<session key>") if session_key else text


def diff(expected: Reply, got: Reply) -> list[str]:
    """The start of a unified diff. It is empty if the two are the same."""
    lines = [f"-{item}" for item in sorted(expected.list_items - got.list_items)]
    if expected.lines != got.lines:
        lines += islice(_changed_lines(expected.lines, got.lines), MAX_DIFF_LINES + 1)
    return lines if len(lines) <= MAX_DIFF_LINES else [*lines[:MAX_DIFF_LINES], "..."]


def _changed_lines(old: list[str], new: list[str]) -> Iterator[str]:
    for change, i, i_end, j, j_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if change == "equal":
            continue
        # A minified page is one long line, so show it from just before the first difference.
        pairs = enumerate(zip(old[i], new[j], strict=False)) if change == "replace" else ()
        shorter = min(len(old[i]), len(new[j])) if change == "replace" else 0
        start = next((index for index, (a, b) in pairs if a != b), shorter)
        for sign, lines in ("-", old[i:i_end]), ("+", new[j:j_end]):
            for index, line in enumerate(lines[: MAX_DIFF_LINES // 2]):
                yield sign + _excerpt(line, 0 if index else start)


def _excerpt(line: str, around: int) -> str:
    if len(line) <= LONGEST_DIFF_LINE:
        return line
    start = max(around - LONGEST_DIFF_LINE // 4, 0)
    end = start + LONGEST_DIFF_LINE
    return f"{'...' if start else ''}{line[start:end]}{'...' if end < len(line) else ''}"
