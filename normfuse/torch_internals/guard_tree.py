"""Dynamo's compiled graphs and their guards: finding, reading, pruning and extending them."""

import copy
from collections.abc import Callable
from enum import Enum, auto
from operator import attrgetter
from types import CodeType
from typing import Any

from normfuse import torch_internals
from normfuse.torch_internals.dynamo import traced_frame


def forget_graphs(code: CodeType) -> None:
    torch_internals.reset_code(code)


def guarded_code(code: CodeType, arguments: dict[str, Any]) -> tuple[CodeType, Any] | None:
    """What Dynamo has compiled `code` into, and its guards, if those hold for these arguments."""
    for entry in torch_internals.cache_entries(code):
        if (compiled := entry.code) is not None and entry.guard_manager.root.check(arguments):
            return compiled, entry.guard_manager
    return None


def graphs_called_by(compiled: CodeType) -> list[str]:
    """The globals in which Dynamo's code finds what the backend returned."""
    return [name for name in compiled.co_names if name.startswith("__compiled_fn")]


# Guards form a tree. Each node has a value that it reaches from its parent's, and tests of that value.

NO_ALIASING, NO_ATTRIBUTE = "NO_TENSOR_ALIASING", "NO_HASATTR"
SHALLOW_GUARDS = frozenset({
    *("TYPE_MATCH", "ID_MATCH", "NONE_MATCH", "NOT_NONE", "TRUE_MATCH", "FALSE_MATCH", "DICT_LENGTH"),
    *("DICT_CONTAINS", "TENSOR_MATCH", "DIMENSION_DYNAMIC_MARKING_GUARD", NO_ALIASING),
})  # fmt: skip
"""Guards that test only their own value: its identity, its keys, or a tensor's type, sizes and device."""
VALUE_GUARDS = frozenset({"EQUALS_MATCH", "LENGTH_CHECK"})


class GuardStep(Enum):
    """How a node of the guard tree gets its value from its parent's."""

    ATTRIBUTES = auto()
    CLASS = auto()
    CLASS_ATTRIBUTES = auto()
    ITEM = auto()
    OTHER = auto()


_STEPS = {
    "GetGenericDictGuardAccessor": GuardStep.ATTRIBUTES,
    "TypeGuardAccessor": GuardStep.CLASS,
    "TypeDictGuardAccessor": GuardStep.CLASS_ATTRIBUTES,
    "DictGetItemGuardAccessor": GuardStep.ITEM,
    "TupleGetItemGuardAccessor": GuardStep.ITEM,
}


class GuardNode:
    def __init__(self, manager: Any, step: GuardStep = GuardStep.OTHER) -> None:
        self._manager, self.step = manager, step
        self.source: str = manager.get_source()
        self.kind: Any = manager.get_type_of_guarded_value()
        self.guards = {type(guard).__name__ for guard in manager.get_leaf_guards()}

    def children(self) -> list["GuardNode"]:
        manager = self._manager
        if hasattr(manager, "get_key_value_managers"):  # A dict whose order is guarded.
            entries = manager.get_key_value_managers().values()
            return [
                GuardNode(child, GuardStep.ITEM) for entry in entries for child in entry if child is not None
            ]
        steps = (_STEPS.get(type(accessor).__name__, GuardStep.OTHER) for accessor in manager.get_accessors())
        return list(map(GuardNode, manager.get_child_managers(), steps))

    def add(self, test: Callable[[Any], bool]) -> None:
        self._manager.add_lambda_guard(test, [test.__name__], None)


class GuardTree(GuardNode):
    def __init__(self, root: Any) -> None:
        super().__init__(root)
        self.check: Callable[[dict[str, Any]], bool] = root.check
        """Runs all the guards on the locals of a frame."""

    def only(self, sources: set[str]) -> "GuardTree":
        """A copy of the tree that keeps only the nodes with these sources, and the guards on sizes."""
        return GuardTree(self._manager.clone_manager(lambda node: node.get_source() in sources))


def tree_of(guards: Any) -> GuardTree:
    return GuardTree(guards.root)


def are_in_use(guards: Any, code: CodeType) -> bool:
    """True if these guards still belong to a graph of `code`.

    Dynamo drops them at `torch.compiler.reset`, and when an object whose identity they test is freed.
    """
    return guards in map(_guards_of, torch_internals.cache_entries(code))


_guards_of = attrgetter("guard_manager")


def add_guard(test: Callable[[Any], bool], source: str) -> None:
    """Adds `test` to the guards of the graph being compiled, in a new node. Call it in a backend."""

    def add(guards: Any) -> None:
        kind = torch_internals.GuardManagerType.GUARD_MANAGER
        GuardNode(guards.root.globals_dict_manager({source: None}, source, None, kind)).add(test)

    _when_guarded(add)


def add_last_guard(test: Callable[[dict[str, Any]], bool]) -> None:
    """Adds a guard on the frame's locals, which runs only after those on types and ranks have passed."""
    _when_guarded(lambda guards: guards.root.add_epilogue_lambda_guard(test, [test.__name__], None))


def _when_guarded(edit: Callable[[Any], None]) -> None:
    def normfuse_guard(builder: Any, _: Any) -> None:
        edit(builder.guard_manager)

    traced_frame().output.guards.add(torch_internals.GlobalStateSource().make_guard(normfuse_guard))


def reader_at(*sources: str) -> Callable[[dict[str, Any]], tuple[Any, ...]]:
    """A function from a frame's locals to the values of these sources."""
    return eval(f"lambda L: ({''.join(f'{source},' for source in sources)})", {})


def forget_copied_identities() -> None:
    """Drops the identity guards that come from `copy.deepcopy` using `id` for its memo. Call it in a backend.

    With them, the graph of a model that copies its configuration would serve no copy of that model.
    """
    output = traced_frame().output
    for guard in [guard for guard in output.guards if guard.create_fn_name() == "ID_MATCH"]:
        is_plain = guard.name.startswith("L[") and "___" not in guard.name  # Dynamo's helpers start so.
        if is_plain and guard.user_stack and guard.user_stack[-1].filename == copy.__file__:
            value = eval(guard.name, {"L": output.local_scope, "G": output.global_scope})
            # A number, an enum or a function is its own copy, and may have no other guard.
            is_record = getattr(value, "__dict__", None) and not (isinstance(value, Enum) or callable(value))
            if is_record or isinstance(value, dict | list | set):
                output.guards.inner.remove(guard)
