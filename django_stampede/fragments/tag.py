"""The `{% cache_flexible %}` tag."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from django import template
from django.template.base import FilterExpression, NodeList, Parser, Token, token_kwargs
from django.utils.safestring import SafeString

from django_stampede import conf
from django_stampede.backends.aliases import get_cache_unless_dummy
from django_stampede.conf.lifetimes import parse_lifetime
from django_stampede.fragments.body import TemplateBody
from django_stampede.fragments.caching import fragment_options, serve_fragment
from django_stampede.fragments.prefetching import reader_for
from django_stampede.holes.scope import request_of
from django_stampede.hooks import private
from django_stampede.hooks.stack import template_line
from django_stampede.runtime.executors import drive
from django_stampede.visitor.identity import reason_for_preview
from django_stampede.visitor.inputs import active_locale
from django_stampede.visitor.watch import current_request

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
    ) -> None:
        self.nodelist = nodelist
        self.windows = windows
        self.name = name
        self.vary_on = vary_on
        self.options = options
        self._literal_windows = _numbers(window.token for window in windows)

    @property
    def line(self) -> str:
        return template_line(self)

    def render(self, context: template.Context) -> str:
        given: Mapping[str, Any] = self.options and {
            name: value.resolve(context) for name, value in self.options.items()
        }
        backend = get_cache_unless_dummy(given.get("using"))
        # A template may be rendered without its request, as a block of a page may be.
        request = request_of(context) or current_request()
        is_preview = request is not None and reason_for_preview(request)
        is_search = "django_components" in sys.modules and private.COMPONENT_FILL_SEARCH in context
        if backend is None or is_preview or is_search:
            return self.nodelist.render(context)

        handle = backend.handle()
        windows = self._literal_windows or tuple(
            conf.from_text(window.resolve(context)) for window in self.windows
        )
        vary_on = [value.resolve(context) for value in self.vary_on]
        try:
            options = fragment_options(handle, self.name, windows, vary_on, given)
        except (TypeError, ValueError) as error:
            raise _misuse(f"In the fragment {self.name!r}: {error}") from error

        locale = active_locale()
        reader = reader_for(handle, context, self.name, locale)
        make_body = partial(TemplateBody, self, context, request)
        return SafeString(
            drive(serve_fragment(handle, reader, self.name, options, locale, request, make_body))
        )


def parse_cache_flexible(parser: Parser, token: Token) -> CacheFlexibleNode:
    """Cache the enclosed output: fresh for `fresh` seconds, and served stale until `total`."""
    bits = token.split_contents()[1:]
    options: dict[str, FilterExpression] = {}
    positional = []
    for bit in bits:
        option = token_kwargs([bit], parser)
        name = next(iter(option), "")
        if not option:
            positional.append(bit)
        elif name not in OPTIONS:
            raise _misuse(f"cache_flexible has no option {name!r}.{conf.suggest(name, OPTIONS)}")
        elif name in options:
            raise _misuse(f"cache_flexible was given {name!r} twice.")
        options |= option
    if len(positional) < 3:
        raise _misuse("cache_flexible needs two times and a name.")
    windows = [parser.compile_filter(bit) for bit in positional[:2]]
    numbers = _numbers(positional[:2])
    if numbers:
        try:
            parse_lifetime(numbers)
        except ValueError as error:
            raise _misuse(error) from error
    nodelist = parser.parse(("endcache_flexible",))
    parser.delete_first_token()
    vary_on = [parser.compile_filter(bit) for bit in positional[3:]]
    name = positional[2].strip("\"'")
    return CacheFlexibleNode(nodelist, windows, name, vary_on, options)
