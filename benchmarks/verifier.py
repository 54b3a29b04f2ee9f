"""How many planted faults `verify` catches, and how many correct pairs it doubts, beside fixed tolerances.

python -m benchmarks.verifier [--only TABLE ...] [--models NAME ...] [--small] [--onnx] [--seed N]
"""

import argparse
import copy
import inspect
import io
import random
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import onnxslim
import torch
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16
from polygraphy.comparator import CompareFunc, IterationResult
from polygraphy.logger import G_LOGGER
from torch import nn
from torch.fx.experimental.optimization import fuse

import normfuse
from benchmarks import faults, verifier_float16, verifier_models, zoo
from benchmarks.figures import record
from normfuse.verification.running.effects import with_effects
from normfuse.verification.running.runner import open_runner

# A fault counts as beyond rounding where it moves a channel of its layer by this many ulps.
ULPS = {torch.float32: 100, torch.float16: 8}
WITHIN_ROUNDING = "(within rounding)"

Example = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Pair:
    kind: str
    name: str
    a: Any
    b: Any
    example: Example | None
    """None where `verify` is to generate the inputs. The peers then get standard normal ones."""
    min_cosine: float | None = None


def subjects(seed: int, small: bool) -> Iterator[tuple[str, nn.Module, Example]]:
    for dtype in ULPS:
        for name in faults.SMALL:
            yield f"{name}, {dtype}", *faults.small_model(name, seed, dtype)
    if small:
        return
    import timm
    from transformers import AutoModel

    torch.manual_seed(seed)
    yield (
        "resnet18",
        timm.create_model("resnet18.a1_in1k", pretrained=True).eval(),
        (torch.randn(1, 3, 96, 96),),
    )
    encoder = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", attn_implementation="eager")
    yield "MiniLM", zoo.FirstOutput(encoder, "input_ids").eval(), (torch.randint(30522, (1, 16)),)


def planted(seed: int, small: bool) -> Iterator[Pair]:
    chance = random.Random(seed)
    for name, model, example in subjects(seed, small):
        shapes = _norm_input_shapes(model, example)
        for fault in faults.FAULTS:
            wrap = faults.Shrunk if fault == "tiny outputs" else lambda model: model
            for as_model in (lambda model, _: model, _export):
                place = chance.choice(list(shapes))
                layer = model.get_submodule(place)
                channel = chance.choice(faults.live_channels(layer))
                effect = faults.effect(layer, fault, channel, shapes[place])
                if effect < 1e-12:
                    continue  # An RMS norm has no bias to lose, and a batch norm no axis to get wrong.
                is_real = effect > ULPS[layer.weight.dtype] * torch.finfo(layer.weight.dtype).eps
                a, b = (
                    as_model(wrap(m), example)
                    for m in (model, faults.rewritten(model, [place], fault, channel))
                )
                label = f"{name}, {type(a).__name__}, {fault} in {place}"
                yield Pair(fault if is_real else WITHIN_ROUNDING, label, a, b, example)


def hidden(seed: int, small: bool) -> Iterator[Pair]:
    """Faults that one ordinary run does not show."""
    for kind, build in faults.HIDDEN.items():
        torch.manual_seed(seed)
        a, b, example = build()
        yield Pair(kind, "module", a, b, example)
        if kind in faults.EXPORTABLE:
            names = list(inspect.signature(a.forward).parameters)
            yield Pair(kind, "ONNX", _export(a, example, names), _export(b, example, names), example)
    a, b, example = faults.scaled_classifiers()
    yield Pair("labels behind a scaler", "ONNX", _export(a, example), _export(b, example), None)
    model, example = faults.overflowing()
    yield Pair("float16 overflow", "module", model, copy.deepcopy(model).half(), example)
    yield Pair(
        "float16 overflow", "ONNX", _export(model, example), _half(_export(model, example), True), example
    )


def lossy(seed: int, small: bool) -> Iterator[Pair]:
    for name, model, example in subjects(seed, small):
        if next(model.parameters()).dtype != torch.float32:
            continue
        exported = _export(model, example)
        yield Pair("float16, float32 interface", name, exported, _half(exported, True), example)
        yield Pair("float16, float16 interface", name, exported, _half(exported, False), example)
        yield Pair("module in float16", name, model, copy.deepcopy(model).half(), example)
        yield Pair("module in bfloat16", name, model, copy.deepcopy(model).bfloat16(), example)
        yield Pair("int8, --min-cosine 0.99", name, exported, _int8(exported), example, min_cosine=0.99)


def correct(seed: int, small: bool) -> Iterator[Pair]:
    deep = () if small else ("densenet121", "resnetv2_50x1_bit", "mobileone_s0", "convnext_atto", "unet2d")
    models = [*subjects(seed, small), *((name, *zoo.module(name)) for name in deep)]
    for name, model, example in models[:]:
        if name in ("resnet18", "MiniLM"):
            halves = tuple(x.half() if x.is_floating_point() else x for x in example)
            models.append((f"{name}, float16", faults.rewritten(model, [], None).half(), halves))
    for name, model, example in models:
        exported = _export(model, example)
        rewrites = {
            "norms written out": (model, faults.rewritten(model, faults.norms_of(model), None)),
            "module and its ONNX export": (model, exported),
            "onnxslim": (exported, onnxslim.slim(onnx.ModelProto.FromString(exported.SerializeToString()))),
            "ONNX Runtime's optimizer": (exported, _runtime_optimized(exported)),
            "normfuse, ONNX": (
                exported,
                normfuse.optimize(exported, example, target="cpu", verify=False).model,
            ),
            "normfuse, module": (model, normfuse.optimize(model, example, verify=False).model),
        }
        if any(type(layer) is nn.BatchNorm2d for layer in model.modules()) and "mobileone" not in name:
            rewrites["fx fuse"] = (model, fuse(model))
        yield from (Pair(kind, name, a, b, example) for kind, (a, b) in rewrites.items())


