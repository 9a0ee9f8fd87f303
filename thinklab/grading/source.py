"""Describes a function's code by its syntax tree, which unlike its bytecode is the same in every version of Python."""

import ast
import linecache
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from types import CodeType
from typing import Any

_NO_MEANING = ("annotation", "kind", "type_comment")


def describe_code(code: CodeType) -> str:
    """Without its file, lines, layout or comments. Code that has no source, as from `exec`, counts by its bytecode."""
    return _described(code, code.co_filename)


@cache
def _described(code: CodeType, file: str) -> str:
    """Remembered, so that editing the file during a sweep does not look like a grader that changes its own code."""
    linecache.checkcache(file)
    bytecode = _bytecode(code)
    function = _functions("".join(linecache.getlines(file))).get(bytecode)
    return ascii((_tree(function.args), _tree(function.body))) if function else bytecode


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@lru_cache(maxsize=32)
def _functions(source: str) -> dict[str, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda]:
    """A file's functions by their bytecode, so that an edit since the import cannot pass for the code that runs."""
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        module, last = ast.parse(source), len(source)
        by_line: dict[int, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda] = {}
        for node in ast.walk(module):
            if isinstance(node, ast.Lambda):  # several may share a line
                last = node.lineno = node.end_lineno = last + 1
                node.col_offset = node.end_col_offset = 0
                by_line[last] = node
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                by_line[min(each.lineno for each in (node, *node.decorator_list))] = node
        # A notebook compiles each statement alone, which can give other bytecode.
        modules = [module, *(ast.Module([statement], []) for statement in module.body)]
        compiled = (compile(each, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True) for each in modules)
        return {
            _bytecode(code): function
            for each in compiled
            for code in nested_code(each)
            if (function := by_line.get(code.co_firstlineno)) and code.co_name == getattr(function, "name", "<lambda>")
        }
    return {}


def _bytecode(value: Any) -> str:
    if not isinstance(value, CodeType):
        return ascii(sorted(map(ascii, value)) if isinstance(value, frozenset) else value)
    names = value.co_name, value.co_names, value.co_varnames, value.co_freevars
    return ascii((value.co_code, value.co_exceptiontable, names, list(map(_bytecode, value.co_consts))))


def _tree(node: Any) -> Any:
    """Empty fields are left out, since each version adds some. Python 3.12.1 also pads f-strings with empty texts."""
    if isinstance(node, ast.JoinedStr):
        return "JoinedStr", [_tree(part) for part in node.values if getattr(part, "value", None) != ""]
    if isinstance(node, ast.AST):
        fields = [(name, each) for name, each in ast.iter_fields(node) if each not in (None, [])]
        return type(node).__name__, sorted((name, _tree(each)) for name, each in fields if name not in _NO_MEANING)
    return list(map(_tree, node)) if isinstance(node, list) else node
