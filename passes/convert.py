"""Convert: which operators stay float32 whatever their values are.

Layers become narrow, and so does all that follows from them. What comes before any layer is raw input,
positions or masks, which 11 bits would spoil and which cost next to nothing.
"""

from collections.abc import Container, Iterator

from normfuse.passes.ir.graph import Node, Value
from normfuse.passes.precision.laws import Role
from normfuse.passes.precision.masks import exposed_to_masks, makes_mask
from normfuse.passes.precision.operations import Operation, Operations, WideReason
from normfuse.passes.precision.regions import is_epsilon

_LONGEST_FORMULA = 5


def kept_wide(operations: Operations, in_norms: Container[Node]) -> dict[Operation, WideReason]:
    wide: dict[Operation, WideReason] = {}
    activations: set[Value] = set()
    for operation in operations.in_order:
        is_norm = operation.node in in_norms
        if is_norm or _is_layer(operation) or not activations.isdisjoint(operation.operands.values()):
            activations.update(operation.outputs)
            if reason := WideReason.STATISTICS if is_norm else operation.obstacle:
                wide[operation] = reason
        if activations.isdisjoint((*operation.operands.values(), *operation.outputs)) or makes_mask(
            operations, operation
        ):
            wide[operation] = WideReason.PREPARATION
    preparing = {operation for operation, reason in wide.items() if reason is WideReason.PREPARATION}
    for operation in exposed_to_masks(operations, preparing):
        wide.setdefault(operation, WideReason.MASK)
    for operation in operations.in_order:
        if _extends_input(operations, operation):
            wide.setdefault(operation, WideReason.INTERFACE)
        # A count of tokens is prepared, and its epsilon has to last until the division by it.
        if operation not in wide or (operation in preparing and _has_epsilon(operation)):
            for each in _statistics(operations, operation):
                wide.setdefault(each, WideReason.STATISTICS)
    for operation in reversed(operations.in_order):
        if wide.get(operation) is WideReason.PREPARATION and _moves_weight(operations, operation, wide):
            del wide[operation]
    return wide


def _is_layer(operation: Operation) -> bool:
    if operation.law.role is Role.LOOKUP:  # A vector is a table of settings, such as a noise schedule.
        return any(len(table.shape or ()) > 1 for table in operation.operands.values())
    return operation.law.role in (Role.MATMUL, Role.NORM) or operation.obstacle is WideReason.BODY


def _extends_input(operations: Operations, operation: Operation) -> bool:
    """Else all of a cache would be cast there and back in every call."""
    reads_input = any(value not in operations.producers for value in operation.run_time_operands)
    gives_output = not operations.graph.outputs.isdisjoint(operation.results)
    return operation.law.role is Role.MOVE and reads_input and gives_output


def _has_epsilon(operation: Operation) -> bool:
    return any(is_epsilon(operation, value) for value in operation.operands.values())


def _statistics(operations: Operations, operation: Operation) -> Iterator[Operation]:
    """Of a formula that is no known norm: around an epsilon or a root, from the statistic to the quotient."""
    has_epsilon = _has_epsilon(operation)
    if not has_epsilon and [abs(factor.power) for factor in operation.law.factors] != [0.5]:
        return
    before = _back_to_statistic(operations, operation)
    after = [operation] if before or has_epsilon else []
    yield from (*before, *after)
    for _ in range(_LONGEST_FORMULA):
        readers = (r for each in after for value in each.results for r, _ in operations.readers[value])
        after = [reader for reader in dict.fromkeys(readers) if not _is_layer(reader)]
        yield from after
        after = [each for each in after if len(each.run_time_operands) == 1 and each.law.factors]


def _back_to_statistic(operations: Operations, step: Operation) -> list[Operation]:
    steps, count = list[Operation](), 0
    while len(steps) < _LONGEST_FORMULA and len(step.run_time_operands) == 1:
        (value,) = step.run_time_operands
        if (producer := operations.producers.get(value)) is None or _is_layer(producer):
            break
        steps.append(step := producer)
        if step.law.role is Role.REDUCTION or sum(factor.power for factor in step.law.factors) == 2:
            count = len(steps)
    return steps[:count]


def _moves_weight(operations: Operations, operation: Operation, wide: dict[Operation, WideReason]) -> bool:
    """Whether it cuts or repeats a constant for narrow readers, as for a class token or learned positions."""
    if operation.law.role is not Role.MOVE or operation.obstacle or operation.run_time_operands:
        return False
    readers = [reader for value in operation.results for reader in operations.readers[value]]
    is_inner = operations.graph.outputs.isdisjoint(operation.results)
    all_narrow = all(reader not in wide and slot not in reader.fixed for reader, slot in readers)
    return bool(operation.operands) and is_inner and all_narrow
