"""The verdicts in LARGEST and KERNELS are those of the real compiler at e2d0f78ae."""

import linecache

import pytest

from benchmarks.kernel_text import program
from harness import checks, standin
from harness.core.config import MemoryPlanner
from harness.language.entry import Front
from harness.language.source import parse

standin.install()
UP_DOWN = "pl.split(pl.SplitMode.UP_DOWN)"


def findings(body, arch="a2a3", optimizations=""):
    built, found = Front(parse(program(body.replace("; ", "\n").replace("\n> ", "\n    "), optimizations))).build(
        arch, {}
    )
    return [*found, *checks.check(built)]


def said(*args, **kwargs):
    return " | ".join(f"{each.kind} {each.severity}: {each.message}" for each in findings(*args, **kwargs))


def load(name, shape, dtype="fp16", space="Mat"):
    tensor = f"{name}_{'x'.join(map(str, shape))}_{dtype}"
    return f"pl.load({tensor}, {[0] * len(shape)}, {list(shape)}, target_memory=pl.Mem.{space})"


def product(m, k, n, dtype="fp16", lhs="{}", rhs="{}"):
    a, b = f"a_{m}x{k}_{dtype}[:, :]", f"b_{k}x{n}_{dtype}[:, :]"
    return f"pl.matmul({lhs.format(a)}, {rhs.format(b)}, out_dtype=pl.FP32)"


def rows(name, count, start="0"):
    return f"pl.slice({name}_1024x256_fp32, [{count}, 256], [{start}, 0])"


def put(value, name="y"):
    return f"{name}_1024x256_fp32 = pl.assemble({name}_1024x256_fp32, {value}, [0, 0])"


# A kernel of n rows of 1 KiB, and the most rows that fit in a2a3's 184 KiB of Vec.
LARGEST = {
    "a sum takes an operand's buffer": (lambda n: put(f"pl.add({rows('a', n)}, {rows('b', n)})"), 92),
    "a reciprocal does not": (lambda n: put(f"pl.recip({rows('a', n)})"), 92),
    "a chain reuses one buffer": (lambda n: put(f"pl.exp(pl.neg(pl.abs({rows('a', n)})))"), 184),
    "a widening cast needs both": (lambda n: put(f"pl.cast(a_{n}x256_fp16[:, :], pl.FP32)"), 122),
    "a sine has temporaries": (lambda n: put(f"pl.sin({rows('a', n)})"), 46),
    "whole tensors load first": (
        lambda n: f"t = pl.add(a_{n}x256_fp32, b_{n}x256_fp32); " + put(f"pl.add(t, c_{n}x256_fp32)"),
        61,
    ),
    "slices load when they are met": (
        lambda n: f"t = pl.add({rows('a', n)}, {rows('b', n)}); " + put(f"pl.add(t, {rows('c', n)})"),
        92,
    ),
    "a tile outlives the loop that uses it": (
        lambda n: (
            f"t = {rows('a', n)}; for i in pl.range(4):; > {put('pl.exp(t)')}; > "
            + put(f"pl.recip({rows('b', n)})", "z")
        ),
        61,
    ),
    "a carried tile is updated in place": (
        lambda n: f"t = {rows('a', n)}; for i in pl.range(4):; > t = pl.add(t, {rows('b', n, 'i')}); {put('t')}",
        92,
    ),
    "branches share": (
        lambda n: (
            f"t = {rows('a', n)}; if pl.read(k_8_int32, [0]) != 0:; > u = pl.recip(t); else:; > u = pl.exp(t); "
            + put("u")
        ),
        92,
    ),
    "each stage has its loads": (
        lambda n: "for i in pl.pipeline(8, stage=4):; > " + put(f"pl.exp({rows('a', n, 'i')})"),
        46,
    ),
    "but not its other tiles": (
        lambda n: "for i in pl.pipeline(8, stage=2):; > " + put(f"pl.recip({rows('a', n, 'i')})"),
        61,
    ),
    "nor stages that never run": (
        lambda n: "for i in pl.pipeline(1, stage=2):; > " + put(f"pl.exp({rows('a', n, 'i')})"),
        184,
    ),
}
EXP, RINT = "pl.exp({})", "pl.cast({}, pl.BF16, mode='rint')"
SPLIT_K = """
    acc = pl.create_tensor([272, 144], dtype=pl.INT32)
    for k in pl.pipeline(2, stage=2):
        lhs = pl.slice(a_272x256_int8, [272, 128], [0, k * 128])
        rhs = pl.slice(b_256x144_int8, [128, 144], [k * 128, 0])
        if k == 0:
            acc = pl.matmul(lhs, rhs, out_dtype=pl.INT32)
        else:
            acc = pl.matmul_acc(acc, lhs, rhs)
    y_272x144_int32[:, :] = acc
"""
SQUARE = load("a", (64, 64)), load("b", (64, 64))
WRITE = "pl.write(y_16x16_fp32, [8, i], {})"
SCRATCH = f"t = {load('a', (8, 128), 'fp32', 'Vec')}; s = pl.exp(t); m = pl.row_max(t, s); "

