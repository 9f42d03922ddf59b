"""Iterations may run in batches. Nothing that a user sees may depend on that."""

import re
import textwrap
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
from batchkit import CHOSEN, GIVEN, bits, eagerly, same_both_ways, seeded
from hypothesis import assume, example, given
from hypothesis import strategies as st
from simkit import simulate, source_of

from harness.card import races, speculation
from harness.card.memory import LONG_STREAK
from harness.card.speculation import Speculation
from harness.language.source import parse
from harness.sim import batching, lockstep

NEW = "pl.create_tensor([16, 32], dtype=pl.FP32)"


# Kernels. Iteration `i` has the tile `a`.

TENSORS = "x: BIG, n: N, y: pl.InOut[BIG], z: pl.InOut[BIG], m: pl.InOut[pl.Tensor[[8, 16], pl.INT32]]"
ROWS = "[i * 8 : i * 8 + 8, :]"
SOUND = [
    "a = pl.exp(pl.mul(a, 0.1))",
    "a = pl.add(a, x[0:8, :])",
    f"a = pl.add(a, pl.slice(x, [8, 32], [{CHOSEN} * 8, 0]))",
    "a = pl.row_expand_sub(a, pl.row_max(a))",
    "a = pl.row_expand_add(x[8:16, :], pl.row_sum(a))",
    "a = pl.col_expand_add(a, pl.col_sum(a))",
    "a = pl.col_expand_mul(a, x[i : i + 1, :])",
    "a = pl.cast(pl.cast(a, pl.BF16), pl.FP32)",
    "a = pl.mul(a, pl.read(x, [i, 3]))",
    "a = pl.mul(a, pl.cast(pl.cast((i - 3) // 2 + (i - 5) % 3, pl.INT32), pl.FP32))",
    "a = pl.reshape(pl.transpose(a, 0, 1), [8, 32])",
    "a = pl.reshape(pl.row_expand_add(pl.transpose(a, 0, 1), pl.row_sum(pl.transpose(a, 0, 1))), [8, 32])",
    "a = pl.assemble(a, pl.neg(a[0:1, 8:16]), [2, 16])",
    "pl.write(a, [1, 2], pl.read(x, [i, 0]))",
    "a = pl.fillpad(pl.set_validshape(a, 8, 32 - i))",
    f"if {CHOSEN} > 2:\n    a = pl.neg(a)",
    f"if i < 3:\n    z{ROWS} = a\nelse:\n    a = pl.abs(a)",
    f"for j in pl.range({CHOSEN}):\n    a = pl.add(a, x[j * 8 : j * 8 + 8, :])",
    f"a = pl.add(a, y{ROWS})",
    "a = pl.add(a, half[i * 3 : i * 3 + 8, :])",
    "pl.write(m, [i, 0], pl.read(n, [i]))",
    "a = pl.mul(a, pl.read(a, [2, 5]))",
    "at = pl.col_expand(pl.full([8, 32], dtype=pl.INT32, value=0), pl.reshape(n[:], [1, 32]))\n"
    "a = pl.gather(a, dim=-1, index=at)",
    "a = pl.add(a, pl.fillpad(pl.slice(x, [8, 32], [i, 0], valid_shape=[5, 24])))",
    "a = pl.concat(a[:, 16:32], pl.neg(a[:, 0:16]))",
    "a = pl.mul(a, pl.cast(pl.add(pl.full([8, 32], dtype=pl.INT32, value=1), pl.read(n, [i])), pl.FP32))",
]
OTHERS = [
    "a = pl.add(a, y[0:8, :])",
    "a = pl.add(a, y[56:64, :])",
    "z[0:8, :] = a",
    "z[8:16, :] = x[0:8, :]",
    f"z{ROWS} = a\na = pl.add(a, z{ROWS})",
    f"z{ROWS} = y{ROWS}\ny{ROWS} = a",
    "z = pl.assemble(z, a, [16, 0], atomic=pl.AtomicType.Add)",
    "pl.write(m, [0, i], pl.read(n, [i]))",
    "a = pl.add(a, pl.slice(x, [8, 32], [i * 9, 0]))",
    f"a = pl.add(a, pl.slice(x, [8, 32], [8 // {CHOSEN}, 0]))",
    f"a = pl.add(a, never{ROWS})",
    "a = pl.add(a, half[i * 4 : i * 4 + 8, :])",
    "a = pl.set_validshape(a, 8, 32 - i)",
    "for j in pl.range(3):\n    if j == i:\n        break\n    a = pl.neg(a)",
]
HEADS = {"blocks": "for i in pl.spmd(8):", "loop": "with AT):\n  for i in pl.range(8):"}


