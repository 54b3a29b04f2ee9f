"""The outputs of the original in float32, against which its 16-bit forms are judged."""

import math
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from normfuse.driver.options import Options
from normfuse.errors import NormfuseError
from normfuse.frontends.torch.copying import first_line, is_ours
from normfuse.modules.rescaled.plan import LayerPlan
from normfuse.modules.rescaled.stand_ins import CastView, Use
from normfuse.report.progress import stage
from normfuse.report.wording import counted
from normfuse.verification import Gates, Verdict, hold_to_budget
from normfuse.verification.arrays import Arrays
from normfuse.verification.torch.calls import leaves_by_path

_EXACT = 1e-4
"""The error allowed for rescaling alone, which has to round a norm's weight that is stored as an offset."""
_MOST_ELEMENTS = 1 << 19
"""The most elements compared in one output.

A larger one, such as a long text's logits, is sampled by rows.
"""

Run = Callable[[Use], Any]


class Reference:
    """The original model's outputs, kept on disk so that neither they nor the model need stay in memory."""

    def __init__(self, run: Run, uses: Mapping[str, Use]) -> None:
        """Run the original and store its outputs. `uses` has the calls, by the name that messages use."""
        self.uses, self._file = uses, tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        with stage("Running the original"):
            for origin, use in uses.items():
                with running(f"The {origin} does not fit the model"):
                    pickle.dump(_arrays(run(use)), self._file)

    def judge(self, run: Run, gates: Gates, precision: str | None) -> Verdict:
        """Compare the outputs of `run` with the stored ones.

        With no `precision` and no limits in `gates`, they may differ only by rounding.
        """
        if precision is None and not gates.allows_loss and gates.tolerance is None:
            gates = Gates(_EXACT)
        self._file.seek(0)
        expected = (pickle.load(self._file) for _ in self.uses)
        with stage("Checking"):
            found = (_arrays(run(use)) for use in self.uses.values())
            return hold_to_budget(expected, found, gates, precision, list(self.uses))

    def judge_rescaled(self, model: nn.Module, options: Options) -> Verdict:
        """Judge a rescaled model.

        If it is not converted, it must be exact and also survive a float16 cast.
        """
        if options.dtype:
            return self.judge(CastView(model, None).run, options.gates, options.dtype)
        halved = self.judge(CastView(model, torch.float16).run, Gates(), "float16")
        return halved and self.judge(CastView(model, torch.float32).run, options.gates, None)


def best_of(
    plans: Iterable[LayerPlan], check: Callable[[LayerPlan], Verdict | None]
) -> tuple[LayerPlan, Verdict | None]:
    """The first plan that is well within its budget, or else the closest one, with its verdict.

    A plan with an obstacle is returned only if every plan has one.
    """
    tried: list[tuple[LayerPlan, Verdict | None]] = []
    for plan in plans:
        if all(plan != other for other, _ in tried):
            tried.append((plan, verdict := None if plan.obstacle else check(plan)))
            if not plan.obstacle and (verdict is None or (verdict and _share_of_budget(verdict) <= 1 / 2)):
                return tried[-1]
    return min(tried, key=lambda each: (each[1] is None, not each[1], _share_of_budget(each[1])))


def _share_of_budget(verdict: Verdict | None) -> float:
    outputs = () if verdict is None else verdict.outputs
    return max(
        (each.relative_error / each.budget for each in outputs if each.relative_error > 0 < each.budget),
        default=0,
    )


@contextmanager
def running(failure: str) -> Iterator[None]:
    """Turns an error of the model's code, or of an operator that it calls, into a refusal."""
    try:
        yield
    except Exception as error:
        if isinstance(error, NormfuseError) or (is_ours(error) and not isinstance(error, RuntimeError)):
            raise
        raise NormfuseError(f"{failure} ({first_line(error)}).") from error


def notes_on(plan: LayerPlan) -> Iterator[str]:
    if plan.weights:
        yield (
            f"Rescaled {counted(len(plan.weights), 'weight')} in the model's own layers, so hidden states "
            "and the values between layers may have another scale."
        )
    if not plan.is_exact:
        yield "An epsilon or a small addend cannot follow its sum, so the rescaling is close, and not exact."
    if layers := list(filter(None, plan.adapters)):
        yield f"In float32, between casts: {counted(len(layers), 'layer')}, first {layers[0]}."
    if plan.unseen:
        count = counted(len(plan.unseen), "parameter")
        yield f"No input uses {count}, first {plan.unseen[0]}, so those are neither measured nor checked."


def _arrays(result: Any) -> Arrays:
    leaves = leaves_by_path("output", result)
    return {name: _thinned(leaf.detach()) for name, leaf in leaves if isinstance(leaf, torch.Tensor)}


def _thinned(tensor: torch.Tensor) -> np.ndarray:
    if tensor.numel() > _MOST_ELEMENTS and tensor.dim() > 1 and tensor.is_floating_point():
        step = math.ceil(tensor.numel() / _MOST_ELEMENTS)
        # The peak is NaN or infinite after an overflow in any row, also in one that is left out.
        tensor = tensor[..., (tensor.shape[-2] - 1) % step :: step, :] + 0 * tensor.max()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)
