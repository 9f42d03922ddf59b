"""A caller that does its own comparing gets the verdict's check of logic, against what it compared with."""

import ctypes
import pickle
import threading
import warnings
from unittest import mock

import numpy as np
import pypto.language as pl
import pytest
import torch
import torch.nn.functional as F
from debugkit import MODES_SEE_INDEXING, noise
from pypto.runtime import ChipWorker

from harness.core.finding import CaseError
from harness.core.torch_private import without_function_modes
from harness.debug import kept
from harness.debug.postmortem import RECENT_CALLS, RecentCalls
from harness.standin.launch import check_calls

SOURCE = """
import pypto.language as pl
import torch

@pl.jit
def norm(x: pl.Tensor, y: pl.Out[pl.Tensor], epsilon: pl.Scalar[pl.FP32]):
    with pl.at(level=pl.Level.CORE_GROUP):
        band = pl.cast(x, pl.FP32)
        mean = pl.mul(pl.row_sum(pl.mul(band, band)), 1 / 256)
        y[:] = pl.cast(pl.row_expand_div(band, pl.sqrt(pl.add(mean, epsilon))), pl.BF16)
    return y

def reference(x):
    return (x.float() / (x.float().square().mean(-1, keepdim=True) + 1e-6).sqrt()).bfloat16()
"""
RIGHT, WRONG = 1e-6, 1e-2
LOOSE = {"rtol": 2e-2, "atol": 2e-2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path, names = tmp_path_factory.mktemp("model") / "model.py", {}
    path.write_text(SOURCE)
    exec(compile(SOURCE, str(path), "exec"), names)
    return names


def judged(script):
    """The warnings and the notes."""
    with RECENT_CALLS.using(recent := RecentCalls()), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        script()
        notes = check_calls(recent)
    return [str(each.message) for each in caught], notes


def compared_by(model, check, epsilon):
    def script():
        x, y = noise(16, 256).bfloat16(), torch.empty(16, 256, dtype=torch.bfloat16)
        model["norm"](x, y, epsilon)
        want = model["reference"](x)
        x.zero_()  # A script is free to reuse its inputs.
        check(y, want)

    return judged(script)


ROWS = torch.arange(16) % 3 > 0
CHECKS = {
    "allclose": lambda y, want: torch.allclose(y.float(), want.float(), **LOOSE),
    "assert_close": lambda y, want: torch.testing.assert_close(want, y, **LOOSE),
    "difference": lambda y, want: (want.double() - y).abs().max(),
    "in place": lambda y, want: want.float().sub_(y),
    "loss": lambda y, want: F.mse_loss(y.float(), want.float()),
    "cosine": lambda y, want: F.cosine_similarity(y.flatten().float(), want.flatten().float(), 0),
    "sliced": lambda y, want: torch.allclose(y[:9, 8:].float(), want[:9, 8:].float(), **LOOSE),
    "transposed": lambda y, want: torch.allclose(y.T.contiguous().float(), want.T.float(), **LOOSE),
    "masked": lambda y, want: torch.isclose(y[ROWS].float(), want[ROWS].float(), **LOOSE).all(),
    "row by row": lambda y, want: [torch.allclose(a, b, **LOOSE) for a, b in zip(y, want, strict=True)],
    "joined": lambda y, want: torch.cat([want, y]) - torch.cat([want, want]),
    "copied": lambda y, want: torch.zeros(16, 256).copy_(y)[2:] - want[2:],
    "numpy": lambda y, want: np.testing.assert_allclose(y.float().numpy(), want.float().numpy(), **LOOSE),
    "numpy sliced": lambda y, want: np.abs(y.float().numpy()[3:] - want.double().numpy()[3:]).max(),
    "numpy allclose": lambda y, want: np.allclose(want.float().numpy(), y.float().numpy().astype(float), **LOOSE),
    "beside a repeat": lambda y, want: (torch.equal(y, y.clone()), torch.allclose(y, want, **LOOSE)),
    "beside a wrong one": lambda y, want: (torch.allclose(y, want * 1.1), torch.allclose(y, want, **LOOSE)),
}


@pytest.mark.parametrize("check", CHECKS)
def test_a_wrong_epsilon_is_told_however_the_output_is_compared(model, check):
    if check == "masked" and not MODES_SEE_INDEXING:
        pytest.skip("this torch hides indexing from a mode")
    said, notes = compared_by(model, CHECKS[check], RIGHT)
    assert not said and not any("not checked" in note for note in notes)
    (warning,) = compared_by(model, CHECKS[check], WRONG)[0]
    assert warning.startswith("[mismatch, warning]") and "logic" in warning


@pytest.mark.parametrize(
    "use",
    [
        lambda y, want: y.isfinite().all(),
        lambda y, want: y - noise(16, 256, seed=1),
        lambda y, want: y - noise(16, 256).bfloat16(),  # Its own input.
        lambda y, want: y - y.mean(1, keepdim=True),
        lambda y, want: torch.equal(y, y.clone()),
        lambda y, want: torch.allclose(y.mul_(1.01), want, **LOOSE),  # No longer what the kernel gave.
    ],
)
def test_what_is_no_reference_gives_a_note_and_no_warning(model, use):
    note = "the logic of 'y' of 'norm' was not checked, as no tensor was seen compared with it"
    assert compared_by(model, use, RIGHT) == ([], [note])


@pytest.mark.parametrize("wanted", [lambda want: want / 4, lambda want: want * 3])
def test_a_subtraction_counts_if_the_output_is_a_multiple_of_the_other_tensor(model, wanted):
    (warning,) = compared_by(model, lambda y, want: (y - wanted(want)).abs().max(), RIGHT)[0]
    assert "logic" in warning


def test_it_is_an_error_to_compare_a_tensor_that_the_real_runtime_does_not_copy_back(tmp_path):
    source = SOURCE.replace("pl.Out[pl.Tensor]", "pl.Tensor").replace("CORE_GROUP):", "CORE_GROUP) as task:")
    path, names = tmp_path / "model.py", {}
    path.write_text(source)
    exec(compile(source, str(path), "exec"), names)
    assert "does not copy it back" in compared_by(names, lambda y, want: None, RIGHT)[0][0]
    with pytest.raises(CaseError, match="leaves it as it was"):
        compared_by(names, CHECKS["allclose"], RIGHT)


def test_calls_that_fill_the_parts_of_one_tensor(model):
    def script():
        x, y = noise(3, 16, 256).bfloat16(), torch.empty(3, 16, 256, dtype=torch.bfloat16)
        for part, epsilon in enumerate([RIGHT, WRONG, RIGHT]):
            model["norm"](x[part], y[part], epsilon)
        assert torch.allclose(y.float(), model["reference"](x).float(), **LOOSE)

    assert len(judged(script)[0]) == 1


def test_an_output_that_an_earlier_call_rounded_is_no_fault_of_the_next(model):
    def normed(x):
        return x * x.square().mean(1, True).rsqrt()

    def script():
        x, middle, y = noise(16, 256).bfloat16(), *torch.empty(2, 16, 256, dtype=torch.bfloat16)
        model["norm"](x, middle, RIGHT)
        model["norm"](middle, y, RIGHT)
        assert torch.allclose(y.float(), normed(normed(x.float())), **LOOSE)

    assert not judged(script)[0]


def test_watching_changes_nothing_that_the_script_sees_and_ends_with_it(model):
    def check(y, want):
        array = y.float().numpy()
        assert repr(array) == repr(np.array(array)) and type(pickle.loads(pickle.dumps(array))) is np.ndarray
        assert type(array + 1) is np.ndarray and np.concatenate([array, array]).shape == (32, 256)
        assert torch.vmap(lambda row: (row - row).float())(y).shape == y.shape

    modes = torch.overrides._get_current_function_mode_stack()
    compared_by(model, check, RIGHT)
    assert torch.overrides._get_current_function_mode_stack() == modes


CALLER = f"""
def check(epsilon):
    x, y = torch.randn(16, 256).bfloat16(), torch.empty(16, 256, dtype=torch.bfloat16)
    norm(x, y, epsilon)
    torch.testing.assert_close(y, reference(x), rtol=2e-2, atol=2e-2)

def test_right():
    check({RIGHT})

def test_wrong():
    check({WRONG})

def test_unseen():
    norm(torch.ones(16, 256).bfloat16(), torch.empty(16, 256, dtype=torch.bfloat16), 0.0)

if __name__ == "__main__":
    test_wrong()
"""


def test_in_a_test_and_in_a_script(project):
    project.write(test_model=SOURCE + CALLER)
    done = project.run()
    assert done.ret == 0 and done.out.count("[mismatch, warning]") == 1 and "was not checked" in done.out
    outcomes = project.run("--strict-findings").outcomes
    assert outcomes == {"test_right": "passed", "test_wrong": "failed", "test_unseen": "passed"}
    done = project.run_process("run", "--strict-findings", "test_model.py", module="harness")
    assert done.ret == 1 and "[mismatch, warning]" in done.out and "test_model.py:18" in done.out


# A call borrows its large inputs. Whatever the caller does to them later, it is judged on what it was given.


def borrowing(model, epsilon, after, before=lambda x: x):
    """`after` gets what `before` gave. Gives the warnings, the notes, and whether the input was never copied."""
    is_shared = []

    def script():
        x, y = noise(16, 256).bfloat16(), torch.empty(16, 256, dtype=torch.bfloat16)
        held = before(x)
        model["norm"](x, y, epsilon)
        want = model["reference"](x)
        calls = RECENT_CALLS.get().watched.calls
        own = calls[-1]
        after(held)
        torch.allclose(y.float(), want.float(), **LOOSE)
        with without_function_modes():
            is_shared.append(own.inputs["x"].data_ptr() == x.data_ptr())

    with mock.patch.object(kept, "_LEAST_BORROWED", 1024):
        return *judged(script), is_shared[0]


def as_numpy(x):
    return x.view(torch.int16).numpy()


def in_a_thread(x):
    thread = threading.Thread(target=x[3, 5:6].zero_)
    thread.start()
    thread.join()


WRITES = {
    "method": lambda x: x.normal_(),
    "item": lambda x: x.__setitem__((3, 5), 100.0),
    "operator": lambda x: x.__ipow__(2),
    "view": lambda x: x[2:].T.zero_(),
    "data": lambda x: x.data.add_(1),
    "out": lambda x: torch.neg(x, out=x),
    "inplace": lambda x: F.relu(x, inplace=True),
    "list": lambda x: torch._foreach_add_([x], 1),
    "overload": lambda x: torch.ops.aten.add_.Scalar(x, 1),
    "numpy": lambda x: as_numpy(x).fill(0),
    "pointer": lambda x: ctypes.memset(x.data_ptr(), 0, 64),
}


def test_an_input_that_nothing_writes_is_not_copied(model):
    warned, notes, is_shared = borrowing(model, WRONG, lambda x: x.float().mul_(2))
    assert len(warned) == 1 and not notes and is_shared


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(("epsilon", "count"), [(RIGHT, 0), (WRONG, 1)])
def test_an_input_is_copied_before_it_is_written(model, write, epsilon, count):
    warned, notes, is_shared = borrowing(model, epsilon, WRITES[write])
    assert len(warned) == count and not notes and not is_shared


def test_an_input_that_numpy_shares_is_copied_at_once(model):
    warned, notes, _ = borrowing(model, RIGHT, lambda array: array.fill(0), before=as_numpy)
    assert not warned and not notes


def test_the_simulators_own_view_does_not_make_a_second_call_copy(model):
    def first_call(x):
        model["norm"](x, torch.empty_like(x), RIGHT)

    assert borrowing(model, RIGHT, lambda _: None, before=first_call)[2]


def test_an_input_that_numpy_got_between_two_calls_is_copied(model):
    def first_call(x):
        model["norm"](x, torch.empty_like(x), RIGHT)
        return as_numpy(x)

    assert not borrowing(model, RIGHT, lambda array: array.fill(0), before=first_call)[0]


def test_a_later_call_may_write_the_input(model):
    warned, _, is_shared = borrowing(model, RIGHT, lambda x: model["norm"](noise(16, 256).abs().bfloat16(), x, RIGHT))
    assert not warned and not is_shared


@pytest.mark.parametrize(
    ("before", "after"),
    [(lambda x: x, in_a_thread), (lambda x: x.data_ptr(), lambda address: ctypes.memset(address + 5000, 0, 2))],
    ids=["thread", "old pointer"],
)
def test_a_write_that_is_not_seen_coming_gives_a_note_and_no_false_alarm(model, before, after):
    warned, notes, _ = borrowing(model, RIGHT, after, before)
    assert not warned and "the inputs were changed after the call" in notes[0]


def test_a_large_call_is_blamed_only_if_it_gives_the_same_results_again(model):
    with mock.patch.object(kept, "MAX_COPIED_BYTES", 1024):
        assert len(borrowing(model, WRONG, lambda _: None)[0]) == 1
        warned, notes, _ = borrowing(model, WRONG, lambda at: ctypes.memset(at + 5000, 0, 2), lambda x: x.data_ptr())
    assert not warned and "the inputs were changed after the call" in notes[0]


@pl.jit
def accumulate(x: pl.Tensor, total: pl.InOut[pl.Tensor], y: pl.Out[pl.Tensor], gain: pl.Scalar[pl.FP32]):
    with pl.at(level=pl.Level.CORE_GROUP):
        both = pl.add(pl.cast(total[:, :], pl.FP32), x[:, :])
        total[:] = pl.cast(both, pl.BF16)
        y[:] = pl.mul(both, gain)
    return y


@pytest.mark.parametrize(("gain", "count"), [(1.0, 0), (1.02, 1)])
@pytest.mark.parametrize("later_calls", [0, 1])
def test_a_call_is_judged_on_what_a_device_tensor_held_before_it(gain, count, later_calls):
    dtype = torch.bfloat16

    def script():
        x, y = noise(16, 256), torch.empty(16, 256)
        compiled = accumulate.compile(x, x.to(dtype, copy=True), y, gain)
        with ChipWorker() as worker:
            total = worker.alloc_tensor(x.shape, dtype, init=x.to(dtype))
            compiled(x, total, y, gain)
            for _ in range(later_calls):
                compiled(x, total, torch.empty_like(y), gain)
        torch.allclose(y, x + x.to(dtype), **LOOSE)

    warned, notes = judged(script)
    assert len(warned) == count and not [each for each in notes if "'y'" in each], notes