def kernel(head, steps):
    lines = "\n".join([f"a = pl.neg(x{ROWS})", *steps, f"y{ROWS} = a"])
    new = "".join(f"{name} = pl.create_tensor([64, 32], dtype=pl.FP32)\n" for name in ("never", "half"))
    return f"{new}with AT):\n  half[0:32, :] = pl.neg(x[0:32, :])\n{HEADS[head]}\n{textwrap.indent(lines, '    ')}"


@pytest.mark.parametrize("head", HEADS)
def test_sound_iterations_run_as_one_batch(head):
    ran, batches = same_both_ways(TENSORS, kernel(head, SOUND), GIVEN)
    assert batches == 1 and not ran.findings, ran.text


@pytest.mark.parametrize("step", OTHERS)
@pytest.mark.parametrize("head", HEADS)
def test_iterations_that_meet_or_fault(head, step):
    same_both_ways(TENSORS, kernel(head, [step]), GIVEN)


@seeded(40)
@given(st.sampled_from(list(HEADS)), st.lists(st.sampled_from(SOUND + OTHERS[:8]), min_size=1, max_size=5))
def test_any_kernel_gives_the_same_bits_and_findings(head, steps):
    same_both_ways(TENSORS, kernel(head, steps), GIVEN)


# `a` is partly valid, or partly undefined, in the same way in each iteration.
NARROWED = [
    "a = pl.set_validshape(a, 5, 24)",
    "a = pl.slice(x, [8, 32], [i, 0], valid_shape=[3, 32])",
    "a = pl.add(a, pl.slice(x, [8, 32], [0, 0], valid_shape=[6, 8]))",
    "a = pl.add(a, never[0:8, :])",
]
ON_NARROWED = [
    *NARROWED,
    "a = pl.exp(pl.mul(a, pl.read(x, [i, 3])))",
    "a = pl.add(x[8:16, :], a)",
    "a = pl.cast(pl.cast(a, pl.BF16), pl.FP32)",
    "a = pl.row_expand_sub(a, pl.row_max(a))",
    "a = pl.row_expand_add(x[8:16, :], pl.row_sum(a))",
    "a = pl.col_expand_mul(a, a[2:3, :])",
    "a = pl.reshape(pl.neg(pl.reshape(pl.set_validshape(a, 4, 32), [16, 16])), [8, 32])",
    "a = pl.set_validshape(a, 8, 32)",
    "a = pl.set_validshape(a, 0, 32)",
    "a = pl.set_validshape(a, 8, 32 - i)",
    "a = pl.fillpad(a, pad_value=pl.PadValue.max)",
    f"z{ROWS} = pl.fillpad(a)",
    "z = pl.assemble(z, a, [i * 8, 0])",
    "if i % 3 == 0:\n    a = pl.neg(a)",
]


@seeded(80)
@given(st.sampled_from(NARROWED), st.lists(st.sampled_from(ON_NARROWED), min_size=1, max_size=5))
def test_tiles_that_are_partly_valid_alike(first, steps):
    body = kernel("blocks", [first, *steps]).replace(f"y{ROWS} = a", "y = pl.assemble(y, a, [i * 8, 0])")
    assume(simulate(TENSORS, body, given=GIVEN).compiled)
    same_both_ways(TENSORS, body, GIVEN)


def test_partly_valid_tiles_stay_in_one_stack():
    steps = [NARROWED[0], *ON_NARROWED[4:10], "a = pl.fillpad(a)"]
    one_by_one = lockstep.BatchFrame._one_by_one
    with mock.patch.object(lockstep.BatchFrame, "_one_by_one", autospec=True, side_effect=one_by_one) as spy:
        _, batches = same_both_ways(TENSORS, kernel("blocks", steps), GIVEN)
    singly = {call.args[1].stmt.op.name for call in spy.call_args_list}
    assert batches == 1 and singly == {"get_block_idx", "element", "assemble"}  # The store has undefined elements.


