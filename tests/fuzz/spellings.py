"""Random spellings of a norm, and the same with one edit, which makes a look-alike of it."""

import math
import random
from dataclasses import dataclass
from itertools import count

import torch

from tests.fuzz import layers
from tests.fuzz import operators as op
from tests.fuzz.net import Net, Tensor, Unfit
from tests.fuzz.parameters import biases, epsilon, is_half, weights

_FAMILIES = (
    (op.add, op.sub, op.mul, op.div),
    (op.sqrt, op.rsqrt, op.reciprocal, op.absolute, op.neg, op.relu),
    (op.reduce_mean, op.reduce_sum, op.reduce_max, op.length, op.sum_of_squares, op.variance),
)


@dataclass(frozen=True)
class Meaning:
    kinds: frozenset[str]
    """What the norm may be called: an instance norm of sequences is also a layer norm over the last axis."""
    standard: bool
    """Whether torch and ONNX both have an operator for it."""


def random_spelling(seed, edit_at=None):
    """A net that is one norm, what that norm is, and how many steps it has to edit."""
    for attempt in count(seed * 1000):
        dice = Net(seed=attempt)
        dynamic = dice.chance(0.3)
        net = Net(feeds=1 + dynamic, seed=dice.random.getrandbits(32))
        side, square = net.choose(3, 4, 4, 6), net.chance(0.6)
        shape = [side if square else net.choose(2, 3, 4, 6) for _ in range(net.choose(2, 3, 3, 4, 4))]
        if dynamic:
            shape = [(n, 5 + 2 * bool(a)) if a == 0 or net.chance(0.3) else n for a, n in enumerate(shape)]
        x = net.input(shape, net.choose(*[torch.float32] * 6, torch.float16, torch.bfloat16))
        speller = Speller(net, edit_at, others=[net.input(shape, x.dtype)])
        try:
            y, meaning = speller.norm(x)
        except Unfit:
            if speller.is_edited:
                raise
        else:
            return net.output(y), meaning, speller.steps


def random_corruption(seed, edit):
    steps = random_spelling(seed)[2]
    for attempt in count(edit):
        try:
            return random_spelling(seed, (attempt % steps, attempt))[0]
        except Unfit:
            continue


