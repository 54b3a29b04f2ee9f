"""Which axes of a norm's input each axis of a value stands for.

Equal sizes never show that two axes are the same, so axes are followed through every reshape and reduction.
"""

from dataclasses import dataclass
from operator import ne

from normfuse.passes.ir.shapes import Dim, Shape, elements, gather, product, refine
from normfuse.passes.recognize.algebra import Axes

Layout = tuple[tuple[int, ...], ...]
"""For each axis of a value, the axes of the frame that it merges: none for an axis of size 1."""


@dataclass(frozen=True)
class Frame:
    """The axes of a norm's input, split so finely that both the input and its reshaped view merge them."""

    sizes: Shape
    input: Layout
    view: Layout

    @staticmethod
    def between(input_shape: Shape, view_shape: Shape) -> "Frame":
        sizes = refine(input_shape, view_shape)
        if sizes is None:
            sizes, view_shape = tuple(dim for dim in input_shape if dim != 1), input_shape
        layouts = [tuple(map(tuple, gather(sizes, shape) or ())) for shape in (input_shape, view_shape)]
        return Frame(sizes, *layouts)

    @property
    def axes(self) -> Axes:
        return frozenset(range(len(self.sizes)))

    def size(self, axes: tuple[int, ...] | Axes) -> Dim:
        return product(self.sizes[axis] for axis in axes)

    def reshape(self, layout: Layout, shape: Shape) -> Layout | None:
        order = [axis for merged in layout for axis in merged]
        runs = gather([self.sizes[axis] for axis in order], shape)
        if runs is not None:
            return tuple(tuple(order[index] for index in run) for run in runs)
        # A reshape keeps the number of elements, so if all sizes but one agree, that one is equal too.
        merged, sizes = [axes for axes in layout if axes], [dim for dim in shape if dim != 1]
        if len(merged) != len(sizes) or sum(map(ne, map(self.size, merged), sizes)) > 1:
            return None
        return tuple(() if dim == 1 else merged.pop(0) for dim in shape)

    def place(self, shape: Shape, beside: Layout) -> Layout | None:
        """The layout of an external tensor of `shape`, broadcast against a value laid out as `beside`."""
        for template in (beside, self.input, self.view):
            if len(template) == len(beside) >= len(shape) and broadcast([template, beside]) == template:
                pairs = list(zip(shape, template[len(template) - len(shape) :], strict=True))
                if all(dim in (1, self.size(merged)) for dim, merged in pairs):
                    return tuple(() if dim == 1 else merged for dim, merged in pairs)
        return None

    def norm_axes(self, over: Axes) -> tuple[tuple[int, ...], int | None] | None:
        """The input's axes and the number of groups for statistics over the frame's axes `over`, or None."""
        axes, groups = [], None
        for axis, merged in enumerate(self.input):
            kept = tuple(part for part in merged if part not in over)
            if len(kept) == len(merged):
                continue
            axes.append(axis)
            if kept:
                groups = elements([self.size(kept)])
                if axis != 1 or groups is None or kept != merged[: len(kept)]:
                    return None
        return tuple(axes), groups


def broadcast(layouts: list[Layout]) -> Layout | None:
    """The layout of an elementwise result.

    None if different axes would be aligned, or one would occur twice.
    """
    rank = max(map(len, layouts))
    columns = zip(*(((),) * (rank - len(layout)) + layout for layout in layouts), strict=True)
    choices = [set(column) - {()} or {()} for column in columns]
    result = tuple(next(iter(choice)) for choice in choices)
    axes = [axis for merged in result for axis in merged]
    return result if all(len(choice) == 1 for choice in choices) and len(set(axes)) == len(axes) else None
