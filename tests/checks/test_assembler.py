"""The verdicts are those of PyPTO e2d0f78ae with ptoas 0.57. `benchmarks.op_calls` asks it about many more calls."""

import runpy

import pytest

from benchmarks.op_calls import errors, probes
from harness import RunConfig, standin
from harness.core.config import resolve_config, using_config

standin.install()
PROBES = {probe.name: probe for probe in probes()}


def codes(name, arch, version, folder):
    (file := folder / "probe.py").write_text(PROBES[name].source())
    config = resolve_config(RunConfig(platform=f"{arch}sim", engine="embedded", pypto_version=version))
    with using_config(config):
        return [each.code for each in errors(runpy.run_path(str(file))["probe"], PROBES[name], config)]


@pytest.mark.parametrize(
    ("arch", "call", "refused", "taken"),
    [
        ("a5", "pl.transpose(a,0,1) on FP32", "1 by 64", "64 by 1"),
        ("a2a3", "pl.transpose(a,0,1) on FP32 tensors", "64 by 1", "8 by 8"),
        ("a2a3", "pl.row_sum(a) on FP32 tensors", "16 by 1", "8 by 8"),
        ("a2a3", "pl.row_expand_mul(a, column) on FP32", "16 by 1", "8 by 8"),
        ("a2a3", "pl.sel(pl.cmp(a,b, cmp_type=2), a, b, tmp) on FP32", "16 by 1", "64 by 1"),
        ("a2a3", "pl.sel(pl.cmp(a,1, cmp_type=2), a, b, tmp) on FP32", "64 by 1", "1 by 64"),
    ],
)
def test_a_shape_that_the_toolchain_refuses(arch, call, refused, taken, tmp_path_factory):
    assert codes(f"{call}, {refused}", arch, "2026-08", tmp_path_factory.mktemp("refused")) == ["syntax.assembler"]
    assert not codes(f"{call}, {taken}", arch, "2026-08", tmp_path_factory.mktemp("taken"))


@pytest.mark.parametrize(
    ("arch", "refused", "taken"),
    [
        ("a5", "pl.mul(a, b) on BF16", "pl.mul(a, 2) on BF16"),
        ("a5", "pl.maximum(a, b) on BF16", "pl.minimum(a, b) on BF16"),
        ("a5", "pl.col_expand_add(a, row) on BF16", "pl.add(a, b) on BF16"),
        ("a5", "pl.add(a, 2) on UINT16", "pl.add(a, b) on UINT16"),
        ("a5", "pl.div(a, b) on UINT32", "pl.div(a, 2) on UINT32"),
        ("a5", "pl.abs(a) on INT32", "pl.neg(a) on INT32"),
        ("a5", "pl.row_max(a, tmp) on INT8", "pl.col_max(a) on INT8"),
        ("a5", "pl.shl(a, b) on INT64", "pl.shl(a, 2) on INT64"),
        ("a5", "pl.div(a, column) on INT32 tensors", "pl.row_expand_div(a, column) on INT32"),
        ("a5", "pl.sub(a, column) on BF16 tensors", "pl.sub(a, 2) on BF16 tensors"),
        ("a2a3", "pl.expands(a, 2) on FP32", "pl.add(a, 2) on FP32"),
        ("a2a3", *(f"pl.matmul(a, b, out_dtype=pl.{each}) on INT8 tensors" for each in ("UINT32", "INT32"))),
        ("a2a3", "pl.and_(a, 2) on INT32", "pl.and_(a, b) on INT32"),
        ("a2a3", "pl.shr(a, 2) on INT8", "pl.shr(a, b) on INT8"),
    ],
)
def test_a_dtype_that_the_card_has_and_the_toolchain_refuses(arch, refused, taken, tmp_path_factory):
    assert codes(refused, arch, "2026-08", tmp_path_factory.mktemp("refused")) == ["dtype.assembler"]
    assert not codes(taken, arch, "2026-08", tmp_path_factory.mktemp("taken"))
    assert not codes(refused, arch, "2026-11", tmp_path_factory.mktemp("later"))
