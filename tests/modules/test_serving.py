"""An optimized module in a process that has other work to do."""

import copy
import gc
import logging
import os
import random
import signal
import subprocess
import sys
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

import normfuse
from normfuse.errors import NormfuseError
from normfuse.frontends.torch import probing
from normfuse.modules import graphs, traced, weights
from normfuse.support import threads
from tests.frontends.torch.models import Lambda, assert_agree, batch_norms, conv_block

IMAGE = torch.randn(2, 4, 6, 6)


def net():
    return nn.Sequential(conv_block(), conv_block()).eval()


def result_for(model, example=IMAGE, **options):
    return normfuse.optimize(model, example, **{"target": "portable", "verify": False} | options)


@torch.no_grad()
def call(model, *args):
    return model(*args)


def graph_count(result):
    return sum(len(row.graphs) for row in result.report.coverage())


@contextmanager
def meanwhile(step):
    """Another thread repeats `step`. It sleeps in the user's code, and so counts as running."""
    done = threading.Event()

    def loop():
        while not done.is_set():
            step()
            time.sleep(0.001)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(loop)
        try:
            yield
        finally:
            done.set()
        future.result()


@contextmanager
def in_the_middle_of_a_fold(model, monkeypatch):
    """Another thread has called `model`, and waits with its new weights computed."""
    reached, resume, assemble = threading.Event(), threading.Event(), traced.Rewriting.assemble

    def paused(*args):
        if not reached.is_set():
            reached.set()
            assert resume.wait(60)
        return assemble(*args)

    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(traced.Rewriting, "assemble", paused)
        future = pool.submit(call, model, IMAGE)
        try:
            assert reached.wait(60)
            yield
        finally:
            resume.set()
        future.result()


def load_through_data(model, state):
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor.data.copy_(state[name])


LOADS = [nn.Module.load_state_dict, load_through_data]


@pytest.mark.parametrize("load", LOADS)
def test_eight_threads_get_right_results_once_the_writes_stop(load):
    versions = [net() for _ in range(3)]
    result = result_for(versions[0], verify=True)
    served, chance, quiet = result.model, random.Random(0), [None]
    inputs = [torch.randn(batch, 4, side, side) for batch in (1, 2, 5) for side in (3, 8)]
    expected = {version: [call(version, x) for x in inputs] for version in versions}
    done, checked = threading.Event(), []

    def serve(seed):
        own = random.Random(seed)
        while not done.is_set():
            period, index = quiet[0], own.randrange(len(inputs))
            found = call(served, inputs[index])
            if period is not None and period is quiet[0]:
                torch.testing.assert_close(found, expected[period[0]][index], rtol=1e-4, atol=1e-4)
                checked.append(index)
            time.sleep(0.002)

    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(serve, seed) for seed in range(8)]
        try:
            for _ in range(8):
                quiet[0] = None
                for _ in range(3):
                    load(served, (version := chance.choice(versions)).state_dict())
                    time.sleep(chance.random() * 0.1)
                quiet[0] = [version]
                time.sleep(0.2)
        finally:
            done.set()
    for future in futures:
        future.result()
    assert set(checked) == set(range(len(inputs))) and graph_count(result) > 1
    for x in inputs:
        assert_agree(served, version, x)
        assert batch_norms(served, x) == 0


@pytest.mark.parametrize("load", LOADS)
def test_weights_that_are_loaded_during_a_fold_are_not_taken_for_those_that_were_folded(load, monkeypatch):
    served, first, second = result_for(net()).model, net(), net()
    load(served, first.state_dict())
    with in_the_middle_of_a_fold(served, monkeypatch):
        load(served, second.state_dict())
    for version in (second, first):
        load(served, version.state_dict())
        assert_agree(served, version, IMAGE)
        assert batch_norms(served, IMAGE) == 0


def test_a_write_through_data_that_is_under_way_while_a_weight_is_marked_is_seen():
    served = result_for(model := net()).model
    memory = np.from_dlpack(served[0][0].weight.data)  # As an operator takes its address before it writes.
    with meanwhile(lambda: None):
        call(served, IMAGE)
    memory *= 2
    model[0][0].weight.data *= 2
    assert_agree(served, model, IMAGE)


COLLECTS_BESIDE_A_DEEP_STACK = """
import gc, threading, time
from normfuse.support import threads

class Garbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        if time.monotonic() < end:
            Garbage()
            time.sleep(1e-4)  # It releases the GIL, as freeing a tensor does.

def descend(depth):
    descend(depth - 1) if depth else time.sleep(1e-4)

def work():
    while time.monotonic() < end:
        descend(600)
        time.sleep(1e-4)

end = time.monotonic() + 1
gc.set_threshold(20)
threading.Thread(target=work).start()
Garbage()
while time.monotonic() < end:
    threads.is_alone(), threads.others_are_running()
assert gc.isenabled()
gc.disable()
threads.is_alone()
assert not gc.isenabled()
"""


def test_looking_at_other_threads_survives_a_garbage_collection():
    subprocess.run([sys.executable, "-c", COLLECTS_BESIDE_A_DEEP_STACK], check=True, timeout=60)


