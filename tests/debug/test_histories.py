"""A mismatch gives the history of its worst element."""

import re

import pytest
import torch
from debugkit import (
    FLASH,
    flash_golden,
    flash_tensors,
    history,
    in_kernel,
    noise,
    run,
    values_at,
)

from harness.debug import rerun


def flash(right="", wrong="", golden=flash_golden):
    assert right in FLASH
    return run(FLASH.replace(right, wrong), golden, **flash_tensors())


def worst(result):
    return tuple(map(int, re.match(r"y\[(\d+), (\d+)\]", history(result)).groups()))


def test_flash_attention_passes_with_no_bug():
    assert flash().passed


def test_a_wrong_head_shows_as_the_wrong_rows_of_k():
    result = flash("head // 2", "head % 2")
    (row, column), text = worst(result), history(result)
    head = row // 16
    read, wanted = (f"{64 * kv}:{64 * kv + 64}" for kv in (head % 2, head // 2))
    assert f"It came from k[{read}, 0:64], q[{row}, 0:64] and v[{read}, {column}]." in text
    assert f"depends on k[{wanted}, 0:64] and v[{wanted}, {column}], which the kernel did not use" in text
    assert values_at(text, "head") == f"kv = {head} % 2 = {head % 2}"


def test_a_wrong_scale_shows_in_its_line():
    text = history(flash("0.125", "0.25"))
    product, scaled = map(float, re.search(r"mul\((\S+), 0\.25\) = (\S+)", values_at(text, "scale")).groups())
    assert scaled == pytest.approx(product / 4, rel=1e-5) and "did not use" not in text


def test_a_missed_rescale_shows_the_old_sum_going_in_unchanged():
    text = history(flash("pl.row_expand_mul(acc, alpha)", "acc"))
    taken, before = re.search(r"= add\((\S+), .*before: (\S+)\)", values_at(text, "rescale")).groups()
    assert taken == before and "(j=1, the last of 2 times)" in text and "did not use" not in text


def test_the_store_gives_the_loops_around_its_launch_and_in_its_kernel():
    body = """
        for half in pl.range(2):
            with AT):
                for row in pl.range(8):
                    y[half * 8 + row : half * 8 + row + 1, :] = pl.neg(x[half * 8 + row : half * 8 + row + 1, :])
        """
    x = torch.zeros(16, 32)
    x[13, 4] = 1
    assert re.match(r"y\[13, 4\] .*half=1\) with row=5\.", history(run(body, lambda t: t["x"], x=x)))


def spiked(row, column):
    """A golden from which the output differs most at this element."""

    def golden(t):
        y = torch.ones_like(t["y"])
        y[row, column] = 30000
        return y

    return golden


@pytest.mark.parametrize(
    ("body", "source"),
    [
        ("y[:] = pl.transpose(x[0:32, 16:32], 0, 1)", "x[5, 19]"),
        ("y[:] = pl.reshape(x[0:32, 0:16], [16, 32])", "x[6, 5]"),
        ("y[:] = pl.concat(x[16:32, 24:32], x[0:16, 0:24])", "x[19, 29]"),
        ("y[:] = pl.col_expand_add(x[0:16, :], pl.col_sum(x[16:32, :]))", "x[{3, 16:32}, 5]"),
        ("y[:] = pl.matmul(x[0:16, :], x[:, :])", "63 elements within x[0:32, 0:32]"),
        ("y[:] = pl.fillpad(pl.slice(x, [16, 32], [0, 0], valid_shape=[16, 4]))", "no input"),
        ("y[:] = pl.gather(x[0:16, :], -1, i[:, :])", "i[3, 5] and x[3, 26]"),
        ("y[:] = x[pl.read(i, [0, 20]) : pl.read(i, [0, 20]) + 16, :]", "i[0, 20] and x[14, 5]"),
        (
            "t = pl.tile.mgather(x, pl.load(i, [0, 0], [1, 16]))\ny = pl.store(t, [0, 0], y)",
            "i[0, 0:16] and x[28, 5]",
        ),
        (
            "for lane in pl.split_aiv(2, mode=pl.SplitMode.UP_DOWN):\n    y[:] = pl.neg(x[16:32, :])",
            "x[19, 5]",
        ),
    ],
)
def test_an_element_is_followed_through_ops_that_move_it(body, source):
    indices = torch.arange(31, -1, -1, dtype=torch.int32).expand(16, 32).contiguous()
    result = run(in_kernel(body), spiked(3, 5), x=noise(32, 32), i=indices)
    assert f"It came from {source}." in history(result), result.error


def test_an_element_is_followed_from_the_cube_to_a_lane_and_back():
    body = """
        product = pl.matmul(x[0:16, :], w)
        for lane in pl.split_aiv(2, mode=pl.SplitMode.UP_DOWN):
            whole = pl.aic_gather(pl.neg(pl.aiv_shard(product)))
        y[:] = pl.matmul(whole, w)
        """
    result = run(in_kernel(body), spiked(11, 5), x=noise(32, 32), w=noise(32, 32))
    assert "It came from w[0:32, 0:32] and x[11, 0:32]." in history(result), result.error


def test_a_selection_depends_on_its_own_bit_of_the_mask():
    body = """
        t = pl.load(x, [0, 0], [16, 32])
        r = pl.sel(pl.cmps(t, 0.0, cmp_type=4), t, pl.neg(t), pl.create_tile([1, 32], dtype=pl.UINT8))
        y = pl.store(r, [0, 0], y)
        """
    assert "It came from x[3, 5]." in history(run(in_kernel(body), spiked(3, 5)))


def test_a_scattered_element():
    body = "y = pl.mscatter(pl.load(x, [0, 0], [16, 32]), pl.load(i, [0, 0], [16, 32]), y)"
    backwards = torch.arange(511, -1, -1, dtype=torch.int32).view(16, 32)
    assert "and x[12, 26]." in history(run(in_kernel(body), spiked(3, 5), x=noise(16, 32), i=backwards))


def test_a_product_into_a_window_of_its_accumulator():
    body = """
        acc = pl.create_tile([16, 64], dtype=pl.FP32, target_memory=pl.MemorySpace.Acc)
        a = pl.load(x, [0, 0], [16, 32], target_memory=pl.MemorySpace.Mat)
        for n in pl.range(2):
            b = pl.load(w, [0, n * 32], [32, 32], target_memory=pl.MemorySpace.Mat)
            part = pl.matmul_acc(pl.slice(acc, [16, 32], [0, n * 32]), a, b, init_cond=True)  # product
        y = pl.store(acc, [0, 0], y)
        """
    text = history(run(in_kernel(body), spiked(3, 5), x=noise(16, 32), w=noise(32, 64), y=torch.zeros(16, 64)))
    assert "It came from w[0:32, 5] and x[3, 0:32]." in text
    assert "acc[3, 5] = matmul_acc(a[3, 0:32], b[0:32, 5]" in values_at(text, "product")


TWO_STAGES = """
    doubled = pl.create_tensor([16, 32], dtype=pl.FP32)
    for row in pl.range(16):
        with AT):
            doubled[row : row + 1, :] = pl.mul(x[row : row + 1, :], 2.0)  # first
    for row in pl.range(16):
        with AT):
            y[row : row + 1, :] = pl.add(doubled[15 - row : 16 - row, :], 1.0)  # second
    """


def test_only_the_last_store_of_an_element_counts_and_every_atomic_add():
    body = """
        with AT):
            y[:] = x[0:16, :]
        with AT):
            y[:] = x[16:32, :]
        for n in pl.range(2):
            with AT):
                y = pl.assemble(y, x[32 + 16 * n : 48 + 16 * n, :], [0, 0], atomic=pl.AtomicType.Add)
        """
    assert "It came from x[{19, 35, 51}, 5]." in history(run(body, spiked(3, 5), x=noise(64, 32)))


def test_a_run_that_overflows_the_tape_gives_the_same_history(monkeypatch):
    whole = history(run(TWO_STAGES, spiked(13, 5)))
    monkeypatch.setattr("harness.debug.steps.MAX_STEPS", 30)
    assert "It came from x[2, 5]." in whole and history(run(TWO_STAGES, spiked(13, 5))) == whole


def test_a_history_says_when_a_bound_cut_it_short(monkeypatch):
    monkeypatch.setattr("harness.debug.steps.MAX_STEPS", 20)
    text = history(flash("0.125", "0.25"))
    assert "This history is cut short" in text and "did not use" not in text and values_at(text, "store")
    monkeypatch.setattr(rerun, "MAX_SECONDS", 0)
    text = history(flash("0.125", "0.25"))
    assert "by task 'flash'" in text and "Its history is left out, as running the case again" in text
