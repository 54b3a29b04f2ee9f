"""Errors against the noise floor or layer by layer, and ranges against depth, as SVG."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from normfuse.passes.precision.findings import LayerPeak
from normfuse.passes.rounding import LARGEST
from normfuse.report.markup import Markup, element
from normfuse.report.wording import figure
from normfuse.verification.verdict import Comparison, LayerError

_WIDTH, _HEIGHT = 760, 380
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 730, 16, 326
_MOST_TICKS = 9
_MOST_COLUMNS = 160


@dataclass(frozen=True)
class Point:
    label: str
    comparison: Comparison
    is_output: bool


@dataclass(frozen=True)
class _Scale:
    """A logarithmic scale from 10**low, where zero is drawn, to 10**high, where NaN and infinity are."""

    low: int
    high: int

    def share(self, value: float) -> float:
        if value == math.inf:
            return 1.0
        return (math.log10(value) - self.low) / (self.high - self.low) if value > 0 else 0.0

    def x(self, value: float) -> float:
        return round(_LEFT + self.share(value) * (_RIGHT - _LEFT), 1)

    def y(self, value: float) -> float:
        return round(_BOTTOM - self.share(value) * (_BOTTOM - _TOP), 1)

    def ticks(self) -> Iterator[tuple[float, str]]:
        step = math.ceil((self.high - self.low) / _MOST_TICKS)
        yield 0.0, "0"
        for power in range(self.low + step, self.high - step + 1, step):
            yield float(f"1e{power}"), f"1e{power}"
        yield math.inf, "NaN"


def errors_against_noise(points: Sequence[Point]) -> Markup:
    found = [point.comparison for point in points]
    scale = _scale_for(value for each in found for value in (each.error, each.noise, each.tolerance))
    outputs_on_top = sorted(points, key=lambda point: point.is_output)
    return element(
        "svg",
        *_axes(scale),
        *(_tolerance(point.comparison, scale) for point in points if point.comparison.tolerance >= 0),
        *(_dot(point, scale) for point in outputs_on_top),
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        role="img",
        aria_label="Verification errors against the noise floor",
    )


def errors_by_layer(layers: Sequence[LayerError]) -> Markup:
    scale = _scale_for(layer.error for layer in layers)
    step = (_RIGHT - _LEFT) / len(layers)
    places = [(round(_LEFT + (i + 0.5) * step, 1), scale.y(layer.error)) for i, layer in enumerate(layers)]
    parts = []
    for value, label in scale.ticks():
        parts.append(element("path", d=f"M{_LEFT} {scale.y(value)}H{_RIGHT}", class_="grid"))
        parts.append(element("text", label, x=_LEFT - 10, y=scale.y(value) + 4, text_anchor="end"))
    parts.append(element("text", "layer", x=(_LEFT + _RIGHT) / 2, y=_BOTTOM + 28, text_anchor="middle"))
    parts.append(element("path", d="M" + "L".join(f"{x} {y}" for x, y in places)))
    for layer, (x, y) in zip(layers, places, strict=True):
        hint = element("title", f"{layer.name}: error {layer.error:.2g}, adds {layer.added:.2g}")
        parts.append(element("circle", hint, cx=x, cy=y, r=3, class_="fused"))
    return element("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label="Error by layer")


def peaks_by_depth(layers: Sequence[LayerPeak]) -> Markup:
    """Plot each layer's peak before and after rescaling.

    In a deep model a column shows the highest of several.
    """
    size, limit = math.ceil(len(layers) / _MOST_COLUMNS), LARGEST["float16"]
    columns = [layers[start : start + size] for start in range(0, len(layers), size)]
    peaks = [(max(each, key=lambda p: p.before), max(p.after for p in each)) for each in columns]
    scale = _scale_for([limit, *(layer.before for layer, _ in peaks), *(after for _, after in peaks)])
    step = (_RIGHT - _LEFT) / len(peaks)
    parts = []
    for value, label in list(scale.ticks())[1:-1]:
        parts.append(element("path", d=f"M{_LEFT} {scale.y(value)}H{_RIGHT}", class_="grid"))
        parts.append(element("text", label, x=_LEFT - 10, y=scale.y(value) + 4, text_anchor="end"))
    parts.append(element("path", d=f"M{_LEFT} {scale.y(limit)}H{_RIGHT}", class_="diagonal"))
    parts.append(element("text", "depth", x=(_LEFT + _RIGHT) / 2, y=_BOTTOM + 28, text_anchor="middle"))
    for index, (layer, after) in enumerate(peaks):
        x = round(_LEFT + (index + 0.5) * step, 1)
        hint = element("title", f"{layer.name}: {layer.before:.3g} before, {after:.3g} after")
        tone = "different" if layer.before > limit else "before"
        parts.append(element("circle", hint, cx=x, cy=scale.y(layer.before), r=3.5, class_=tone))
        if after:
            parts.append(element("circle", hint, cx=x, cy=scale.y(after), r=2.5, class_="fused"))
    return element("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label="Range by depth")


def _scale_for(figures: Iterable[float]) -> _Scale:
    powers = [math.log10(each) for each in figures if 0 < each < math.inf] or [-7.0]
    return _Scale(math.floor(min(powers)) - 1, math.ceil(max(powers)) + 1)


def _axes(scale: _Scale) -> Iterator[Markup]:
    for value, label in scale.ticks():
        x, y = scale.x(value), scale.y(value)
        yield element("path", d=f"M{x} {_TOP}V{_BOTTOM}M{_LEFT} {y}H{_RIGHT}", class_="grid")
        yield element("text", label, x=_LEFT - 10, y=y + 4, text_anchor="end")
        if value < math.inf:
            yield element("text", label, x=x, y=_BOTTOM + 22, text_anchor="middle")
    yield element("path", d=f"M{_LEFT} {_BOTTOM}L{_RIGHT} {_TOP}", class_="diagonal")
    yield element("text", "noise floor", x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 8, text_anchor="middle")
    upright = f"translate(12 {(_TOP + _BOTTOM) / 2}) rotate(-90)"
    yield element("text", "error", transform=upright, text_anchor="middle")


def _tolerance(comparison: Comparison, scale: _Scale) -> Markup:
    x, y = scale.x(comparison.noise), scale.y(comparison.tolerance)
    return element("path", d=f"M{x - 5} {y}h10", class_="tolerance")


def _dot(point: Point, scale: _Scale) -> Markup:
    found = point.comparison
    error, noise, tolerance = map(figure, (found.error, found.noise, found.tolerance))
    hint = f"{point.label}: error {error}, noise {noise}, tolerance {tolerance}"
    return element(
        "circle",
        element("title", hint),
        cx=scale.x(found.noise),
        cy=scale.y(found.error),
        r=7 if point.is_output else 4,
        class_=f"{found.status} {'output' if point.is_output else 'region'}",
    )
