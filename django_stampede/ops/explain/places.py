"""From the call stack to the line that someone would edit."""

import inspect
import os
import re
import sys
from functools import lru_cache
from pathlib import Path
from traceback import walk_tb
from types import FrameType
from typing import Any, Literal, NamedTuple

from django.template import Node, NodeList, TemplateDoesNotExist
from django.template.base import Token
from django.template.loader_tags import BlockNode, ExtendsNode
from django.views import View

from django_stampede.holes.node import NoCacheNode
from django_stampede.hooks import private
from django_stampede.hooks.stack import frames

# "in-place" is in a template, inside a {% nocache %}. "receiver" is under a signal's send().
# "endless" is a tag that takes in the rest of its template. "installed" is another package's code.
PlaceKind = Literal["template", "in-place", "endless", "processor", "receiver", "code", "installed"]

# What stands further out on the stack only passed the request on.
_ENDS = (
    "django.core.handlers.", "django_stampede.decorators.", "django_stampede.middleware.",
    "asgiref.sync.",
)  # fmt: skip
# They look for tokens in a fragment's output, which is no use of them.
_OWN_CHECKS = "django_stampede.holes.tokens", "django_stampede.visitor.secrets"
_GO_BETWEENS = frozenset({"django", "django_stampede", "asgiref", *sys.stdlib_module_names})
# The parts of Django that a site puts into its stack, such as login_required.
_DJANGOS_LAYERS = "django.contrib.", "django.middleware.", "django.views.decorators."
_RUNS_PROCESSORS = "RequestContext.bind_template", "Scope.processed"
_INSTALLED = frozenset({"site-packages", "dist-packages"})


class Place(NamedTuple):
    """A line of a template or of a Python file."""

    file: str  # a template's name, or a short path
    line: int
    kind: PlaceKind = "code"
    function: str = ""
    via: str = ""  # the line further in that did it, if that is another

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class _Candidate(NamedTuple):
    """A frame that could be the place."""

    place: Place
    is_own: bool  # in the project, and not in an installed package
    is_in_view: bool = False


def current_place(*, prefers_own: bool = True) -> Place | None:
    """The project's own line where there is one. None if no site's code or layer took part."""
    nodes: list[_Candidate] = []
    code: list[_Candidate] = []
    layers: list[Place] = []
    kind: PlaceKind = "code"
    is_in_place = has_left_block = False
    for module, frame in frames():
        name = frame.f_code.co_qualname
        if module in _OWN_CHECKS:
            return None
        if f"{module}.".startswith(_ENDS):
            break
        if name.endswith(".render_annotated"):
            node = frame.f_locals["self"]
            is_in_place |= isinstance(node, NoCacheNode)
            # What stands around a {% block %} is another template's layout.
            has_left_block |= bool(nodes) and isinstance(node, BlockNode | ExtendsNode)
            candidate = None if has_left_block else _of_node(node)
            if candidate:
                nodes.append(candidate)
        elif nodes:
            continue
        elif name in _RUNS_PROCESSORS:
            kind = "processor"
            break
        elif module == "django.dispatch.dispatcher":
            kind = "receiver"
        elif module.partition(".")[0] not in _GO_BETWEENS:
            code.append(_of_frame(frame, frame.f_lineno))
        elif module.startswith(_DJANGOS_LAYERS):
            layers.append(_of_frame(frame, frame.f_lineno).place)
    if nodes:
        kind = "in-place" if is_in_place else "template"
    candidates = nodes or code
    if not candidates:
        return layers[-1]._replace(kind="installed") if layers else None
    best = max(candidates, key=lambda each: each.is_own * 2 or each.is_in_view)
    place = (best if prefers_own else candidates[0]).place
    if place.kind == "endless":
        kind = "endless"
    elif not (nodes or best.is_own):
        kind = "installed"
    innermost = (code or nodes)[0].place
    return place._replace(kind=kind, via="" if innermost is place else str(innermost))


def place_of_view(view: object) -> Place | None:
    """Where it is defined, for what no single line did."""
    view = getattr(view, "view_class", None) or getattr(view, "cls", view)
    try:
        found = inspect.unwrap(view) if callable(view) else view
        defined = found if inspect.isroutine(found) or inspect.isclass(found) else type(found)
        file, line = inspect.getfile(defined), inspect.getsourcelines(defined)[1]
    except (OSError, TypeError, ValueError):
        return None
    kind: PlaceKind = "code" if _is_own(file) else "installed"
    return Place(_short_path(file), line, kind, function=defined.__name__)


def place_of_error(error: BaseException) -> Place | None:
    candidates = [
        _of_frame(frame, line)
        for frame, line in walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _GO_BETWEENS
    ]
    return candidates[-1].place if candidates else None


def _of_node(node: Node) -> _Candidate | None:
    origin, token = getattr(node, "origin", None), node.token
    if not (origin and token):
        return None
    kind: PlaceKind = "endless" if _is_endless(node, token) else "template"
    place = Place(str(origin.template_name or origin.name), token.lineno or 0, kind)
    return _Candidate(place, _is_own(origin.name))


def _is_endless(node: Node, token: Token) -> bool:
    """Whether it has contents but no end tag. Nothing can be put around such a tag."""
    is_ours = type(node).__module__.startswith(("django.", "django_stampede."))
    if is_ours or not any(isinstance(value, NodeList) for value in vars(node).values()):
        return False
    loader: Any = node.origin.loader
    try:
        source = loader.get_contents(node.origin) if loader else ""
    except TemplateDoesNotExist:
        return True
    name = re.escape(token.contents.split()[0])
    return not re.search(rf"{{%\s*(end_?|/){name}\b", source)


def _of_frame(frame: FrameType, line: int) -> _Candidate:
    code = frame.f_code
    is_method = code.co_varnames[:1] == ("self",)
    is_in_view = is_method and issubclass(type(frame.f_locals.get("self")), View)
    place = Place(
        _short_path(code.co_filename), private.source_line(frame, line), function=code.co_name
    )
    return _Candidate(place, _is_own(code.co_filename), is_in_view)


def _is_own(file: str) -> bool:
    return _INSTALLED.isdisjoint(file.split(os.sep))


@lru_cache(maxsize=1024)
def _short_path(file: str) -> str:
    """From the working directory for the project's files, and as imported for the others."""
    path, roots = Path(file), sorted(map(Path, sys.path), key=lambda root: -len(root.parts))
    for root in (Path.cwd(), *roots) if _is_own(file) else roots:
        if path.is_relative_to(root):
            return str(path.relative_to(root))
    return file
