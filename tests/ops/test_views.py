import pytest
import torch
from drawing import Drawn, known, valid
from familykit import corners
from hypothesis import given
from hypothesis import strategies as st
from opkit import Global, In, covers, each, inside, quick, run

DTYPES = ["FP32", "FP16", "BF16", "INT8", "INT16", "INT32"]
SQUARES = st.tuples(st.sampled_from([32, 64]), st.sampled_from([32, 64]))


@each(["pl.slice", "tile.extract"])
@quick
@given(data=st.data(), row=st.integers(0, 3), column=st.sampled_from([0, 32]))
def test_a_window(op, data, row, column):
    case = Drawn(data, op, dtypes=DTYPES)
    a, shape = case.operand((8, 128)), list(case.shape)
    calls = {
        "pl.slice": f"pl.slice(a, {shape}, [{row}, {column}])",
        "tile.extract": f"pl.tile.extract(a, {row}, {column}, {shape}, target_memory=pl.Mem.Vec)",
    }
    where = slice(row, row + shape[0]), slice(column, column + shape[1])
    case.run(calls[op], a=a).equals(a.data[where], known(a)[where])


@covers("pl.reshape")
@quick
@given(data=st.data(), rows=st.sampled_from([2, 4, 8]))
def test_reshape(data, rows):
    case = Drawn(data, "pl.reshape", dtypes=DTYPES)
    a = In(case.values((8, 32)), (rows, 32), data.draw(corners((rows, 32))))
    case.run("pl.reshape(a, [4, 64])", a=a).equals(a.data.view(4, 64), known(a).view(4, 64))


@covers("pl.reinterpret_view")
@quick
@given(data=st.data(), target=st.sampled_from([torch.int8, torch.int16, torch.int32]))
def test_the_same_bytes_as_another_dtype(data, target):
    case = Drawn(data, "pl.reinterpret_view", dtypes=["FP32", "FP16", "BF16", "UINT8"])
    a = In(case.values(), defined=data.draw(corners(case.shape)))
    got = case.run(f"pl.reinterpret_view(a, pl.INT{8 * target.itemsize})", a=a)
    bytes_known = known(a).repeat_interleave(a.data.itemsize, 1)
    got.equals(a.data.view(target), bytes_known.view(case.shape[0], -1, target.itemsize).all(2))


@each(["pl.transpose", "tile.transpose_view"])
@quick
@given(data=st.data())
def test_transposes(op, data):
    case = Drawn(data, op, dtypes=DTYPES, shapes=SQUARES)
    a = case.operand()
    case.run(f"{case.name}(a{', 0, 1' * (op == 'pl.transpose')})", a=a).equals(a.data.T, known(a).T)


@covers("pl.concat")
@quick
@given(data=st.data())
def test_concat_puts_the_valid_columns_side_by_side(data):
    case = Drawn(data, "pl.concat")
    a, b = case.operand(), case.operand()

    def joined(first, second):
        both = torch.cat([first[:, : a.valid[1]], second[:, : b.valid[1]]], 1)
        return torch.cat([both, both.new_zeros(len(both), 2 * case.shape[1] - both.shape[1])], 1)

    case.run("pl.concat(a, b)", a=a, b=b).equals(joined(a.data, b.data), joined(known(a), known(b)))


@covers("tensor.view")
@quick
@given(data=st.data())
def test_another_view_of_a_tensor(data):
    case = Drawn(data, "tensor.view", dtypes=DTYPES)
    x = case.values((32, 64))
    text = "pl.tensor.view(x, [64, 32])[:, :], pl.tensor.view(x, layout=pl.DN)[:, :]"
    got = case.run(text, x=Global(x))
    got.equals(x.view(64, 32))
    got.equals(x.T, output=1)


@covers("pl.expand_clone")
@quick
@given(data=st.data(), shape=st.sampled_from([(1, 4, 32), (2, 1, 32), (2, 4, 32)]))
def test_expand_clone(data, shape):
    case = Drawn(data, "pl.expand_clone", dtypes=DTYPES)
    a = case.values(shape)
    expected = a.expand(2, 4, 32)
    case.run("pl.expand_clone(a, y)\nNone", a=a, y=Global(expected, "Out")).equals(expected, output="y")


@each(["pl.fillpad", "tile.fillpad_inplace", "pl.fillpad_expand"])
@quick
@given(data=st.data(), pad=st.sampled_from(["zero", "min", "max"]))
def test_padding_makes_the_whole_tile_valid(op, data, pad):
    case = Drawn(data, op, dtypes=DTYPES)
    a, shape = case.operand(), (8, 128) if op.endswith("expand") else case.shape
    got = case.run(f"{case.name}(a, {f'{list(shape)}, ' * op.endswith('expand')}pad_value=pl.PadValue.{pad})", a=a)
    floats = {"min": -torch.inf, "max": torch.inf}
    value = 0 if pad == "zero" else floats[pad] if case.dtype.is_float() else getattr(torch.iinfo(a.data.dtype), pad)
    expected, (rows, columns) = torch.full(shape, value, dtype=a.data.dtype), a.valid
    expected[:rows, :columns] = a.data[:rows, :columns]
    got.equals(expected, inside(shape, a.defined) | ~inside(shape, a.valid))


@covers("pl.set_validshape")
@quick
@given(data=st.data())
def test_set_validshape_moves_no_data(data):
    case = Drawn(data, "pl.set_validshape", dtypes=DTYPES)
    a, corner = case.operand(), data.draw(corners(case.shape))
    got = case.run(f"pl.set_validshape(a, {corner[0]}, {corner[1]})", a=a)
    got.equals(a.data, known(a) & valid(In(a.data, corner)))


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("pl.slice(a, [4, 8], [6, 0])", "out-of-bounds"),
        ("pl.set_validshape(a, 9, 8)", "out-of-bounds"),
        ("pl.reshape(a, [4, 8])", "syntax"),
        ("pl.fillpad(a, 1.0)", "syntax"),
        ("pl.concat(a, a[0:4, :])", "syntax"),
    ],
)
def test_what_does_not_fit_is_refused(text, kind):
    assert run(text, a=torch.ones(8, 8)).kinds == {kind}
