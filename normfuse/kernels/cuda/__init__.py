"""Kernels for NVIDIA GPUs: `schedules` writes them with TVM, `build` compiles them, `bundle` ships them."""
