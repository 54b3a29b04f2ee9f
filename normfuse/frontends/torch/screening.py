"""Finds what in a `.pt2` file would run as code, before torch loads it.

`torch.export.load` unpickles, loads compiled libraries, evaluates sizes as Python and imports the modules
that a file names. Its program then pastes guards and names into Python source. So everything in a file has to
be of a form that is known to be plain data.
"""

import ast
import io
import json
import re
import sys
import zipfile
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import torch
from torch.export.pt2_archive import PT2ArchiveReader, constants

from normfuse import torch_internals

_NAME = re.compile(r"[\w.\- :/@#+,<>]*")
_QUOTABLE = re.compile(r"""[^'"\\\r\n]*""")
_OPERATOR = re.compile(
    r"torch\.ops\.(?!aten\.from_file|load_library|import_module)\w+(\.(?!__class__)\w+){1,2}"
    r"|(_operator|math)\.(?!call|attrgetter|methodcaller)[a-z]\w*|torch\._?sym_\w+|#[\w.:#]+"
)
# torch writes the path of a layer or a weight as `getattr(layer, "name")`, unless the name is an identifier.
_QUOTED = ("as_string", "parameter_name", "buffer_name", "tensor_constant_name", "fqn")
_NEVER_RUN = ("metadata", "torch_version", "as_strings")

_SYMPY_CALLS = (
    "Symbol Integer Float Rational Add Mul Pow Abs floor ceiling Piecewise ExprCondPair And Or Not "
    "Equality Unequality GreaterThan LessThan StrictGreaterThan StrictLessThan Eq Ne"
)
_CALLS = {
    *_SYMPY_CALLS.split(),
    *("abs", "min", "max", "round", "int", "float", "cast_symbool_to_symint_guardless"),
}
_ATTRIBUTE_CALLS = re.compile(r"math\.[a-z]\w*|torch\._?sym_\w+|L\[.*\.(size|stride|storage_offset)")
_ARITHMETIC = (
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Subscript, ast.Tuple, ast.keyword),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.Load, ast.Name),
)


def code_in(stream: BinaryIO) -> str | None:
    """Describe the first thing in an archive that could run as code, or return None if all is plain data."""
    with zipfile.ZipFile(stream) as archive:
        if "version" in archive.namelist():
            return next(_in_old_archive(archive), None)
    stream.seek(0)
    # torch's own reader, because two readers can disagree on what an archive holds.
    reader = PT2ArchiveReader(stream)
    return next(_in_archive(reader.get_file_names(), reader.read_bytes), None)


def _in_archive(names: list[str], read: Callable[[str], bytes]) -> Iterator[str]:
    pickles = set()
    for name in names:
        lower = name.lower()  # As the reader finds a name.
        folder = name[: name.rfind("/") + 1]
        if lower.startswith(constants.AOTINDUCTOR_DIR):
            yield "a compiled library"
        elif lower.startswith(constants.MODELS_DIR):
            if not re.fullmatch(r"models/\w+\.json", name):
                yield f"the unknown part {name!r:.60}"
            yield from _in_program(json.loads(read(name)), "")
        elif lower.startswith("data/") and lower.endswith("_config.json"):
            for key, payload in json.loads(read(name))["config"].items():
                plain = (constants.WEIGHT_FILENAME_PREFIX, constants.TENSOR_CONSTANT_FILENAME_PREFIX)
                if not payload["path_name"].startswith(plain):
                    yield f"the pickled object {key!r:.60}"
                yield from _in_program(payload, "")
                if payload["use_pickle"]:
                    pickles.add(folder + payload["path_name"])
        elif lower.startswith("data/") and lower.endswith(".pt"):
            pickles.add(name)
    yield from (f"pickled objects in {name}" for name in sorted(pickles) if not _only_tensors(read(name)))


def _in_old_archive(archive: zipfile.ZipFile) -> Iterator[str]:
    """Yield whatever could run as code in an archive of torch 2.7 or earlier."""
    for name in archive.namelist():
        # With a folder first, torch's reader would take the file for one of today's format.
        if "/" in name and (not name.startswith("extra_files/") or name == archive.namelist()[0]):
            yield f"the unknown part {name!r:.60}"
        elif name == "serialized_exported_program.json":
            yield from _in_program(json.loads(archive.read(name)), "")
        elif name.startswith("serialized_") and not _only_tensors(archive.read(name)):
            yield f"pickled objects in {name}"


def _only_tensors(content: bytes) -> bool:
    """True if a pickle holds only tensors, in plain containers or in those registered for export."""
    known = torch.serialization.get_safe_globals()
    try:
        with torch.serialization.safe_globals(
            [t for t in torch_internals.pytree.SUPPORTED_SERIALIZED_TYPES if t not in known]
        ):
            if content:
                torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception:  # On any failure, torch tries again with no restriction.
        return False
    return True


def _in_program(value: Any, field: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _in_program(key, "")
            if key == "arg" and "kind" in value and item.keys() == {"as_string"}:
                continue  # An operator's argument is written out with `repr`.
            if key not in _NEVER_RUN or not _is_text(item):
                yield from _in_program(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _in_program(item, field)
    elif isinstance(value, str):
        if field in ("in_spec", "out_spec"):
            yield from _in_tree(json.loads(value or "null"), _NAME if field == "in_spec" else None)
        elif not _is_plain(value, field):
            yield f"the Python text {value!r:.60}"


def _is_text(value: Any) -> bool:
    """True if a field holds only strings, unlike the entry of a tensor that is named "metadata"."""
    return all(isinstance(item, str) for item in (value.values() if isinstance(value, dict) else value))


def _is_plain(text: str, field: str) -> bool:
    if field in ("expr_str", "guards_code"):
        try:
            return '"' not in text and _is_arithmetic(ast.parse(text, mode="eval").body)
        except SyntaxError:
            return False
    form = _OPERATOR if field in ("target", "as_operator") else _QUOTABLE if field in _QUOTED else _NAME
    return form.fullmatch(text) is not None


def _is_arithmetic(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        callee = ast.unparse(node.func)
        is_torchs = callee[0].isupper() and isinstance(
            vars(torch_internals.sympy_functions).get(callee), type
        )
        if callee not in _CALLS and not is_torchs and not _ATTRIBUTE_CALLS.fullmatch(callee):
            return False
    elif isinstance(node, ast.Attribute):
        if node.attr.startswith("__"):
            return False
    elif isinstance(node, ast.Constant):  # SymPy evaluates the strings that it is given.
        return not isinstance(node.value, str | bytes) or bool(_NAME.fullmatch(str(node.value)))
    elif not isinstance(node, _ARITHMETIC):
        return False
    return all(map(_is_arithmetic, ast.iter_child_nodes(node)))


def _in_tree(value: Any, form: re.Pattern[str] | None) -> Iterator[str]:
    """Yield whatever could run as code in a pytree spec.

    It may name modules to import, and the keys of arguments are pasted into Python source.
    """
    if isinstance(value, dict):
        module = value.get("fqn") if "__enum__" in value else value.get("default_factory_module")
        if module is not None and module.partition(":")[0] not in sys.modules:
            yield f"an import of {module!r:.60}"
        yield from _in_tree(list(value.values()), form)
    elif isinstance(value, list):
        for item in value:
            yield from _in_tree(item, form)
    elif isinstance(value, str):
        try:
            nested = json.loads(value)
        except ValueError:
            if form is not None and not form.fullmatch(value):
                yield f"the Python text {value!r:.60}"
        else:
            yield from _in_tree(nested, form)
