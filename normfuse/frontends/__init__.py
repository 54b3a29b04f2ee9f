"""Frontends read an ONNX or fx graph into the passes' IR, and write the changes back."""
