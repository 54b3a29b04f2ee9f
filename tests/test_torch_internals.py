"""Private and experimental torch is reached through `normfuse.torch_internals` alone."""

import ast
import re
from pathlib import Path

import torch

import normfuse
from normfuse import torch_internals

SOURCES = {path: ast.parse(path.read_text()) for path in Path(normfuse.__file__).parent.rglob("*.py")}
DOOR = Path(torch_internals.__file__).parent
PRIVATE_MODULE = re.compile(r"^unittest|^torch\b.*\.(_|experimental)|torch_internals\.")


def imported(node):
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_own(node):
            yield node.attr


def is_own(attribute):
    return ast.unparse(attribute.value) in ("self", "super()")


def private_uses(tree, ours):
    """`aten._name` is an operator that graphs hold. Importing one of torch's names would look it up early."""
    names = [name for node in ast.walk(tree) for name in imported(node)]
    own = {
        f"{torch_internals.__name__}.{name}"
        for name in vars(torch_internals).keys() - torch_internals._PATHS.keys()
    }
    own |= {name for name in names if re.search(r"torch_internals\.(dynamo|guard_tree)\b", name)}
    yield from (name for name in names if PRIVATE_MODULE.search(name) and name not in own)
    if any(name.partition(".")[0] == "torch" for name in names):
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and re.match(r"_[^_]|experimental", node.attr):
                is_operator = ast.unparse(node.value).endswith("aten")
                if (
                    not is_operator
                    and node.attr not in ours
                    and ast.unparse(node.value) not in ("super()", "sys")
                ):
                    yield ast.unparse(node)


def test_no_other_file_uses_private_torch():
    ours = {name for tree in SOURCES.values() for name in defined(tree)}
    found = {path: uses for path, tree in SOURCES.items() if (uses := list(private_uses(tree, ours)))}
    assert {path.parent for path in found} == {DOOR}, found


def test_every_name_is_used_and_exists_in_this_torch():
    text = "".join(path.read_text().split("_PATHS = _GRAPHS")[-1] for path in SOURCES)
    for name in torch_internals._PATHS:
        assert name.removesuffix("cpu").removesuffix("cuda") in text
        if torch.version.cuda or "cuda" not in torch_internals._PATHS[name]:
            assert getattr(torch_internals, name) is not None
