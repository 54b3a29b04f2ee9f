"""Int8: choose the exact rewrites by the error under ONNX Runtime's quantizer, and call that quantizer."""
