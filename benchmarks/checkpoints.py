"""Checkpoints for float16: python -m benchmarks.checkpoints [NAME ...]

Each is converted by the command line on two inputs, and evaluated on others with every value rounded to its
type. The error is the budget's: the root mean square difference from float32, over the output's spread.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout, suppress
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import planted
from benchmarks.figures import percent, record
from benchmarks.float16_models import TEXTS
from normfuse.cli import main as command
from normfuse.driver.checkpoints.folder import Checkpoint
from normfuse.modules.rescaled.stand_ins import CastView
from normfuse.verification import hold_to_budget

PRETRAINED = {f"flan_t5_{size}": f"google/flan-t5-{size}" for size in ("small", "base")}
_PROMPTS = "".join(f"{prompt}\n" for prompt, _ in TEXTS[:2])
_SIZES = {
    "135M": {"layers": 30, "hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9},
    "1.35B": {"layers": 26, "hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 32},
}


def convert(source: Path, out: Path, inputs: Path, budget: str = "0.01") -> None:
    with suppress(SystemExit), redirect_stdout(StringIO()):
        options = ["--dtype", "float16", "--inputs", str(inputs), "--max-error", budget]
        command(["optimize", str(source), "-o", str(out), *options])
    assert out.exists(), f"{source} was refused"


def outputs(model: Any, unseen: list[dict[str, torch.Tensor]]) -> list[dict[str, np.ndarray]]:
    def first(inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        typed = {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()}
        return cast.run(lambda copy: copy(**typed)[0])

    cast, name = CastView(model, None), "sample" if hasattr(model, "decode") else "logits"
    return [{name: first(each).float().numpy()} for each in unseen]


def errors(name: str, folder: Path) -> dict[str, float]:
    (inputs := folder / "prompts.txt").write_text(_PROMPTS)
    if name in PRETRAINED:
        from transformers import AutoTokenizer

        tokens = AutoTokenizer.from_pretrained(source := Checkpoint(PRETRAINED[name]).folder).encode
        pairs = ((tokens(prompt), [0, *tokens(answer)]) for prompt, answer in TEXTS[2:])
        unseen = [{"input_ids": torch.tensor([a]), "decoder_input_ids": torch.tensor([b])} for a, b in pairs]
    else:
        model = planted.MODELS[name](layers=2 if name == "vae" else 4)
        source, unseen = planted.save(model, folder / "in"), [planted.draw(model, 32) for _ in range(4)]
        if name == "vae":
            np.savez(
                inputs := folder / "images.npz",
                sample=torch.cat([planted.draw(model)["sample"] for _ in "ab"]),
            )
    convert(source, folder / "out", inputs)
    original = Checkpoint(source)
    expected = outputs(original.load(torch.float32), unseen)
    forms = {
        ".half()": lambda: original.load(torch.float32).half(),
        "dtype=float16": lambda: original.load(torch.float16),
        "dtype=bfloat16": lambda: original.load(torch.bfloat16),
        "normfuse, then .half()": lambda: Checkpoint(folder / "out").load().half(),
    }
    return {
        form: hold_to_budget(expected, outputs(load(), unseen)).outputs[0].relative_error
        for form, load in forms.items()
    }


def memory(size: str, folder: Path) -> dict[str, str]:
    """A planted Llama in bfloat16, in which all layers start as copies of one."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = dict(_SIZES[size], head_dim=64, vocab_size=49152)
    sizes["num_key_value_heads"] = 3 if size == "135M" else 8
    small = planted.llama(**sizes | {"layers": 2}).bfloat16()
    with torch.device("meta"):
        model = LlamaForCausalLM(
            LlamaConfig(**small.config.to_dict() | {"num_hidden_layers": sizes["layers"]})
        )
    weights = small.state_dict()
    copies = {
        name: weights[re.sub(r"layers\.[1-9]\d*", "layers.1", name)].clone() for name in model.state_dict()
    }
    model.load_state_dict(copies, assign=True)
    model.tie_weights()
    source = planted.save(model, folder / "in")
    del model, small, weights, copies
    (folder / "prompts.txt").write_text(_PROMPTS)
    child = [sys.executable, "-m", "benchmarks.checkpoints", "--peak-in", str(folder)]
    child += ["--budget", "0.01" if size == "135M" else "0.1"]  # The larger one misses the default.
    peak = int(subprocess.run(child, check=True, stdout=subprocess.PIPE, text=True).stdout.split()[-1])
    file = sum(each.stat().st_size for each in source.glob("*.safetensors"))
    return {"file MB": f"{file / 1e6:.0f}", "peak MB": f"{peak / 1e6:.0f}"}


def peak_of_conversion(folder: Path, budget: str) -> int:
    """The resident memory that it adds to a process which has imported all it needs, with mapped files."""

    def resident(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    convert(planted.save(planted.llama(), folder / "tiny"), folder / "tiny_out", folder / "prompts.txt")
    before = resident("VmRSS")
    convert(folder / "in", folder / "out", folder / "prompts.txt", budget)
    return resident("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*planted.MODELS, *PRETRAINED, *_SIZES])
    parser.add_argument("--peak-in", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--budget", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    if arguments.peak_in:
        print(peak_of_conversion(arguments.peak_in, arguments.budget))
        return
    for name in arguments.names:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            if name in _SIZES:
                record("checkpoint-memory", {"parameters": name}, memory(name, Path(folder)))
            else:
                found = errors(name, Path(folder)).items()
                record("checkpoints", {"model": name}, {form: percent(error) for form, error in found})


if __name__ == "__main__":
    main()
