"""Convert a module in its own layers, by the first plan that passes its check."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from normfuse import verification
from normfuse.driver.checkpoints.reference import Reference, best_of, notes_on, running
from normfuse.driver.options import Options
from normfuse.errors import NormfuseError
from normfuse.frontends.torch import probing, trees
from normfuse.frontends.torch.accepting import accept_module, as_call
from normfuse.frontends.torch.copying import own_copy, private_copy
from normfuse.modules import boundary, forward
from normfuse.modules.job import UsingModule
from normfuse.modules.plain.checkpoints import refuse_saving
from normfuse.modules.rescaled.adapter import Adapter
from normfuse.modules.rescaled.plan import NO_CHECKPOINT, LayerPlan, Planner, apply
from normfuse.modules.rescaled.stand_ins import FLOATS, CastView, Use
from normfuse.passes.committer import skips
from normfuse.passes.precision.convert import CONVERT, RESCALE
from normfuse.passes.precision.findings import Conversion
from normfuse.report.progress import stage
from normfuse.verification import Verdict


class NotInLayers(NormfuseError):
    """The module's own layers cannot hold the conversion. The message says why."""


@dataclass(frozen=True)
class ConvertedModule:
    model: nn.Module
    inputs: list[Any]
    """The example and the samples, as the model takes them."""
    conversion: Conversion
    notes: list[str]
    _options: Options
    _reference: Reference | None
    _verdict: Verdict | None

    def conclude(self, optimized: nn.Module, exact: Verdict) -> Verdict:
        """The final verdict on `optimized`, which the exact passes made from `model`.

        `exact` is the verdict on those passes alone.
        """
        dtype = self._options.dtype
        if dtype is None or self._reference is None or self._verdict is None:
            return exact
        whole = self._reference.judge(partial(_natively, private_copy(optimized)), self._options.gates, dtype)
        if not whole:
            raise NotInLayers(f"With its norms folded, it misses the budget. {whole.cause}")
        whole = replace(whole, cases=self._verdict.cases, regions=exact.regions, notes=exact.notes)
        return whole if exact else replace(whole, status=exact.status, cause=exact.cause)


def convert(model: nn.Module, inputs: Sequence[Any], options: Options) -> ConvertedModule:
    """Rescale and convert a copy of a module in its own layers, or raise `NotInLayers`.

    `inputs` are the example and the samples, or one function that uses the model.
    """
    _require_plain_layers(model := accept_module(model), options)
    if not callable(inputs[0]):
        as_call(inputs[0])  # It refuses a missing example.
    origins = ("example", *(f"sample {number}" for number in range(1, len(inputs))))
    uses = {origin: _as_use(each) for origin, each in zip(origins, inputs, strict=True)}
    try:
        with probing.neutral_modes(), running("Its code does not run in a 16-bit type"):
            reference = Reference(_in_float32(model).run, uses) if options.verify else None
            with stage("Measuring ranges"):
                planner = Planner(model, list(uses.values()), adapts=True)
            plan, verdict = _first_sound(planner, partial(_check, model, inputs, reference, options), options)
            converted = _converted(model, plan, options)
    except NormfuseError as refusal:
        raise NotInLayers(str(refusal)) from refusal
    findings = plan.findings if options.dtype else replace(plan.findings, wide=())
    conversion = Conversion(options.dtype or "float16", options.dtype is not None, len(uses), findings)
    given = [_as_taken(each, plan, options.dtype) for each in inputs]
    return ConvertedModule(converted, given, conversion, list(notes_on(plan)), options, reference, verdict)


def mark_as_traced(model: nn.Module, cause: str) -> str:
    """Keep a module whose traced graphs alone were converted from being saved as a checkpoint.

    Returns a note for the report.
    """
    refuse_saving(model, NO_CHECKPOINT)
    return f"Its parameters stay float32, and only its traced graphs are rescaled and converted. {cause}"


def _require_plain_layers(model: nn.Module, options: Options) -> None:
    names = (RESCALE, CONVERT, *(name for name, _ in model.named_modules() if name))
    if any(skips(glob, name) for glob in options.globs for name in names):
        raise NotInLayers("--skip keeps a part of it in float32.")
    if any(isinstance(layer, fx.GraphModule) for layer in model.modules()) or forward.half_types(model):
        raise NotInLayers("Its code is a graph.")
    if getattr(next(model.parameters(), None), "dtype", None) not in FLOATS:
        raise NotInLayers("It has no parameters of float32 or a narrower type.")


def _first_sound(
    planner: Planner, check: Callable[[LayerPlan], Verdict | None], options: Options
) -> tuple[LayerPlan, Verdict | None]:
    is_cast = options.dtype == "bfloat16"
    for plans in [[planner.cast()]] if is_cast else planner.for_module(is_exact=options.dtype is None):
        plan, verdict = best_of(plans, check)
        if verdict or (verdict is None and not plan.obstacle):
            return plan, verdict
    raise NormfuseError(f"In its own layers {plan.obstacle}." if verdict is None else verdict.cause)


def _converted(model: nn.Module, plan: LayerPlan, options: Options) -> nn.Module:
    """A copy of the model with the plan applied.

    It shares the original's parameters until each is converted.
    """
    shared = {
        id(each): nn.Parameter(each.detach(), False) for each in model.parameters() if each.dtype in FLOATS
    }
    converted = own_copy(model, shared)
    forward.uninstall(converted)
    apply(plan, converted, getattr(torch, options.dtype) if options.dtype else None)
    return converted


def _check(
    model: nn.Module, inputs: Sequence[Any], reference: Reference | None, options: Options, plan: LayerPlan
) -> Verdict | None:
    converted = _converted(model, plan, options)
    if reference is None:  # Some code runs in bfloat16 and not in float16, such as a fill with -1e9.
        CastView(converted, None).run(_as_use(inputs[0]))
        return None
    verdict = reference.judge_rescaled(converted, options)
    if not verdict or any(each.dtype in boundary.HALF_TYPES for each in model.parameters()):
        return verdict
    # The verifier also varies the inputs, and compares side effects. It needs an original in float32.
    example, *samples = inputs
    if callable(example):
        model, converted, example = UsingModule(model, example), UsingModule(converted, example), ()
    given: dict[str, Any] = {"shapes": options.shapes, "samples": samples or None, "gates": options.gates}
    return verification.compare_outputs(model, converted, example, dtype=options.dtype, **given)


def _in_float32(model: nn.Module) -> CastView:
    cast = CastView(model, torch.float32)
    Adapter.install(cast.module, {})
    return cast


def _as_use(example: Any) -> Use:
    if callable(example):
        return example

    def use(model: nn.Module) -> Any:
        args, kwargs = trees.clone(as_call(example))
        return model(*args, **kwargs)

    return use


def _natively(model: nn.Module, use: Use) -> Any:
    with probing.neutral_modes(), torch.no_grad():
        return use(model)


def _as_taken(example: Any, plan: LayerPlan, dtype: str | None) -> Any:
    """The example cast to the 16-bit type.

    It is left alone if the model's adapter multiplies a tensor, since an input may only fit after that.
    """
    if callable(example) or dtype is None or plan.adapters.get(""):
        return example
    args, kwargs = boundary.to_half(boundary.to_float32(as_call(example)), getattr(torch, dtype))
    return kwargs or args
