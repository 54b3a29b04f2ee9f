"""What the source and the bytecode of a function say."""

import ast
import dis
import inspect
import linecache
from collections import defaultdict
from functools import lru_cache
from types import CodeType
from typing import Any

Definition = ast.FunctionDef | ast.Lambda


def definition(function: Any) -> Definition | None:
    """A function's syntax tree. None if it was typed at a prompt, or shares its line with another lambda."""
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    found = _definitions(text).get((code.co_name, code.co_firstlineno), [])
    return found[0] if len(found) == 1 else None


def names(code: CodeType) -> set[str]:
    """The attributes, globals and strings that a code object and its inner functions mention."""
    inner = (names(each) for each in code.co_consts if isinstance(each, CodeType))
    return {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}.union(*inner)


def branches(code: CodeType) -> bool:
    has_inner = any(branches(each) for each in code.co_consts if isinstance(each, CodeType))
    return has_inner or any("_IF_" in step.opname for step in dis.get_instructions(code))


def gives_a_result(function: Any) -> bool:
    node = definition(function)
    if not isinstance(node, ast.FunctionDef) or inspect.isgeneratorfunction(function):
        return True
    results = (each.value for each in ast.walk(node) if isinstance(each, ast.Return) and each.value)
    return any(ast.unparse(each) not in ("None", "self") for each in results)


@lru_cache(maxsize=32)
def _definitions(text: str) -> dict[tuple[str, int], list[Definition]]:
    found = defaultdict[tuple[str, int], list[Definition]](list)
    try:
        tree = ast.parse(text)
    except SyntaxError:  # The file was edited after it was imported.
        return found
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            found[node.name, min([node.lineno, *(each.lineno for each in node.decorator_list)])].append(node)
        elif isinstance(node, ast.Lambda):
            found["<lambda>", node.lineno].append(node)
    return found
