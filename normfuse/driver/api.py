"""The functions that `normfuse` exports."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from normfuse import verification
from normfuse.driver import paths
from normfuse.driver.options import Options
from normfuse.driver.pipeline import Result, import_checkpoints, rewrite, run
from normfuse.errors import NormfuseError
from normfuse.report import Report
from normfuse.support import threads
from normfuse.support.trust import trusting
from normfuse.verification import Gates


def optimize(
    model: Any,
    example_inputs: Any = None,
    *,
    samples: Iterable[Any] | None = None,
    target: str | None = None,
    opset: int | None = None,
    avoid: str | Iterable[str] = (),
    freeze_initializers: bool = False,
    ready_for: str | None = None,
    dtype: str | None = None,
    skip: str | Iterable[str] = (),
    verify: bool = True,
    shapes: Mapping[str, Sequence[int]] | None = None,
    trust: bool = False,
    max_error: float | Mapping[str, float] | None = None,
    min_cosine: float | None = None,
    min_top1: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    only_inputs: bool = False,
    tokenizer: str | os.PathLike[str] | None = None,
) -> Result:
    """A model that computes the same function with as little normalization work as algebra allows.

    Args:
        model: an `nn.Module`, `fx.GraphModule`, `ExportedProgram`, `onnx.ModelProto` or `onnx_ir.Model`,
            the path of an .onnx or .pt2 file, or the folder or hub id of a transformers or diffusers
            checkpoint. It is not changed.
        example_inputs: a tensor, a tuple, a dict by name or the path of an .npz file. Optional where the
            model declares its inputs. For a module, also a function that takes the model and uses it.
        samples: further inputs, or paths of files and folders, on which the result is checked, and a
            module is traced ahead of its calls. Without an example, the first one serves as it.
        target: "portable" for standard operators only; "cpu" or "cuda" for generated kernels too. A live
            module defaults to its device, and anything else to "portable".
        opset: convert an ONNX model to this opset first.
        avoid: the names of ONNX norm operators to write as primitive ones, for a runtime that lacks them.
        freeze_initializers: treat the weights that an ONNX model also lists as inputs as constants.
        ready_for: a later step by another tool. "int8" makes the exact rewrites that help it, and declines
            those that harm it. "float16" rescales, exactly, so that no value overflows. The types stay.
            "float32" says that no such step follows, so a scaler of widely differing features folds too.
        dtype: "float16" to rescale and then convert, or "bfloat16" to convert. The ranges are measured on
            the example and the samples, or else on generated inputs. "int8" makes an ONNX model ready, and
            has ONNX Runtime quantize it.
        skip: globs of passes, such as "fold", "fuse" or "layout", or of layers to leave alone.
        verify: check the result, and do without any rewrite that fails.
        shapes: by input name, the shapes of the inputs that are generated for that check.
        trust: load a .pt2 file or a checkpoint even if that runs code which it holds.
        max_error, min_cosine, min_top1, rtol, atol, only_inputs: what the whole model has to meet, as for
            `verify`.
        tokenizer: for .txt files of inputs: its file, folder or hub id, unless it lies beside the model.
    """
    gates = Gates(max_error, min_cosine, min_top1, rtol, atol, only_inputs)
    options = Options(
        target,
        opset,
        freeze_initializers,
        ready_for,
        skip,
        verify,
        shapes,
        trust,
        dtype,
        gates,
        tokenizer,
        avoid,
    )
    return run(model, example_inputs, options, samples, tries_kernels=True)


def inspect(model: Any, example_inputs: Any = None, **options: Any) -> Report:
    """What `optimize` would do with the same arguments. Nothing is checked, and no kernel is built."""
    if paths.is_checkpoint(model) and not (options.get("dtype") or options.get("ready_for")):
        options["dtype"] = "float16"  # Nothing else can be done to a checkpoint.
    return rewrite(model, example_inputs, **options).report


def verify(
    a: Any, b: Any, example_inputs: Any = None, *, trust: bool = False, **options: Any
) -> verification.Verdict:
    """Check that `b` computes what `a` does, at the outputs and wherever the two differ in form.

    Args:
        trust: load a .pt2 file or a checkpoint even if that runs code which it holds.
        options: `samples`, `max_error`, `min_cosine`, `min_top1`, `rtol`, `atol`, `only_inputs`,
            `tokenizer`, `shapes` and `seed`, as for `normfuse.verification.verify`.
    """
    with trusting(trust), threads.turn():
        if paths.is_checkpoint(a) and paths.is_checkpoint(b):
            seed, samples = options.pop("seed", 0), options.pop("samples", None)
            return import_checkpoints().compare(a, b, example_inputs, samples, Options.of(**options), seed)
        a, b = (
            import_checkpoints().Checkpoint(each).load() if paths.is_checkpoint(each) else each
            for each in (a, b)
        )
        return verification.verify(a, b, example_inputs, **options)


def freeze(model: Any) -> Any:
    """End all tracing and folding for a module that `optimize` has returned, and return it.

    From then on no call stalls. One that no graph covers runs the model's own code, and after its weights
    have changed its norms are no longer folded. Warm it up first with the calls that it is to serve.
    """
    if not paths.comes_from(model, "torch") or not hasattr(model, "modules"):
        raise NormfuseError(
            f"A {type(model).__name__} cannot be frozen, so pass the module in `result.model`."
        )
    from normfuse.modules import forward

    forward.freeze(model)
    return model