class Speller:
    """Every step goes through `do`, where the one that `edit_at` names, as (step, seed), is corrupted."""

    def __init__(self, net, edit_at=None, others=()):
        self.net, self.steps, self.is_edited = net, 0, False
        self._edit_at, self._seen = edit_at, list(others)

    def do(self, function, *args):
        if self._edit_at and self.steps == self._edit_at[0]:
            self.is_edited = True
            result = self._edit(random.Random(self._edit_at[1]), function, list(args))
        else:
            result = function(*args)
        self.steps += 1
        self._seen += [
            value for value in (*args, result) if isinstance(value, Tensor) and not op.is_size(value)
        ]
        return result

    def _edit(self, dice, function, args):
        family = next((family for family in _FAMILIES if function in family), ())
        edit = dice.choice(["argument"] * 5 + ["operator"] * 3 + ["swap", "skip", "expose", "insert"])
        if edit == "operator" and family:
            return dice.choice([other for other in family if other is not function])(*args[:3])
        if edit == "swap" and function in (op.sub, op.div):
            return function(*args[::-1])
        if edit == "skip" and isinstance(args[0], Tensor) and not op.is_size(args[0]):
            return args[0]
        if edit == "expose":
            return self.net.output(function(*args)).outputs[-1]
        if edit == "insert":
            return dice.choice((op.absolute, op.relu, op.neg, _reverse_axes, _nudge))(function(*args))
        index = dice.randrange(len(args))
        args[index] = self._other(dice, function, args[index], args[0])
        return function(*args)

    def _other(self, dice, function, old, x):
        if isinstance(old, bool):
            return not old
        if isinstance(old, Tensor) and not op.is_size(old):
            fitting = [value for value in self._seen if value.dtype == old.dtype and value is not old]
            if function not in _FAMILIES[0]:
                fitting = [value for value in fitting if value.shape == old.shape]
            return dice.choice([*fitting, _reverse_axes(old)])
        if function in _FAMILIES[2] and isinstance(old, list):
            return sorted(set(old) ^ {dice.randrange(x.rank)}) or [(old[0] + 1) % x.rank]
        if function in (op.transpose, op.reshape) and isinstance(old, list):
            return dice.sample(old, len(old))
        if function is op.unsqueeze:
            return dice.randrange(x.rank + 1)
        if isinstance(old, int | float) and function in (*_FAMILIES[0], op.power, op.clip):
            if function is op.add and x is not old and dice.random() < 0.3:
                return op.absolute(weights(x, x.shape[-1] or 1))
            return dice.choice([-old, old + 1, old * 2, old * 1.001])
        raise Unfit

    def norm(self, x):
        """A random norm of `x` in a random spelling, and its meaning."""
        net, dtype = self.net, x.dtype
        kind = net.choose("layer", "layer", "layer", "RMS", "RMS", "L2", "group", "group", "instance")
        axes, along, groups = self._geometry(x, kind)
        self.eps, self.place = epsilon(x), net.choose(*["inside"] * 4, "outside", "floor")
        self.place = net.choose("floor", "floor", "inside", "outside") if kind == "L2" else self.place
        widened = is_half(dtype) and net.chance(0.7)
        wide = self.do(op.cast, x, torch.float32) if widened else x
        early = not widened or net.chance(0.5)
        weight, bias, run_time = self._parameters(wide if early else x, along)
        if early and kind in ("layer", "instance") and net.chance(0.15):
            y = self._keras(wide, axes, weight, bias)
        else:
            y = self._grouped(wide, groups) if groups else self._placed(wide, axes, kind)
            y = y if early else self.do(op.cast, y, dtype)
            y = self._either(op.mul, y, weight) if weight else y
            y = self._either(op.add, y, bias) if bias else y
        y = self.do(op.cast, y, dtype) if widened and early else y
        return y, self._meaning(x, kind, axes, groups, plain=not (run_time or widened))

    def _meaning(self, x, kind, axes, groups, plain):
        kinds = {f"{kind} norm"}
        if groups and groups in (1, x.shape[1]):
            kinds.add("layer norm" if groups == 1 else "instance norm")
        if "instance norm" in kinds or (kind == "layer" and axes == list(range(2, x.rank))):
            kinds |= {"layer norm", "instance norm"}
        # With a tiny epsilon, the instance norm operators are less accurate than the spelling.
        trailing = kind in ("layer", "RMS") and axes[-1] == x.rank - 1
        has_operator = trailing or (kind == "instance" and self.eps > 1e-6)
        return Meaning(frozenset(kinds), has_operator and plain and self.place == "inside")

    def _geometry(self, x, kind):
        """The axes of the statistics, those of the weight, and the number of groups."""
        net, last, groups = self.net, x.rank - 1, None
        if kind in ("group", "instance"):
            if x.rank < 3 or not x.shape[1]:
                raise Unfit
            axes, along = list(range(2, x.rank)), [1]
            if kind == "group":
                groups = net.choose(*(n for n in (1, 2, 2, 2, 3, 3, x.shape[1]) if x.shape[1] % n == 0))
        else:
            axes = along = net.choose([last], [last], [min(1, last)], list(range(max(last - 1, 1), x.rank)))
        if not axes or not all(x.shape[axis] for axis in along) or all(x.shape[axis] == 1 for axis in axes):
            raise Unfit
        return axes, along, groups

    def _parameters(self, x, along):
        net = self.net
        shape = [x.shape[axis] if axis in along else 1 for axis in range(x.rank)]
        if None in shape:
            raise Unfit
        if net.chance(0.15):
            batch = tuple(sample.shape[0] for sample in x.samples) if x.shape[0] is None else x.shape[0]
            weight, bias = (net.input([batch, *shape[1:]], x.dtype) for _ in range(2))
            run_time = True
        else:
            shape, run_time = shape[net.choose(along[0], 0) :], False
            weight, bias = weights(x, shape, divisor=True), biases(x, shape)
        weight = self._either(op.add, weight, 1.0) if net.chance(0.2) else weight
        return weight if net.chance(0.8) else None, bias if net.chance(0.7) else None, run_time

    def _either(self, function, a, b):
        return self.do(function, *self.net.choose((a, b), (b, a)))

    def _placed(self, x, axes, kind):
        """In place, or with its one axis moved to the end and back."""
        if axes != [1] or x.rank < 3 or self.net.chance(0.5):
            return self._core(x, axes, kind)
        there, back = [0, *range(2, x.rank), 1], [0, x.rank - 1, *range(1, x.rank - 1)]
        return self.do(op.transpose, self._core(self.do(op.transpose, x, there), [x.rank - 1], kind), back)

    def _grouped(self, x, groups):
        net, (batch, channels, *space) = self.net, op.sizes(x)
        if self.place == "inside" and net.chance(0.15):
            return self.do(layers.group_norm, x, groups, None, None, self.eps)
        dims = net.choose([-1], [channels // groups, -1], [channels // groups, *space])
        view = self.do(op.reshape, x, [batch, groups, *dims])
        y = self._core(view, list(range(2, view.rank)), "instance")
        return self.do(op.reshape_like, y, x) if net.chance(0.5) else self.do(op.reshape, y, op.sizes(x))

    def _core(self, x, axes, kind):
        if self.net.chance(0.15) and (native := self._native(x, axes, kind)):
            return native
        if kind == "L2":
            return self._divide(x, self._sum_of_squares(x, axes), axes)
        if kind == "RMS":
            return self._divide(x, self._mean(self._square(x), axes))
        mean = self._mean(x, axes)
        centred = self._centre(x, mean)
        return self._divide(centred, self._variance(x, axes, mean, centred))

    def _native(self, x, axes, kind):
        trailing = axes[-1] == x.rank - 1
        if kind == "L2" and len(axes) == 1 and self.place == "floor":
            return self.do(layers.normalize, x, axes[0], self.eps)
        if self.place != "inside" or kind == "L2" or not trailing:
            return None
        if kind == "instance":
            return self.do(layers.instance_norm, x, None, None, self.eps)
        if kind == "RMS":
            return self.do(layers.rms_norm, x, len(axes), None, self.eps)
        return self.do(layers.layer_norm, x, len(axes), None, None, self.eps)

    def _keras(self, x, axes, weight, bias):
        """x * k + (bias - mean * k)"""
        mean = self._mean(x, axes)
        k = self._inverse_root(self._variance(x, axes, mean, self._centre(x, mean)))
        k = self._either(op.mul, k, weight) if weight else k
        moved = self._either(op.mul, mean, k)
        offset = self.do(op.sub, bias, moved) if bias else self.do(op.neg, moved)
        return self._either(op.add, self._either(op.mul, x, k), offset)

    def _reduce(self, function, x, axes, *options):
        """With the axes kept, or dropped and then restored."""
        if self.net.chance(0.75):
            return self.do(function, x, axes, True, *options)
        y = self.do(function, x, axes, False, *options)
        if self.net.chance(0.3):
            return self.do(op.reshape, y, [1 if a in axes else n for a, n in enumerate(op.sizes(x))])
        for axis in axes:
            y = self.do(op.unsqueeze, y, axis)
        return y

    def _mean(self, x, axes):
        form = self.net.choose("mean", "mean", "mean", "sum", "by axis")
        # A narrow type cannot hold a run-time count, or the reciprocal of a fixed one, closely enough.
        narrow = is_half(x.dtype)
        if form == "mean" or (narrow and not all(x.shape[axis] for axis in axes)):
            return self._reduce(op.reduce_mean, x, axes)
        if form == "by axis":
            for axis in axes:
                x = self._reduce(op.reduce_mean, x, [axis])
            return x
        total, n = self._reduce(op.reduce_sum, x, axes), op.elements(x, axes)
        if op.is_size(n) or narrow or self.net.chance(0.6):
            return self.do(op.div, total, n)
        return self._either(op.mul, total, 1 / n)

    def _square(self, x):
        if self.net.chance(0.5):
            return self.do(op.mul, x, x)
        return self.do(op.power, self.do(op.absolute, x) if self.net.chance(0.1) else x, 2)

    def _centre(self, x, mean):
        return (
            self.do(op.sub, x, mean)
            if self.net.chance(0.8)
            else self._either(op.add, x, self.do(op.neg, mean))
        )

    def _sum_of_squares(self, x, axes):
        if self.net.chance(0.3):
            return self._reduce(op.sum_of_squares, x, axes)
        return self._reduce(op.reduce_sum, self._square(x), axes)

    def _variance(self, x, axes, mean, centred):
        net, form = self.net, self.net.choose("centred", "centred", "again", "moments", "var", "unbiased")
        if form == "moments":
            spread = self.do(op.sub, self._mean(self._square(x), axes), self._square(mean))
            return self.do(op.clip, spread, 0.0) if is_half(x.dtype) or net.chance(0.5) else spread
        if form in ("var", "unbiased"):
            fixed = math.prod(x.shape[axis] or 0 for axis in axes) > 1
            return self._reduce(op.variance, net.choose(x, centred), axes, int(form == "unbiased" and fixed))
        if form == "again":
            centred = net.choose(self._centre(x, self._mean(x, axes)), self.do(op.sub, mean, x))
        return self._mean(self._square(centred), axes)

    def _root(self, square):
        return self.do(op.sqrt, square) if self.net.chance(0.7) else self.do(op.power, square, 0.5)

    def _divisor(self, square, length=None):
        if self.place == "inside":
            return self._root(self._either(op.add, square, self.eps))
        root = length or self._root(square)
        return (
            self.do(op.clip, root, self.eps)
            if self.place == "floor"
            else self._either(op.add, root, self.eps)
        )

    def _inverse_root(self, square):
        form = self.net.choose("rsqrt", "power", "reciprocal", "one over")
        if self.place == "inside" and form in ("rsqrt", "power"):
            under = self._either(op.add, square, self.eps)
            return self.do(op.rsqrt, under) if form == "rsqrt" else self.do(op.power, under, -0.5)
        divisor = self._divisor(square)
        return self.do(op.div, 1.0, divisor) if form == "one over" else self.do(op.reciprocal, divisor)

    def _divide(self, x, square, length_axes=None):
        if length_axes and self.place != "inside" and self.net.chance(0.5):
            return self.do(op.div, x, self._divisor(square, self._reduce(op.length, x, length_axes)))
        if self.net.chance(0.5):
            return self.do(op.div, x, self._divisor(square))
        return self._either(op.mul, x, self._inverse_root(square))


def _reverse_axes(x):
    return op.transpose(x, range(x.rank)[::-1]) if x.rank > 1 else op.neg(x)


def _nudge(x):
    return op.add(x, 0.25)