@pytest.mark.parametrize("values", ["pl.neg(x[i : i + 1, :])", "pl.maximum(x[i : i + 1, :], 0.5)"])
def test_sorts_keep_their_bits(values):
    body = f"""
        for i in pl.spmd(8):
            pairs = pl.sort32({values}, pl.arange(0, [1, 256], dtype=pl.UINT32))
            pairs = pl.mrgsort(pairs, block_len=64)
            y[i : i + 1, :] = pl.gather(pairs, mask_pattern=pl.tile.MaskPattern.P0101)
            m[i : i + 1, :] = pl.gather(pairs, mask_pattern=pl.tile.MaskPattern.P1010, output_dtype=pl.INT32)
        """
    rows = "pl.Tensor[[8, 256], pl.FP32]"
    tensors = f"x: {rows}, y: pl.Out[{rows}], m: pl.Out[pl.Tensor[[8, 256], pl.INT32]]"
    assert same_both_ways(tensors, body, {})[1] == 1


PATCHES = [
    "b[2:3, :] = a[0:1, :]",
    "b[0:4, :] = x[0:4, :]",
    "b[4:8, :] = pl.neg(a[4:8, :])",
    "b[i : i + 1, :] = x[i * 2 : i * 2 + 1, :]",
    "b[0:8, 0:32] = pl.abs(a)",
    "pl.write(b, [1, 2], pl.read(x, [i, 0]))",
    "c = pl.assemble(c, b[0:2, :], [6, 0])",
    "c = pl.assemble(b, x[i : i + 1, :], [3, 0])",
    "b = pl.neg(c)",
    "a = pl.add(a, b)",
]
TESTS = st.sampled_from(["i < 5", "i % 2 == 0", f"{CHOSEN} > 2"])
BRANCHES = st.recursive(
    st.sampled_from(PATCHES),
    lambda inner: st.one_of(
        st.builds("{}\n{}".format, inner, inner),
        st.builds(lambda test, then: f"if {test}:\n{textwrap.indent(then, ' ')}", TESTS, inner),
        st.builds(
            lambda test, *arms: "if {}:\n{}\nelse:\n{}".format(test, *(textwrap.indent(x, " ") for x in arms)),
            *(TESTS, inner, inner),
        ),
    ),
    max_leaves=8,
)


@seeded(40)
@given(st.sampled_from(["pl.create_tensor([8, 32], dtype=pl.FP32)", "pl.neg(x[0:8, :])", "pl.abs(a)"]), BRANCHES)
def test_tiles_that_branches_fill_piece_by_piece(start, steps):
    steps = [
        f"b = {start}",
        "c = pl.full([8, 32], dtype=pl.FP32, value=2.0)",
        steps,
        f"z{ROWS} = b",
        "a = pl.add(a, c)",
    ]
    same_both_ways(TENSORS, kernel("blocks", steps), GIVEN)


def test_a_race_names_the_same_one_of_many_repeated_reads():
    body = """
        with AT):
            for i in pl.range(300):
                z[0:8, :] = pl.neg(y[i % 2 * 8 : i % 2 * 8 + 8, :])
        with AT):
            y[0:8, :] = x[0:8, :]
        """
    ran, batches = same_both_ways(TENSORS, body, GIVEN)
    assert batches and ran.found("race", "with i=")


@pytest.mark.parametrize(("first", "later"), [("i == 0", True), ("i == 7", False)])
def test_only_a_store_after_the_first_read_depends_on_the_order_of_adds(first, later):
    body = f"""
        for j in pl.spmd(3):
            z = pl.assemble(z, x[j : j + 8, :], [0, 0], atomic=pl.AtomicType.Add)
        for i in pl.spmd(8):
            if i == 3:
                y{ROWS} = pl.neg(x{ROWS})
            if {first}:
                pl.write(m, [0, 0], pl.cast(pl.read(z, [i, 0]), pl.INT32))
        """
    ran, batches = same_both_ways(TENSORS, body, GIVEN)
    assert batches and ("bits of 'y' can vary" in ran.text) == later, ran.text


def test_a_later_store_races_with_the_reads_of_a_batch():
    body = f"for i in pl.spmd(8):\n    z{ROWS} = y{ROWS}\nwith AT):\n    y[16:24, :] = x[0:8, :]"
    ran, batches = same_both_ways(TENSORS, body, GIVEN)
    ran.found("race", "block 2 of")
    assert batches == 1


