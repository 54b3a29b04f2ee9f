"""Running ONNX models in ONNX Runtime, whole and node by node."""