def peers_differ(pair: Pair) -> list[bool]:
    """By `allclose(rtol=1e-3, atol=1e-4)` and by Polygraphy's default comparison, on one input."""
    example = pair.example or tuple(torch.randn_like(x) for x in faults.scaled_classifiers()[2])
    outputs = []
    for model in (pair.a, pair.b):
        with open_runner(model) as runner, runner.loaded() as run:
            inputs = runner.accept(example)
            found = with_effects(run(runner.input_conversions(inputs)[0]), (), inputs)
            outputs.append({str(i): each.astype(np.float64) for i, each in enumerate(found.values())})
    a, b = outputs
    return [
        not all(np.allclose(b[name], a[name], rtol=1e-3, atol=1e-4) for name in a),
        not all(CompareFunc.simple()(IterationResult(b), IterationResult(a)).values()),
    ]


def tabulate(pairs: Iterator[Pair], heading: str, expected: str, seed: int) -> None:
    rows: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(5, int))
    for pair in pairs:
        verdict = normfuse.verify(pair.a, pair.b, pair.example, seed=seed, min_cosine=pair.min_cosine)
        statuses = (verdict.status == status for status in ("different", "inconclusive"))
        rows[pair.kind] += [1, *statuses, *peers_differ(pair)]
        print(f"{verdict.status}: {pair.kind}, {pair.name}", file=sys.stderr)
        if verdict.status != expected and pair.kind != WITHIN_ROUNDING:
            print(f"{pair.kind}, {pair.name}: {verdict}", flush=True)
    columns = "pairs", "verify: different", "inconclusive", "allclose", "Polygraphy"
    for kind, row in rows.items():
        record("verifier-faults", {"set": heading, "case": kind}, dict(zip(columns, row, strict=True)))


def _norm_input_shapes(model: nn.Module, example: Example) -> dict[str, torch.Size]:
    names = {model.get_submodule(name): name for name in faults.norms_of(model)}
    shapes: dict[str, torch.Size] = {}
    hooks = [
        n.register_forward_pre_hook(lambda n, args: shapes.update({names[n]: args[0].shape})) for n in names
    ]
    model(*example)
    for hook in hooks:
        hook.remove()
    return shapes


def _export(model: nn.Module, example: Example, names: list[str] | None = None) -> onnx.ModelProto:
    """Through the tracing exporter, which is quick, with its own folding off. It has no RMS norm."""
    model = faults.rewritten(model, faults.norms_of(model, (nn.RMSNorm,)), None)
    names = names or [f"input{position}" for position in range(len(example))]
    file = io.BytesIO()
    batch = {name: {0: "batch"} for name in names}
    settings: Any = {"input_names": names, "output_names": ["output"], "dynamic_axes": batch}
    torch.onnx.export(model, example, file, dynamo=False, do_constant_folding=False, **settings)
    return onnx.ModelProto.FromString(file.getvalue())


def _half(model: onnx.ModelProto, keep_io_types: bool) -> onnx.ModelProto:
    return convert_float_to_float16(copy.deepcopy(model), keep_io_types=keep_io_types)


def _int8(model: onnx.ModelProto) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(copy.deepcopy(model), path := Path(folder, "model.onnx"))
        return onnx.load(path)


def _runtime_optimized(model: onnx.ModelProto) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(Path(folder, "model.onnx"))
        options.log_severity_level = 3
        ort.InferenceSession(model.SerializeToString(), options)
        return onnx.load(options.optimized_model_filepath)


def main() -> None:
    tables = {
        "faults": (planted, "fault in a norm", "different"),
        "hidden": (hidden, "hidden fault", "different"),
        "correct": (correct, "correct pair", "equivalent"),
        "lossy": (lossy, "correct lossy pair", "equivalent"),
    }
    real = {"float16": verifier_float16.conversions_table, "float16-faults": verifier_float16.faults_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*tables, *real], nargs="+", default=[*tables, *real])
    models = list(verifier_models.MODELS)
    parser.add_argument("--models", choices=models, nargs="+", default=models, help="for the float16 tables")
    parser.add_argument("--small", action="store_true", help="leave out the pretrained and the deep models")
    parser.add_argument(
        "--onnx", action="store_true", help="leave out the pairs of modules, which are slower"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    for table in options.only:
        if table in real:
            real[table]([] if options.small else options.models)
            continue
        make, heading, expected = tables[table]
        pairs = make(options.seed, options.small)
        chosen = (pair for pair in pairs if not (options.onnx and isinstance(pair.a, nn.Module)))
        tabulate(chosen, heading, expected, options.seed)


if __name__ == "__main__":
    main()