# A kernel, and words of what is said about it on a2a3. Nothing is said of a sound one.
KERNELS = {
    "a large product is cut up": (put(product(256, 256, 256)), ""),
    "so is a deep one": (put(product(16, 4096, 16)), ""),
    "and a loop over the depth, with padding": (SPLIT_K, ""),
    "its operands must fit Mat": (put(product(256, 1024, 256)), "1,048,576 bytes of Mat"),
    "a second product into it is not cut up": (
        f"t = {product(256, 64, 256)}; " + put("pl.matmul_acc(t, c_256x64_fp16[:, :], d_64x256_fp16[:, :])"),
        "262,144 bytes of Acc",
    ),
    "nor one that the vector core reads": (put(EXP.format(product(256, 64, 256))), "262,144 bytes of Acc"),
    "nor one whose right operand it computed": (put(product(16, 256, 256, rhs=EXP)), "131,072 bytes of Right"),
    "its left operand may come from there": (put(product(256, 256, 16, lhs=EXP)), ""),
    "a cast to even between products stays on the cube": (
        put(f"pl.matmul({RINT.format(product(256, 64, 256, 'bf16'))}, c_256x64_bf16[:, :], out_dtype=pl.FP32)"),
        "",
    ),
    "the pipe takes two slots of Vec": (put(EXP.format(product(128, 64, 128))), "196,608 bytes of Vec"),
    "a row reduction has scratch": ("y_96x1_fp32[:, :] = pl.row_sum(a_96x256_fp32[:, :])", "196,992 bytes of Vec"),
    "buffers are not divided": (
        put(f"pl.exp({rows('a', 100)})") + "; " + put(f"pl.add({rows('b', 90)}, {rows('c', 90)})", "z"),
        "needs 194,560 bytes of Vec, and a2a3 has 188,416. At most 184,320 are live",
    ),
    "so a layer norm that casts twice needs more than is live": (
        "t = a_16x1024_fp16[:, :]; m = pl.cast(pl.row_sum(pl.cast(t, pl.FP32)), pl.FP16); c = pl.row_expand_sub(t, m); "
        "v = pl.cast(pl.row_sum(pl.cast(pl.mul(t, t), pl.FP32)), pl.FP16); "
        "y_16x1024_fp16[:, :] = pl.row_expand_mul(c, pl.rsqrt(v))",
        "needs 196,608 bytes of Vec, and a2a3 has 188,416. At most 163,904",
    ),
    "a sine keeps four tiles beside an operand that is needed later": (
        f"t = {rows('a', 40)}; " + put("pl.add(pl.sin(t), t)"),
        "204,800 bytes of Vec",
    ),
    "an accumulator cannot start in Vec": (
        "t = pl.full([64, 64], dtype=pl.FP32, value=0.0); " + put("pl.matmul_acc(t, a_64x64_fp16, b_64x64_fp16)"),
        "from Vec to Acc",
    ),
    "a load cannot reach Left": (
        f"pl.store(pl.matmul({load('a', (64, 64), space='Left')}, {SQUARE[1]}), [0, 0], y_64x64_fp32)",
        "from global memory to Left, but on a2a3 it goes only to Vec, Mat. Load it with `target_memory=pl.Mem.Mat`",
    ),
    "a slice keeps its valid shape": (
        f"t = pl.exp({rows('a', 16)}); " + put("pl.set_validshape(t[0:8, :], 4, 16)"),
        "cannot narrow the slice",
    ),
    "a load does not": (put(f"pl.set_validshape({rows('a', 16)}, 4, 16)"), ""),
    "a store and a write do not mix": (
        "y_16x16_fp32[0:8, :] = a_8x16_fp32[:, :]; for i in pl.range(16):; > "
        + WRITE.format("pl.read(a_8x16_fp32, [0, i])"),
        "Either could be lost",
    ),
    "unless the writes fill": (
        "y_16x16_fp32[0:8, :] = a_8x16_fp32[:, :]; for i in pl.range(16):; > " + WRITE.format("1.0"),
        "",
    ),
    "or the store only initialises": (
        "y_16x16_fp32[:, :] = pl.full([16, 16], dtype=pl.FP32, value=0.0); for i in pl.range(4):; > "
        + WRITE.format("pl.read(a_8x16_fp32, [0, i])"),
        "",
    ),
}
# The rules of the instruction set and of the runtime.
RULES = {
    "a row is 32 bytes": (put("pl.exp(a_8x5_fp32[:, :])"), "columns of Tensor[[8, 5], FP32] must be a multiple of 8"),
    "so is a column": (put("pl.row_sum(a_4x8_fp32[:, :])"), "rows of Tensor[[4, 1], FP32] must be a multiple of 8"),
    "a valid shape is free": (put("pl.slice(a_8x5_fp32, [8, 8], [0, 0], valid_shape=[3, 5])"), ""),
    "a box has 16 rows": (put(product(8, 16, 16)), "in Mat the rows of Tensor[[8, 16], FP16] must be a multiple of 16"),
    "a load has 4095 rows": (put("a_4096x8_fp32[:, :]"), "at most 4095 rows"),
    "a product is 4095 deep": (
        f"l = pl.move({load('a', (16, 4096), 'int8')}, pl.Mem.Left); "
        f"pl.store(pl.matmul(l, {load('b', (4096, 32), 'int8')}), [0, 0], y_16x32_int32)",
        "m, k and n of at most 4095",
    ),
    "operands are not swapped": (
        f"pl.store(pl.matmul(pl.move({SQUARE[0]}, pl.Mem.Right), {SQUARE[1]}), [0, 0], y_64x64_fp32)",
        "from Right to Left",
    ),
    "nothing moves into Acc": (
        f"pl.store(pl.move({load('a', (64, 64), 'fp32')}, pl.Mem.Acc), [0, 0], y_64x64_fp32)",
        "from Mat to Acc",
    ),
    "scratch is not read": (SCRATCH + "pl.store(s, [0, 0], y_8x128_fp32)", "'s' was the scratch tile of `row_max`"),
    "nor a view of it": (SCRATCH + "pl.store(pl.reshape(s, [16, 64]), [0, 0], y_16x64_fp32)", "the scratch tile of"),
    "nor in the next iteration": (
        SCRATCH + "u = pl.neg(t); for i in pl.range(2):; > pl.store(u, [0, 0], y_8x128_fp32); > r = pl.row_sum(t, u)",
        "'u' was the scratch tile of `row_sum`",
    ),
    "but the other arm may read it": (
        SCRATCH + "u = pl.neg(t); if pl.read(k_8_int32, [0]) > 0:; > r = pl.row_sum(t, u); "
        "else:; > pl.store(u, [0, 0], y_8x128_fp32)",
        "",
    ),
    "but may be scratch again": (SCRATCH + "pl.store(pl.row_sum(t, s), [0, 0], y_8x1_fp32)", ""),
    "a tensor has 5 axes": (
        f"pl.store({load('a', (1, 1, 1, 1, 8, 8), 'fp32', 'Vec')}, [0, 0], y_8x8_fp32)",
        "6 axes in one tensor",
    ),
    "a task has 32 tensors": ("; ".join(put(f"a{n}_8x8_fp32[:, :]") for n in range(32)), "takes 33 tensors"),
    "and may have them all": ("; ".join(put(f"a{n}_8x8_fp32[:, :]") for n in range(31)), ""),
}