def test_the_first_stores_of_a_batch_of_tasks_race_with_a_later_task():
    body = f"""
        with pl.manual_scope():
            for i in pl.range(8):
                with AT):
                    y{ROWS} = pl.neg(x{ROWS})
            with AT):
                z[0:8, :] = y[20:28, :]
        """
    ran, batches = same_both_ways(TENSORS, body, GIVEN)
    assert batches == 1 and ran.found("race", "i=3")


def test_a_batch_is_freed_without_the_collector():
    batches, commit = [], Speculation.commit

    def noting(batch):
        assert not any(each() for each in batches)
        batches.append(weakref.ref(batch))
        commit(batch)

    with eagerly(), mock.patch.object(batching, "MOST", 4), mock.patch.object(Speculation, "commit", noting):
        simulate(TENSORS, kernel("blocks", SOUND), given=GIVEN).clean()
    assert len(batches) >= 2


def test_the_wide_run_is_batched_too():
    ran = simulate(TENSORS, kernel("blocks", SOUND), given=GIVEN)
    wide = ran.compiled.execute(ran.tensors).wide
    with eagerly() as commit:
        outputs, options = wide.run().outputs, wide.options
    plain = replace(wide, options=replace(options, config=replace(options.config, no_shortcuts=True))).run().outputs
    assert commit.call_count == 1 and all(torch.equal(bits(outputs[name]), bits(plain[name])) for name in plain)


# Loops of an orchestrator, whose tasks hand on tensors that each iteration creates.

KERNELS = """
@KERNEL
def plus(self, x: T, y: pl.InOut[T]) -> T:
    return pl.store(pl.add(pl.load(x, [0, 0], [16, 32]), pl.load(y, [0, 0], [16, 32])), [0, 0], y)
@KERNEL
def half(self, x: T, y: pl.InOut[T]) -> T:
    return pl.store(pl.load(x, [8, 0], [8, 32]), [0, 0], y)
@KERNEL
def atomic(self, x: T, y: pl.InOut[T]) -> T:
    return pl.store(pl.load(x, [0, 0], [16, 32]), [0, 0], y, atomic=pl.AtomicType.Add)
@KERNEL
def soft(self, x: T, n: pl.Scalar[pl.INDEX], y: pl.Out[T]) -> T:
    tile = pl.tile.fillpad(pl.load(x, [0, 0], [16, 32], valid_shape=[16, n]), pad_value=pl.PadValue.min)
    peak = pl.row_max(tile, pl.create_tile([16, 32], dtype=pl.FP32))
    return pl.store(pl.exp(pl.row_expand_sub(tile, peak)), [0, 0], y)
@KERNEL
def some(self, x: T, n: pl.Scalar[pl.INDEX], y: pl.InOut[T]) -> T:
    if n < 2:
        y = pl.store(pl.load(x, [0, 0], [16, 32]), [0, 0], y)
    return y
"""
HANDED_ON = ["copy(a, b)", "soft(a, 32 - i, b)", "bump(a)", "plus(b, a)", "plus(x, a)", "plus(a, part)"]
TASKS = [*HANDED_ON, "copy(b, a)", "copy(x, a)", "half(x, b)", "some(x, i, a)", "some(a, i, b)", "atomic(a, z)"]
TASKS += ["plus(a, z)", "copy(a, z)", "plus(z, a)", "plus(pl.no_dep(a), part)", "copy(kept, b)", "copy(a, kept)"]
OF_TASKS = "x: T, big: BIG, y: pl.InOut[BIG], z: pl.InOut[T]"


def orchestrator(tasks, inner=()):
    def calls(steps):
        return [f"{re.findall('[a-z]+', step)[-1]} = self.{step}" for step in steps]

    slices = ["own = pl.slice(big, [16, 32], [i * 16, 0])", "part = pl.slice(y, [16, 32], [i * 16, 0])"]
    ragged = ["for j in pl.range(i + 1):", *(f"    {each}" for each in calls(inner))] if inner else []
    lines = [f"a = {NEW}", f"b = {NEW}", *slices, *calls(["copy(own, a)", *tasks]), *ragged]
    return f"kept = {NEW}\nkept = self.copy(x, kept)\nfor i in pl.range(4):\n" + textwrap.indent("\n".join(lines), "  ")


