"""Checking the regions that the passes say they changed."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from normfuse.passes.regions import Port, Region
from normfuse.verification.arrays import is_data, is_float
from normfuse.verification.regions.model import ProbeInput, RegionModel
from normfuse.verification.regions.probes import Prober
from normfuse.verification.running.dataflow import Dataflow, Subgraph, Values
from normfuse.verification.verdict import RegionCheck, Status

_UNKNOWN_BATCH, _UNKNOWN_SIZE = 2, 16


def check(
    before: Dataflow, after: Dataflow, regions: Sequence[Region], attempts: Iterable[Values], seed: int
) -> list[RegionCheck]:
    """Probe each region of `before` and `after`.

    `attempts` are inputs of the whole graph. A run on one of them gives the regions' inputs sizes that fit
    together.
    """
    ports = {port.name: port for region in regions for port in region.inputs}
    runs = []
    for feeds in attempts:
        runs.append(_PortValues(before, ports, feeds))
        if not runs[-1].guessed:
            break
    found = min(runs, key=lambda run: run.guessed).found
    prober = Prober(seed)
    return [_check(before, after, region, found, prober) for region in regions]


def _check(before: Dataflow, after: Dataflow, region: Region, found: Values, prober: Prober) -> RegionCheck:
    inputs = [port.name for port in region.inputs]
    outputs = [port.name for port in region.outputs if not _is_unread_item(port.name, before, after)]
    subgraphs = [Subgraph(flow, inputs, outputs, keeps_weights=True) for flow in (before, after)]
    name = subgraphs[0].label()
    if unknown := [each for each in inputs if each not in found]:
        return RegionCheck(
            region, Status.INCONCLUSIVE, name, detail=f"the shape of {unknown[0]!r} is unknown"
        )
    slots = {each: found[each] for each in inputs if isinstance(found[each], ProbeInput)}
    fixed = {each: found[each] for each in inputs if each not in slots}
    finding = prober(*(RegionModel(subgraph, slots, fixed) for subgraph in subgraphs))
    if finding.status is Status.INCONCLUSIVE:
        # The region may start with a root or a logarithm.
        slots = {each: replace(slot, non_negative=True) for each, slot in slots.items()}
        finding = prober(*(RegionModel(subgraph, slots, fixed) for subgraph in subgraphs))
    return RegionCheck(region, finding.status, name, finding.comparison, finding.detail)


def _is_unread_item(name: str, before: Dataflow, after: Dataflow) -> bool:
    """True if the port stands for a tuple's item that nothing reads, for which fx has no node."""
    if name in after.producers:
        return False
    return {step.op for step in before.steps if name in step.inputs} == {"getitem"}


class _PortValues:
    """The value at each port in one run. One that cannot be computed is made up from its declared shape."""

    def __init__(self, flow: Dataflow, ports: Mapping[str, Port], feeds: Values) -> None:
        self._flow, self._ports = flow, ports
        self._sizes: dict[str, int] = {}
        self.guessed = 0
        self.found: dict[str, Any] = {}
        """The input found for each port, by name: a `ProbeInput`, or a value that stays fixed."""
        for name, value in flow.observe(feeds, ports, self._stand_in):
            if name not in ports and name not in flow.inputs:
                continue
            array = flow.to_array(value)
            for port in (ports.get(name), flow.declared(name)):
                if port is not None and port.shape is not None and isinstance(array, np.ndarray):
                    sizes = zip(port.shape, array.shape, strict=False)
                    self._sizes.update((dim, size) for dim, size in sizes if isinstance(dim, str))
            self.found[name] = ProbeInput.like(array) if is_data(array) else array

    def _stand_in(self, name: str) -> np.ndarray | None:
        self.guessed += 1
        for port in (self._ports.get(name), self._flow.declared(name)):
            if port is not None and port.dtype is not None and port.shape is not None:
                shape = [self._size(dim, axis) for axis, dim in enumerate(port.shape)]
                with suppress(TypeError):
                    zeros = np.zeros(shape, port.dtype)
                    return np.ones_like(zeros) if is_float(zeros) else zeros
        return None

    def _size(self, dim: int | str, axis: int) -> int:
        if isinstance(dim, int) and dim >= 0:
            return dim
        return self._sizes.setdefault(str(dim), _UNKNOWN_SIZE if axis else _UNKNOWN_BATCH)