def test_a_watch_sees_the_version_of_a_write_that_began_before_it():
    weight = nn.Parameter(torch.ones(2))
    watch = weights.Watch([weight])
    assert watch.holds([weight])
    torch.autograd.graph.increment_version(weight)
    assert not watch.holds([weight])


def test_no_call_waits_for_a_fold_and_a_fork_does_not_hang(monkeypatch):
    reloaded, other, latest = result_for(net()), result_for(model := conv_block()), net()
    reloaded.model.load_state_dict(latest.state_dict())
    with in_the_middle_of_a_fold(reloaded.model, monkeypatch):
        assert batch_norms(other.model, IMAGE) == 0
        assert_agree(other.model, model, IMAGE[:1])
        assert_agree(reloaded.model, latest, IMAGE)
        assert reloaded.report.coverage()[0].unoptimized == {graphs.BUSY: 1}
        if (child := os.fork()) == 0:
            try:
                signal.alarm(60)
                torch.set_num_threads(1)
                is_right = torch.allclose(call(reloaded.model, IMAGE), call(latest, IMAGE), atol=1e-5)
                os._exit(0 if is_right and reloaded.report.coverage()[0].optimized else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0


JOBS = {
    "optimize": lambda _: result_for(net(), verify=True),
    "a refold": lambda result: call(
        result.model.apply(lambda m: getattr(m, "reset_parameters", int)()), IMAGE
    ),
    "a new kind of call": lambda result: call(result.model, IMAGE[:1]),
    "plain": lambda result: result.plain(),
}


@pytest.mark.parametrize("job", JOBS)
def test_another_thread_notices_nothing(job, monkeypatch):
    monkeypatch.setattr(threads, "others_are_running", lambda: False)  # As if it had woken since.
    result, own, log = result_for(net(), verify=True), conv_block(), logging.getLogger("application")
    draws, records, heard, expected = [], [], [], call(own, IMAGE)
    monkeypatch.setattr(log, "handlers", [handler := logging.Handler()])
    handler.emit = records.append

    def step():
        draws.append((torch.rand((), dtype=torch.float64).item(), np.random.rand(), random.random()))
        log.error("A request failed.")
        heard.append(torch.compiler.is_compiling())
        assert torch.equal(call(own, IMAGE), expected)

    filters = list(warnings.filters)
    with meanwhile(step):
        JOBS[job](result)
    assert len(draws) > 1 and all(len(set(column)) == len(draws) for column in zip(*draws, strict=True))
    assert len(records) == len(draws) and not any(heard)
    assert [each for each in warnings.filters if each not in filters and each[2] is Warning] == []


def test_what_a_hook_shares_with_another_thread_is_left_alone():
    model, orders, taken = conv_block(), [], []
    model[2].register_forward_hook(lambda *_: orders and None)
    with meanwhile(lambda: (orders.append(1), taken.append(1))):
        result_for(model)
    assert orders == taken != []


def test_distributions_still_check_their_arguments():
    script = """
import normfuse, torch
normfuse.optimize(torch.nn.Sequential(torch.nn.BatchNorm1d(2)).eval(), torch.ones(2, 2), verify=False)
torch.distributions.Normal(0.0, -1.0)
"""
    assert (
        "Expected parameter scale"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )


def test_a_new_kind_of_call_is_traced_only_while_other_threads_wait():
    result = result_for(model := net())
    with meanwhile(lambda: None):
        for _ in range(10):
            assert_agree(result.model, model, IMAGE[:1])
    assert result.report.coverage()[0].unoptimized == {graphs.THREADS_RUN: 10} and graph_count(result) == 1
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (time.sleep(0.05), call(result.model, IMAGE[:1]))).result()
    assert result.report.coverage()[0].optimized == 1


def test_ten_reloads_do_not_end_the_folding():
    served = result_for(net()).model
    for _ in range(12):
        served.load_state_dict((latest := net()).state_dict())
        assert_agree(served, latest, IMAGE)
    assert batch_norms(served, IMAGE) == 0


def test_other_sizes_and_the_samples_need_no_new_graph():
    samples = [torch.randn(1, 4, 5, 5), IMAGE.contiguous(memory_format=torch.channels_last)]
    result = result_for(model := net(), samples=samples, verify=True)
    for x in (torch.randn(7, 4, 3, 9), torch.randn(1, 4, 8, 2), *samples):
        assert_agree(result.model, model, x)
    (row,) = result.report.coverage()
    assert (row.optimized, len(row.graphs)) == (4, 3)


def test_a_model_that_needs_its_sizes_gets_a_graph_for_them():
    def forward(self, x):
        return self.block(x) * len(f"{x.shape[2]:03d}".strip("0"))

    result = result_for(model := Lambda(forward, block=conv_block()))
    assert_agree(result.model, model, IMAGE)
    assert [(row.module, row.optimized) for row in result.report.coverage()] == [("", 1)]