@pytest.mark.parametrize("name", LARGEST)
def test_the_last_row_that_fits(name):
    kernel, most = LARGEST[name]
    assert said(kernel(most)) == ""
    assert said(kernel(most + 1)).startswith("capacity error")


@pytest.mark.parametrize("name", [*KERNELS, *RULES])
def test_kernel(name):
    body, words = {**KERNELS, **RULES}[name]
    assert words in said(body) if words else said(body) == ""


@pytest.mark.parametrize(
    ("arch", "optimizations"), [("a5", ""), ("a2a3", UP_DOWN), ("a2a3", "pl.cross_core_slot(slot_num=1)")]
)
def test_three_cures_for_a_pipe_that_does_not_fit(arch, optimizations):
    assert said(KERNELS["the pipe takes two slots of Vec"][0], arch, optimizations) == ""


def under_ptoas(body, arch="a2a3", version="2026-08"):
    text = program(body.replace("; ", "\n").replace("\n> ", "\n    "))
    built, _ = Front(parse(text)).build(arch, {}, version=version)
    return [(each.code, each.severity) for each in checks.check(built, planner=MemoryPlanner.PTOAS)]


def after_a_sum(count, head):
    body = f"t = pl.exp({rows('a', count)}); {head}:; > u = {rows('b', count, 'i * 8')}; > t = pl.add(t, u)"
    return f"{body}; {put('pl.neg(pl.abs(pl.exp(t)))')}"


