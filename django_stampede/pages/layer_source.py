"""What the source code of an outer layer says, where watching one request cannot tell."""

import ast
import inspect
import linecache
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache

from django.utils.module_loading import import_string

_STOCK = ("django.", "django_stampede.")
# These run before the view, or as a part of its render.
_EARLIER_HOOKS = frozenset(
    {"process_request", "process_view", "process_exception", "process_template_response"}
)


@lru_cache(maxsize=1)
def attributes_named(middleware: tuple[str, ...]) -> Mapping[str, frozenset[str]]:
    """For the module of each of these, but Django's: every `name.attribute` that it reads."""
    modules = set()
    for each in map(import_string, middleware):
        modules |= {getattr(base, "__module__", "") for base in getattr(each, "__mro__", [each])}
    named = {}
    for module in modules:
        if not module.startswith(_STOCK):
            with suppress(KeyError, OSError, TypeError, SyntaxError):  # it has no source
                named[module] = _named_in(ast.parse(inspect.getsource(sys.modules[module])))
    return named


def _named_in(tree: ast.AST) -> frozenset[str]:
    read = set(_attributes_read(tree))
    responses = {name for node in ast.walk(tree) for name in _names_for_the_response(node)}
    read |= {("response", attribute) for owner, attribute in read if owner in responses}
    return frozenset(map(".".join, read))


def _attributes_read(node: ast.AST) -> Iterator[tuple[str, str]]:
    match node:
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) if name in _EARLIER_HOOKS:
            return
        case ast.Attribute(ast.Name(owner), attribute, ast.Load()):
            yield owner, attribute
        case ast.Call(ast.Name("getattr" | "hasattr"), [ast.Name(owner), ast.Constant(text), *_]):
            yield owner, str(text)
    for child in ast.iter_child_nodes(node):
        yield from _attributes_read(child)


def _names_for_the_response(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Assign([ast.Name(name)], value) if "get_response(" in ast.unparse(value):
            yield name
        case ast.FunctionDef("process_response", ast.arguments(args=[*_, last])):
            yield last.arg


def only_cleans_up(line: str) -> bool:
    """Whether this `path:number` only resets something, as `del _local.memo` does.

    To the watch of a thread-local, that looks like a read.
    """
    path, _, number = line.rpartition(":")
    return number.isdigit() and int(number) in _lines_that_clean_up(path)


@lru_cache(maxsize=64)
def _lines_that_clean_up(path: str) -> frozenset[int]:
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except SyntaxError:  # a template
        return frozenset()
    statements = [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]
    # A line can hold two statements, as in `if _local.flag: del _local.flag`.
    others = {each.lineno for each in statements if not _cleans_up(each)}
    return frozenset({each.lineno for each in statements} - others)


def _cleans_up(statement: ast.stmt) -> bool:
    match statement:
        case ast.Delete() | ast.Expr(ast.Call(ast.Name("delattr"))):
            return True
        case ast.Expr(ast.Call(ast.Attribute(attr="clear"), [])):
            return True
        case ast.Assign(value=value) | ast.Expr(ast.Call(ast.Name("setattr"), [_, _, value])):
            return not any(isinstance(each, ast.Attribute | ast.Call) for each in ast.walk(value))
        case ast.If(ast.Call(ast.Name("hasattr")), body, []):
            return all(map(_undoes, body))
    return False


def _undoes(statement: ast.stmt) -> bool:
    """Unlike `is_premium = True`, it keeps no record of the test that it stands under."""
    match statement:
        case ast.Assign([ast.Attribute()], ast.Constant(None) | ast.Dict([]) | ast.List([])):
            return True
        case ast.Assign() | ast.Expr(ast.Call(ast.Name("setattr"))):
            return False
        case ast.Delete([ast.Subscript()]):  # as of a header
            return False
    return _cleans_up(statement)
