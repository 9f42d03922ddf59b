"""Where the Triton cases can run: on a GPU, or on the CPU under Triton's interpreter."""

import os

import pytest

from harness import DataType

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

needs_device = pytest.mark.arch("cpu" if INTERPRETED else "sm80+")


def need_triton(dtype=DataType.FP32):
    pytest.importorskip("triton", reason="Triton is not installed: pip install '.[triton]'")
    if INTERPRETED and dtype is DataType.BF16:
        pytest.skip("Triton's interpreter cannot compute in BF16")


def case(name, manual=False, **params):
    return {"name": name, "params": params, "manual": manual}