def test_a_scale_that_keeps_changing_reuses_its_graph():
    def forward(self, x, strength):
        return self.block(x) + self.adapter(x) * self.scaling["default"] * strength

    model = Lambda(forward, block=conv_block(), adapter=nn.Conv2d(4, 4, 1), scaling={"default": 0.5})
    result = result_for(model, (IMAGE, 0.5), verify=True)
    for scale in (0.1, 0.2, 2.5, 0.0, 1.0, -3.0, 0.5):
        model.scaling["default"] = result.model.scaling["default"] = scale
        assert_agree(result.model, model, IMAGE, scale + 1)
    assert graph_count(result) == 2 and batch_norms(result.model, IMAGE, 0.3) == 0


def test_a_frozen_model_neither_traces_nor_folds():
    result = result_for(model := net())
    thawed, frozen = copy.deepcopy(result.model), copy.deepcopy(normfuse.freeze(result.model))
    assert batch_norms(frozen, torch.randn(3, 4, 5, 5)) == 0
    assert_agree(frozen, model, IMAGE[:1])
    assert_agree(frozen[0], model[0], IMAGE)
    frozen.load_state_dict((latest := net()).state_dict())
    assert_agree(frozen, latest, IMAGE)
    assert result.report.coverage()[0].unoptimized == {traced.FROZEN: 2} and graph_count(result) == 1
    assert batch_norms(thawed, IMAGE[:1]) == 0
    with pytest.raises(NormfuseError, match=r"result\.model"):
        normfuse.freeze(result)


def test_a_frozen_model_keeps_its_rewrite_when_more_could_be_folded(monkeypatch):
    monkeypatch.setattr(weights, "_MOST_BYTES_COMPARED", 0)
    served = result_for(net()).model
    view = served[0][0].weight.detach().numpy()
    assert batch_norms(served, IMAGE) == 1
    del view
    assert batch_norms(normfuse.freeze(served), IMAGE) == 1


@pytest.mark.parametrize("prepare", [lambda model: model, lambda model: torch.export.export(model, (IMAGE,))])
def test_a_result_does_not_keep_the_original_alive(prepare, tmp_path):
    model = net()
    weight, result = (
        weakref.ref(model[0][0].weight.untyped_storage()),
        result_for(prepare(model), verify=True),
    )
    del model
    gc.collect()
    assert weight() is None
    assert result.save(tmp_path / "model.pt2")


def test_a_frozen_model_looks_for_a_rewrite_once_after_each_reload(monkeypatch):
    model, other = net(), net()
    for weight in other.parameters():
        weight.data.add_(1)
    result = result_for(model)
    served, searches, look_up = normfuse.freeze(result.model), [], traced.TracedGraph._look_up
    monkeypatch.setattr(
        traced.TracedGraph, "_look_up", lambda *a, **k: searches.append(1) or look_up(*a, **k)
    )
    for source in (other, model):
        served.load_state_dict(source.state_dict())
        for _ in range(5):
            torch.testing.assert_close(call(served, IMAGE), call(source, IMAGE))
    (row,) = result.report.coverage()
    assert (len(searches), row.optimized, row.unoptimized) == (2, 5, {traced.FROZEN: 5})


def test_a_thread_that_wakes_by_itself_keeps_its_random_numbers():
    drawn, is_due = [], threading.Event()
    timer = threading.Timer(60, lambda: drawn.append(random.random()))
    timer.finished.wait = is_due.wait
    timer.start()
    with probing.untouched_generators():
        is_due.set()
        timer.join()
    assert drawn and drawn != [random.random()]


def test_a_call_does_not_join_the_export_of_another_thread():
    result = result_for(net())

    def serve_meanwhile(_, x):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(call, result.model, IMAGE).result()
        return x + 1

    before = graph_count(result)
    torch.export.export(Lambda(serve_meanwhile), (IMAGE,))
    assert graph_count(result) == before


@torch.no_grad()
def test_a_refold_neither_fails_the_call_for_lack_of_memory_nor_piles_up_records(monkeypatch):
    from normfuse.modules import graphs

    def out_of_memory(*_):
        raise MemoryError

    x, model = torch.randn(4, 3), nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval()
    result = normfuse.optimize(model, x, verify=False)
    monkeypatch.setattr(graphs, "_MOST_RECORDS", 2)
    for reload in range(4):
        if reload == 3:
            monkeypatch.setattr(graphs, "Rewriting", out_of_memory)
        model[1].running_var.add_(1)
        result.model.load_state_dict(model.state_dict())
        torch.testing.assert_close(result.model(x), model(x))
    (row,) = result.report.coverage()
    assert len(row.graphs) == 2 and row.unoptimized == {graphs.NO_MEMORY: 1}


@torch.no_grad()
def test_a_norm_over_time_costs_one_more_graph_and_no_more():
    class OverTime(nn.Module):
        def forward(self, x):
            return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

    model = OverTime().eval()
    result = normfuse.optimize(model, torch.randn(2, 3, 8), verify=False)
    assert result.report.counts["fused"] == 1
    for length in (9, 10, 11):
        torch.testing.assert_close(result.model(x := torch.randn(2, 3, length)), model(x))
    (row,) = result.report.coverage()
    assert (len(row.graphs), row.optimized) == (2, 3)