@pytest.mark.parametrize("runtime", ["tensormap_and_ringbuffer", "host_build_graph"])
def test_a_batch_of_tasks_fills_the_rings_as_they_do_one_by_one(runtime):
    body = orchestrator(["soft(a, 32 - i, b)", "plus(b, a)"], ["bump(a)"])
    ran, batches = same_both_ways(
        OF_TASKS, body, {}, kernels=KERNELS, runtime=runtime, ring_heap=2048, ring_task_window=4
    )
    ran.found("ring", "heap").found("ring", "task window")
    assert batches == 1


@seeded(25)
@given(st.lists(st.sampled_from(TASKS), min_size=1, max_size=4), st.lists(st.sampled_from(TASKS), max_size=2))
@example(["copy(a, z)"], [])
def test_any_loop_of_tasks_gives_the_same_bits_and_findings(tasks, inner):
    same_both_ways(OF_TASKS, orchestrator(tasks, inner), {}, kernels=KERNELS)


def test_the_order_of_adds_is_followed_through_the_tensors_of_an_iteration():
    adds = "for j in pl.spmd(3):\n  kept = pl.assemble(kept, big[j : j + 16, :], [0, 0], atomic=pl.AtomicType.Add)"
    body = orchestrator(["copy(kept, b)", "copy(b, part)"]).replace("for i in", f"{adds}\nfor i in")
    same_both_ways(OF_TASKS, body, {}, kernels=KERNELS)[0].found("race", "bits of 'y' can vary")


def test_a_task_after_a_launch_of_many_blocks_is_block_zero():
    body = f"""
        for j in pl.spmd(2):
            z[j * 8 : j * 8 + 8, :] = pl.neg(x[0:8, :])
        for i in pl.range(8):
            with AT):
                y{ROWS} = pl.mul(x{ROWS}, pl.cast(pl.cast(pl.tile.get_block_idx(), pl.INT32), pl.FP32))
        """
    ran, batches = same_both_ways(TENSORS, body, GIVEN)
    assert batches == 1 and not ran.tensors["y"].any()


def test_a_tensor_past_the_limit_is_refused_in_a_batch_too():
    body = orchestrator([]).replace("  own =", "  huge = pl.create_tensor([65536, 131072], dtype=pl.FP32)\n  own =")
    same_both_ways(OF_TASKS, body, {}, kernels=KERNELS)[0].found("unsupported", "16 GiB")


def test_an_orchestrators_view_of_a_partly_valid_result_keeps_its_valid_region():
    body = """
        for i in pl.range(4):
            with AT):
                half = pl.set_validshape(pl.neg(x), 8, 32)
            seen = pl.reshape(half, [32, 16])
            with AT):
                y[i * 32 : i * 32 + 32, :] = pl.fillpad(seen, pad_value=pl.PadValue.zero)
        """
    with eagerly():
        ran = simulate("x: T, y: pl.Out[pl.Tensor[[128, 16], pl.FP32]]", body, given={"x": 1.0})
    assert torch.equal(ran["y"], torch.tensor([-1.0, 0] * 4).repeat_interleave(16)[:, None].expand(128, 16))


@pytest.mark.parametrize(("setting", "batches"), [("1", 0), ("off", 1)])
def test_the_environment_turns_batches_off_for_a_direct_call(monkeypatch, setting, batches):
    monkeypatch.setenv("PTO_HARNESS_NO_SHORTCUTS", setting)
    negate = parse(source_of("x: BIG, y: pl.Out[BIG]", f"for i in pl.spmd(8):\n    y{ROWS} = pl.neg(x{ROWS})"))
    x, y = torch.randn(64, 32), torch.zeros(64, 32)
    with eagerly() as commit:
        negate(x, y)
    assert commit.call_count == batches and torch.equal(y, -x)


def test_a_poll_leaves_a_bounded_number_of_entries():
    lengths, log_batch = [], races.Races.log_batch

    def noting(detector, kind, batch, history, waited):
        lengths.append(len(history.logs["read"]))
        return log_batch(detector, kind, batch, history, waited)

    poll = """
        with AT):
            n[:] = pl.mul(n[:], 0)
        with AT):
            for i in pl.range(2000):
                if pl.read(n, [0]) != 0:
                    break
        return n
        """
    few = mock.patch.object(batching, "MOST", 4)
    with eagerly(), few, mock.patch.object(races.Races, "log_batch", noting):
        simulate("n: pl.InOut[N]", poll, given={"n": 0}).clean()
    assert len(lengths) > 400 and max(lengths) < 2 * LONG_STREAK


# Several launches on one tensor, which nothing but their `deps` puts in order.

