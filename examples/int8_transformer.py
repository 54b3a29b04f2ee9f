"""Make a transformer ready for int8, and quantize it with ONNX Runtime's defaults."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import nn

import normfuse


class Block(nn.Module):
    """As in a trained transformer, a few channels leave the norm far larger than the rest."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 256), nn.Linear(256, width)
        self.norm.weight.data[:2] *= 40
        self.up.weight.data[:, :2] /= 40

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


torch.manual_seed(0)
*samples, unseen = torch.randn(9, 1, 32, 64).numpy()
with tempfile.TemporaryDirectory() as folder:
    original, ready, quantized = (Path(folder, f"{name}.onnx") for name in ("original", "ready", "int8"))
    model = nn.Sequential(Block(), Block(), Block()).eval()
    torch.onnx.export(model, (torch.from_numpy(unseen),), original, input_names=["x"], verbose=False)

    result = normfuse.optimize(original, samples=samples, ready_for="int8")
    result.save(ready)
    print(result.report)

    (expected,) = onnxruntime.InferenceSession(original).run(None, {"x": unseen})
    for path in (original, ready):
        quantize_dynamic(path, quantized)
        (found,) = onnxruntime.InferenceSession(quantized).run(None, {"x": unseen})
        print(f"{path.name} in int8: an error of {np.std(found - expected) / np.std(expected):.2%}")