FULL, SLOTS = [("capacity.planner", "error")], [("capacity.pipeline-slots", "error")]
ROW_SUMS = (
    f"t = {rows('a', 72)}; u = {rows('b', 72)}; w = {rows('c', 72)}; "
    f"{put('pl.add(pl.row_expand_mul(t, pl.row_sum(u)), w)')}"
)
UPDATED = f"t = pl.exp({product(16, 64, 256)}); if pl.read(k_8_int32, [0]) > 0:; > t = pl.add(t, t); {put('t')}"
IN_A_BRANCH = (
    f"t = {rows('a', 40)}; u = pl.exp(t); if pl.read(k_8_int32, [0]) > 0:; > v = pl.neg(t); "
    f"> u = pl.add(pl.add(u, v), pl.abs(v)); {put('u')}"
)
NARROWED = f"s = pl.row_sum({rows('a', 16)}); " + put("pl.set_validshape(pl.reshape({}, [1, 16]), 1, 8)")
TRANSPOSED = "for i in pl.pipeline(2, stage=2):; > " + put(
    "pl.matmul(a_16x64_fp16[:, :], pl.slice(b_512x64_fp16, [256, 64], [i * 256, 0]), b_trans=True, out_dtype=pl.FP32)"
).replace("[0, 0]", "[i * 16, 0]")
# PyPTO with ptoas 0.57 refuses those that have an error, or places a tile in the top 8 KiB of Vec.
UNDER_PTOAS = {
    "a sum takes three tiles": (put(f"pl.add({rows('a', 61)}, {rows('b', 61)})"), "a2a3", []),
    "which reach the top of Vec": (put(f"pl.add({rows('a', 62)}, {rows('b', 62)})"), "a2a3", FULL),
    "or overflow": (put(f"pl.add({rows('a', 80)}, {rows('b', 80)})"), "a2a3", FULL),
    "a chain takes two": (put(f"pl.exp(pl.neg(pl.abs({rows('a', 92)})))"), "a2a3", []),
    "and not one": (put(f"pl.exp(pl.neg(pl.abs({rows('a', 100)})))"), "a2a3", FULL),
    "a5 needs no scratch for rows": (ROW_SUMS, "a5", []),
    "a branch keeps what it reads": (IN_A_BRANCH, "a2a3", FULL),
    "a small pipeline has its slots": (after_a_sum(16, "for i in pl.pipeline(4, stage=2)"), "a2a3", []),
    "a larger one loses them": (after_a_sum(32, "for i in pl.pipeline(4, stage=2)"), "a2a3", SLOTS),
    "a plain loop has none": (after_a_sum(32, "for i in pl.range(4)"), "a2a3", []),
    "a sine has steps": (put(f"pl.add(pl.sin({rows('a', 40)}), 1.0)"), "a2a3", FULL),
    "a branch cannot update a product": (UPDATED, "a2a3", [("syntax.layout", "error")]),
    "a reshaped sum cannot be narrowed": (NARROWED.format("s"), "a2a3", [("syntax.narrowed-slice", "error")]),
    "but a result of arithmetic on it can": (NARROWED.format("pl.mul(s, 2.0)"), "a2a3", []),
    "a transposed operand in a pipeline is in doubt": (TRANSPOSED, "a2a3", [("capacity.planner", "warning")]),
    "a pipe needs a gap": (put(f"pl.exp(pl.neg(pl.abs(pl.exp({product(32, 64, 256)}))))"), "a5", []),
    "which tiles side by side may not leave": (
        put(f"pl.exp(pl.neg(pl.abs(pl.exp({product(48, 64, 256)}))))"),
        "a5",
        FULL,
    ),
}


