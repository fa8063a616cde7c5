import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from django import template
from django.http import HttpRequest
from django.template.base import FilterExpression, NodeList, Parser, Token, token_kwargs
from django.utils.safestring import SafeString

from django_stampede import conf
from django_stampede.backends.aliases import get_cache_unless_dummy
from django_stampede.core.lifetimes import parse_lifetime
from django_stampede.core.options import UNSET
from django_stampede.core.tags import parse_tags
from django_stampede.holes.node import parse_nocache
from django_stampede.holes.scope import request_of
from django_stampede.hooks import private
from django_stampede.pages.fragments import IsPersonal, Render, fragment_tag, serve_fragment
from django_stampede.pages.handler import current_request
from django_stampede.pages.options import flexible_options
from django_stampede.pages.side_effects import FragmentRender
from django_stampede.runtime.executors import drive
from django_stampede.visitor import advice, secrets
from django_stampede.visitor.previews import reason_for_preview
from django_stampede.visitor.reads import template_line

register = template.Library()
register.tag("nocache", parse_nocache)
OPTIONS = ("using", "jitter", "tags", "track", "max_lag")
USAGE = (
    '{% cache_flexible fresh total name [vary ...] [using="alias"] [jitter="10%"] [tags=tags] %}'
    " ... {% endcache_flexible %}. It also takes track=False or max_lag=30."
)


def _misuse(problem: object) -> template.TemplateSyntaxError:
    return template.TemplateSyntaxError(f"{problem} The form is {USAGE}")


def _numbers(bits: Iterable[str]) -> tuple[object, ...]:
    """Empty unless they are all written as numbers."""
    numbers = tuple(map(conf.from_text, bits))
    return numbers if all(isinstance(number, float) for number in numbers) else ()


class CacheFlexibleNode(template.Node):
    def __init__(
        self,
        nodelist: NodeList,
        windows: Sequence[FilterExpression],
        name: str,
        vary_on: Sequence[FilterExpression],
        options: Mapping[str, FilterExpression],
        following: Sequence[Token],
    ) -> None:
        self.nodelist, self.following = nodelist, following
        self.windows, self.name, self.vary_on, self.options = windows, name, vary_on, options
        self._literal_windows = _numbers(window.token for window in windows)

    def render(self, context: template.Context) -> str:
        options: Mapping[str, Any] = self.options and {
            name: v.resolve(context) for name, v in self.options.items()
        }
        backend, request = get_cache_unless_dummy(options.get("using")), _request_of(context)
        is_preview = request is not None and reason_for_preview(request)
        is_search = "django_components" in sys.modules and private.COMPONENT_FILL_SEARCH in context
        if backend is None or is_preview or is_search:
            return self.nodelist.render(context)
        handle = backend.handle()
        windows = self._literal_windows or [
            conf.from_text(w.resolve(context)) for w in self.windows
        ]
        vary_on = [value.resolve(context) for value in self.vary_on]
        try:
            tags: tuple[str, ...] = (fragment_tag(self.name, vary_on),)
            if named := options.get("tags"):
                tags += parse_tags(named)
            jitter, settings = options.get("jitter", UNSET), handle.runtime.settings
            track, max_lag = options.get("track", True), conf.from_text(options.get("max_lag"))
            inline = flexible_options(
                settings, tuple(windows), jitter, tags, track, max_lag, "inline"
            )
        except (TypeError, ValueError) as error:
            raise _misuse(f"In the fragment {self.name!r}: {error}") from error
        return SafeString(drive(serve_fragment(handle, self.name, inline, context, self._body_in)))

    def _body_in(self, context: template.Context) -> tuple[Render, IsPersonal]:
        render = FragmentRender(self.nodelist, context, self.following)
        return render, partial(self._is_for_this_page, context, render)

    def _is_for_this_page(
        self, context: template.Context, render: FragmentRender, text: str
    ) -> bool:
        if render.passed_out:
            message = (
                f"at {template_line(self)} is not cached, because it passes {render.passed_out} "
                "to the page around it. Move that out of the fragment."
            )
            advice.warn_once(f"The fragment {self.name!r}", "side effect", message)
        return bool(render.passed_out) or _holds_secret(context, text)


def _request_of(context: template.Context) -> HttpRequest | None:
    """Also where a template is rendered without it, as a block of a page may be."""
    return request_of(context) or current_request.get()


def _holds_secret(context: template.Context, text: str) -> bool:
    request = _request_of(context)
    if request and (secrets.holds_csrf_token(text, request) or secrets.holds_nonce(text, request)):
        return True
    # An inclusion tag's context may have been handed the token without the request.
    given = () if getattr(context, "request", None) else ("csrf_token", "csp_nonce")
    return any(secrets.holds_given(text, context.get(name)) for name in given)


@register.tag
def cache_flexible(parser: Parser, token: Token) -> CacheFlexibleNode:
    """Cache the enclosed output: fresh for `fresh` seconds, and served stale until `total`."""
    bits = token.split_contents()[1:]
    options: dict[str, FilterExpression] = {}
    positional = []
    for bit in bits:
        if not (option := token_kwargs([bit], parser)):
            positional.append(bit)
        elif (name := next(iter(option))) not in OPTIONS:
            raise _misuse(f"cache_flexible has no option {name!r}.{conf.suggest(name, OPTIONS)}")
        elif name in options:
            raise _misuse(f"cache_flexible was given {name!r} twice.")
        options |= option
    if len(positional) < 3:
        raise _misuse("cache_flexible needs two times and a name.")
    windows = [parser.compile_filter(bit) for bit in positional[:2]]
    if numbers := _numbers(positional[:2]):
        try:
            parse_lifetime(numbers)
        except ValueError as error:
            raise _misuse(error) from error
    nodelist = parser.parse(("endcache_flexible",))
    parser.delete_first_token()
    vary_on = [parser.compile_filter(bit) for bit in positional[3:]]
    name = positional[2].strip("\"'")
    following = [token for token in reversed(parser.tokens) if isinstance(token, Token)]
    return CacheFlexibleNode(nodelist, windows, name, vary_on, options, following)
