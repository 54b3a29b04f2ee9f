"""An export pipeline: PyTorch to ONNX, with normfuse as the last step. Needs torch and onnxscript.

Usage: python examples/export_pipeline.py FOLDER
"""

import sys
from pathlib import Path

import torch
from torch import nn

import normfuse


class Classifier(nn.Module):
    """The exporter folds `bn`, but leaves the input scaling and `head_bn`."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))
        self.conv, self.bn = nn.Conv2d(3, 32, 4, stride=4), nn.BatchNorm2d(32)
        self.head_bn, self.head = nn.BatchNorm1d(32), nn.Linear(32, 10)

    def forward(self, image):
        features = self.bn(self.conv((image - self.mean) / self.std)).relu()
        return self.head(self.head_bn(features.mean((2, 3))))


folder = Path(sys.argv[1])
torch.manual_seed(0)
model, images = Classifier(), torch.rand(8, 3, 64, 64)
model(images)  # In place of training: this moves the running statistics.
model.eval()

torch.onnx.export(model, (images,), folder / "exported.onnx", dynamic_shapes=({0: "batch"},), verbose=False)

result = normfuse.optimize(folder / "exported.onnx")
result.save(folder / "optimized.onnx")
result.report.save(folder / "report.html")
print(result.report)

# The file that ships, against the module that it came from: this checks the exporter too.
print("Against the module:", normfuse.verify(model, folder / "optimized.onnx", images))