ACCESSES = [
    "y[i * 8 : i * 8 + 8, :] = pl.neg(x[0:8, :])",
    "y[i * 4 + 32 : i * 4 + 36, :] = pl.abs(x[i : i + 4, :])",
    "y[i * 4 : i * 4 + 8, 0:8] = pl.exp(x[i : i + 8, 0:8])",
    "y[i * 8 : i * 8 + 8, 0:8] = x[0:8, 0:8]\ny[i * 8 : i * 8 + 8, 8:16] = x[8:16, 0:8]",
    "y[i * 8 : i * 8 + 8, 16:32] = x[0:8, 0:16]\ny[i * 8 + 2 : i * 8 + 4, 24:32] = x[8:10, 0:8]",
    "y = pl.assemble(y, x[i : i + 2, :], [i * 8, 0], atomic=pl.AtomicType.Add)",
    "z[i * 8 + {own} : i * 8 + {own} + 1, 0:8] = y[i * 8 : i * 8 + 1, 0:8]",
    "z[i * 8 + {own} : i * 8 + {own} + 1, 0:8] = y[60 : 61, 24:32]",
]
LAUNCH = st.tuples(st.sampled_from(ACCESSES), st.sampled_from([1, 4, 8]), st.booleans(), st.integers(0, 7))


@seeded(40)
@given(st.lists(LAUNCH, min_size=2, max_size=4), st.booleans())
def test_any_launches_give_the_same_bits_and_races(launches, is_manual):
    lines = []
    for own, (access, count, in_blocks, waits) in enumerate(launches):
        deps = f"deps=[{', '.join(f't{n}' for n in range(own) if waits >> n & 1)}]"
        loop = f"with pl.spmd({count}, {deps}) as t{own}:\n  i = pl.tile.get_block_idx()\n  if i < 8:"
        lines += [loop if in_blocks else f"with AT, {deps}) as t{own}:\n  for i in pl.range({count}):"]
        lines += [textwrap.indent(access.format(own=own), "    ")]
    body = "\n".join(lines)
    body = "with pl.manual_scope():\n" + textwrap.indent(body, "  ") if is_manual else body
    same_both_ways("x: BIG, y: pl.Out[BIG], z: pl.InOut[BIG]", body, {})


def test_the_stores_of_a_batch_are_one_entry_until_one_of_them_is_asked_for():
    body = f"for i in pl.spmd(8):\n    y{ROWS} = pl.neg(x{ROWS})\nwith AT):\n    z[0:8, :] = y[8:16, :]"
    with eagerly(), mock.patch.object(speculation, "_accesses", wraps=speculation._accesses) as spelt_out:
        ran = simulate(TENSORS, body, given=GIVEN).clean()
        assert not spelt_out.called
        assert "block 2 of" in ran.compiled.execute(ran.tensors).explainer._last_store("y", (17, 0)).message


@pytest.mark.parametrize(("wanted", "is_batched", "races"), [(3, True, False), (4, True, True), ("i", False, False)])
def test_a_batch_of_tasks_fills_an_array_of_their_ids(wanted, is_batched, races):
    chained = ", deps=[ids[(i + 7) % 8]]" * (wanted == "i")
    body = f"""
        ids = pl.array.create(8, pl.TASK_ID)
        with pl.manual_scope():
            for i in pl.range(8):
                with AT{chained}) as task:
                    y{ROWS} = pl.neg(x{ROWS})
                ids[i] = task
            with AT, deps=[ids[{7 if wanted == "i" else wanted}]]):
                z[0:8, :] = y[24:32, :]
        """
    ran, batches = same_both_ways(TENSORS, body, GIVEN)
    assert (bool(batches), bool(ran.findings)) == (is_batched, races), ran.text


def test_a_large_tile_that_all_blocks_start_from_does_not_count_against_a_batch():
    body = """
        for i in pl.spmd(64):
            stage = pl.full([64, 512], dtype=pl.FP32, value=0.0)
            for k in pl.range(64):
                stage[k : k + 1, :] = x[i + k : i + k + 1, :]
            y[i : i + 1, :] = stage[63:64, :]
        return y
        """
    with mock.patch.object(Speculation, "commit", autospec=True, side_effect=Speculation.commit) as commit:
        simulate("x: pl.Tensor[[128, 512], pl.FP32], y: pl.Out[pl.Tensor[[64, 512], pl.FP32]]", body).clean()
    assert commit.call_count == 1
