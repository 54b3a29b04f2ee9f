"""Timing rewrites on the user's device at the example's shapes: the layout, each kernel, the whole graph.

Each finding is a `KernelTrial` at a site, which the next compilation acts on.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

from normfuse.driver.tuning.choice import KernelCall, trial_of
from normfuse.driver.tuning.graphs import layout_trial, loss_of
from normfuse.frontends.job import Attempt
from normfuse.passes.trials import KernelTrial, Trials, site_of
from normfuse.verification.inputs.signature import Shapes
from normfuse.verification.obstacles import is_obstacle
from normfuse.verification.running.runner import is_torch
from normfuse.verification.verdict import Status, Verdict

_GIVEN_UP = (("fold", "merge"), ("bake", "fuse", "layout"))
"""The groups of passes to turn off, in order, in a graph that got slower.

Folds go first, since every other rewrite has already been timed on its own.
"""


@dataclass
class Tuner:
    target: str
    attempt_with: Callable[[Trials], Attempt]
    shapes: Shapes | None
    is_checked: bool
    """True if a check follows. Without one, a CPU's kernels need not be built before their first call."""
    trials: dict[str, KernelTrial] = field(default_factory=dict)
    _latest: Attempt | None = None
    _elsewhere: str | None = None
    _distinct: dict[Hashable, KernelTrial] = field(default_factory=dict)

    def tuned(self, attempt: Attempt) -> Attempt:
        """Run all trials, and return an attempt that follows them.

        If memory runs out, the rest keep their defaults.
        """
        if not attempt.changes or self.target == "portable":
            return attempt
        frontend = import_module(f"{__name__}.{'torch' if is_torch(attempt.changes[0].before) else 'onnx'}")
        self._latest = attempt
        try:
            with frontend.running():
                attempt = self._try_all(frontend, attempt)
        except Exception as error:
            if not is_obstacle(error):
                raise
            return self._attempt()
        # A live module runs the rewrites of its latest attempt, even one that was made only to be timed.
        return attempt if attempt is self._latest else self._attempt()

    def _attempt(self, supposed: Trials | None = None) -> Attempt:
        self._latest = self.attempt_with({**self.trials, **(supposed or {})})
        return self._latest

    def _try_all(self, frontend: Any, attempt: Attempt) -> Attempt:
        attempt = self._try_calls(frontend, self._try_layouts(frontend, attempt))
        for passes in _GIVEN_UP:
            if not self._give_up_where_slower(frontend, attempt, passes):
                break
            attempt = self._try_calls(frontend, self._attempt())
        return attempt

    def _try_layouts(self, frontend: Any, attempt: Attempt) -> Attempt:
        graphs = frontend.whole_graphs(attempt, self.target, self.shapes)
        offers = {site_of(graph.labels[0], "layout"): graph for graph in graphs if graph.offers_layout}
        if not offers:
            return attempt
        laid_out = self._attempt(dict.fromkeys(offers, KernelTrial()))
        for graph in frontend.whole_graphs(laid_out, self.target, self.shapes):
            site = site_of(graph.labels[0], "layout")
            if site in offers and (trial := layout_trial(offers[site], graph)):
                self.trials[site] = trial
        return self._attempt() if self.trials else attempt

    def _try_calls(self, frontend: Any, attempt: Attempt) -> Attempt:
        """Time each kernel call, and then any new ones that take over the work of rejected calls."""
        offered = set(self.trials)
        while sites := frontend.sites_to_try(attempt, self.target == "cuda" or self.is_checked) - offered:
            offered |= sites
            known = dict(self.trials)
            frontend.visit_kernel_calls(attempt, self._attempt, self.shapes, self.try_out)
            if any(trial != known.get(site, KernelTrial()) for site, trial in self.trials.items()):
                attempt = self._attempt()
        return attempt

    def try_out(self, call: KernelCall) -> None:
        if call.device != self.target:
            self._elsewhere = call.device
            return
        if (key := (call.spec, call.conditions)) not in self._distinct:
            self._distinct[key] = trial_of(call)
        self.trials.setdefault(call.site, self._distinct[key])

    def _give_up_where_slower(self, frontend: Any, attempt: Attempt, passes: tuple[str, ...]) -> bool:
        """Vetoes these passes in each graph that is slower than its original. True if there is one."""
        vetoes: dict[str, KernelTrial] = {}
        for graph in frontend.whole_graphs(attempt, self.target, self.shapes):
            if loss := loss_of(graph):
                vetoes |= {site_of(label, name): loss for label in graph.labels for name in passes}
        self.trials |= vetoes
        return bool(vetoes)

    def qualified(self, verdict: Verdict) -> Verdict:
        """Make a passing verdict inconclusive if the check ran on another device than the target."""
        if not verdict or self._elsewhere is None:
            return verdict
        cause = (
            f"The result agrees on {self._elsewhere}, where the model is, but no {self.target} kernel has "
            f"run, so move the model and its inputs to {self.target} to check those."
        )
        return replace(verdict, status=Status.INCONCLUSIVE, cause=cause)