@pytest.mark.parametrize("name", UNDER_PTOAS)
def test_the_assemblers_planner(name):
    body, arch, expected = UNDER_PTOAS[name]
    assert under_ptoas(body, arch) == expected


def test_a_later_assembler_may_keep_the_slots_apart():
    body = UNDER_PTOAS["a larger one loses them"][0]
    assert under_ptoas(body, version="2026-11") == [("capacity.pipeline-slots", "warning")]


def test_dsa_rp_is_held_only_to_what_is_live():
    for name, codes in (("buffers are not divided", []), ("a row reduction has scratch", ["capacity.vec"])):
        built, _ = Front(parse(program(KERNELS[name][0].replace("; ", "\n")))).build("a2a3", {})
        assert [each.code for each in checks.check(built, planner=MemoryPlanner.DSA_RP)] == codes


def test_a_split_does_not_halve_a_kernel_without_cube_work():
    assert "262,144 bytes of Vec" in said(put(f"pl.add({rows('a', 128)}, {rows('b', 128)})"), "a2a3", UP_DOWN)


def test_the_live_tiles_are_listed_with_their_lines():
    (finding,) = findings(f"first = {rows('a', 100)}; second = {rows('b', 100)}; " + put("pl.add(first, second)"))
    listed = [line.split() for line in finding.problem.splitlines()[1:]]
    assert [(words[0], words[3]) for words in listed] == [("102,400", "'first',"), ("102,400", "'second',")]
    assert "first = " in linecache.getline(finding.file, int(listed[0][2].rstrip(":")))


@pytest.mark.parametrize(("count", "kinds"), [(16, []), (17, ["capacity"])])
def test_a_task_has_16_scalars(count, kinds):
    reads = "".join(f"    s{n} = pl.read(x, [0, {n}])\n" for n in range(count))
    text = (
        f"@pl.function\ndef main(x: pl.Tensor[[1, 32], pl.FP32], y: pl.Out[pl.Tensor[[1, 32], pl.FP32]]):\n{reads}"
        "    with pl.at(level=pl.Level.CORE_GROUP):\n"
        f"        y[:, :] = pl.add(x, {' + '.join(f's{n}' for n in range(count))})\n"
    )
    assert [each.kind for each in checks.check(Front(parse(text)).build("a2a3", {})[0])] == kinds


@pytest.mark.parametrize(("kind", "body"), [("AIV", put(product(16, 16, 16))), ("AIC", put(f"pl.exp({rows('a', 8)})"))])
def test_a_kernel_of_one_core_cannot_use_the_other(kind, body):
    built, _ = Front(parse(program(body).replace("InCore", kind))).build("a2a3", {})
    assert [each.message for each in checks.check(built) if "whose core has no" in each.message]
