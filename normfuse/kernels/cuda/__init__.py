"""Kernels for NVIDIA GPUs: `schedules` writes them with TVM, `build` compiles them, `bundle` ships them."""

from pathlib import Path

LAUNCH_HEADER = Path(__file__).with_name("launch.h")
