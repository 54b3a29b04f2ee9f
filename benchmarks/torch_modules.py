"""What a returned module and the compile backend cost against eager: python -m benchmarks.torch_modules"""

import argparse
from functools import partial

import torch
import torchvision
import transformers
from torch import nn

import normfuse
from normfuse.timing import compare

PASSES = ("bake", "fold", "merge", "fuse")
MINILM = {"num_hidden_layers": 6, "hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}


def mlp():
    layers = [layer for _ in range(3) for layer in (nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU())]
    return nn.Sequential(*layers), torch.randn(8, 64)


def minilm():
    return transformers.BertModel(transformers.BertConfig(**MINILM)), torch.randint(1000, (1, 16))


def encoder_layer():
    return nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), torch.randn(1, 32, 256)


MODELS = {
    "linear": lambda: (nn.Linear(64, 64), torch.randn(8, 64)),
    "mlp": mlp,
    "encoder_layer": encoder_layer,
    "resnet18": lambda: (torchvision.models.resnet18(), torch.randn(1, 3, 112, 112)),
    "minilm": minilm,
}


def measure(name, seconds):
    model, x = MODELS[name]()
    model.eval()
    candidates = (
        normfuse.optimize(model, x, skip=PASSES, verify=False).model,
        normfuse.optimize(model, x, verify=False).model,
        torch.compile(model, backend="normfuse"),
    )
    with torch.no_grad():
        return [compare(partial(model, x), partial(other, x), seconds=seconds) for other in candidates]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=MODELS, help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--seconds", type=float, default=1, help="for each comparison")
    arguments = parser.parse_args()
    print("| model | eager, µs | every pass skipped | optimized | compile backend |\n|---|---|---|---|---|")
    for name in arguments.names:
        results = measure(name, arguments.seconds)
        speedups = " | ".join(f"{result.speedup:.2f}x" for result in results)
        print(f"| {name} | {results[0].baseline_seconds * 1e6:.0f} | {speedups} |", flush=True)


if __name__ == "__main__":
    main()
