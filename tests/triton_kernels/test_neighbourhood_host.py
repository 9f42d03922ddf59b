"""What neighbourhood attention refuses, and what it launches. These need neither Triton nor a GPU."""

import sys
from unittest.mock import MagicMock

import pytest
import torch

from kernels.triton.neighbourhood import neighbourhood_attention


@pytest.fixture
def launch(monkeypatch):
    module = MagicMock()
    monkeypatch.setitem(sys.modules, "kernels.triton.neighbourhood_kernel", module)
    return module.attend.__getitem__.return_value


def call(shape=(1, 6, 8, 2, 16), **changes):
    q = torch.zeros(shape)
    neighbourhood_attention(**{"q": q, "k": q, "v": q, "out": q.clone(), "window": [3, 3], **changes})


@pytest.mark.parametrize(("causal", "axis"), [([True, False], 0), ([False, True], 1), ([True, True], 0)])
def test_bias_with_a_causal_axis_is_refused_before_any_launch(launch, causal, axis):
    bias = torch.zeros(2, 5, 5)
    with pytest.raises(NotImplementedError, match=f"bias cannot be used with a causal axis, and axis {axis} is causal"):
        call(bias=bias, causal=causal)
    launch.assert_not_called()
    call(bias=bias)
    call(causal=causal)
    assert launch.call_count == 2


def test_bias_with_an_even_window_is_refused(launch):
    with pytest.raises(NotImplementedError, match="odd windows, and that of axis 1 is 4"):
        call(bias=torch.zeros(2, 5, 7), window=[3, 4])
    launch.assert_not_called()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shape": (1, 2, 16)}, "one to three axes"),
        ({"shape": (1, 6, 8, 2, 24)}, "head dimension is 24"),
        ({"window": [3]}, r"window is \[3\], but must have one entry for each of 2 axes"),
        ({"window": [3, 1]}, "axis 1 has length 8, window 1"),
        ({"dilation": [3, 1]}, "axis 0 has length 6, window 3 and dilation 3"),
        ({"dilation": [1, 0]}, "dilation 0"),
        ({"bias": torch.zeros(2, 5, 3)}, r"bias has shape \[2, 5, 3\], but must have shape \[2, 5, 5\]"),
        ({"k": torch.zeros(1, 6, 8, 2, 16).half()}, "k is torch.float16, but must be torch.float32"),
        ({"v": torch.zeros(1, 8, 6, 2, 16).transpose(1, 2)}, "v must be contiguous"),
        ({"lse": torch.zeros(1, 6, 8, 2, device="meta")}, "lse is on meta, but the query is on cpu"),
    ],
)
def test_bad_arguments_are_named(launch, changes, message):
    with pytest.raises(ValueError, match=message):
        call(**changes)
    launch.assert_not_called()
