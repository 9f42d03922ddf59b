"""What a pipe of a5 does to a product on its way to the vector side: a ReLU, a scale and a conversion."""

from __future__ import annotations

from typing import Any

import numpy as np

from harness.card.machine import Machine
from harness.card.values import TileValue, settle, track
from harness.core.dtypes import DataType
from harness.core.finding import Fault
from harness.ir.enums import MemorySpace
from harness.ir.op import Unit
from harness.ir.signals import Epilogue, PipeSetup
from harness.ir.types import TileType
from harness.ops.builder import Site
from harness.ops.cast import conversion
from harness.ops.operands import Fields, Scalar, Tile
from harness.ops.plan import Plan
from harness.ops.registry import Family

op = Family("Pipes that convert")

# For each `quant`: the dtype of the product, the dtype that arrives, and the op that sets its scale.
_MODES: dict[str, tuple[DataType | None, DataType | None, str]] = {
    "no_convert": (None, None, ""),
    "f32_f16": (DataType.FP32, DataType.FP16, ""),
    "f32_bf16": (DataType.FP32, DataType.BF16, ""),
    "qf322f16_pre_scalar": (DataType.FP32, DataType.FP16, "set_quant_scalar"),
    "deqf16_scalar": (DataType.INT32, DataType.FP16, "set_quant_scalar"),
    "deqf16_vec": (DataType.INT32, DataType.FP16, "set_quant_vector"),
}


def epilogue_of(
    site: Site, fields: Fields | None, c2v_dtype: DataType | None, pre_relu: bool | None
) -> Epilogue | None:
    """A pipe has either an `acc_push_epilogue`, with these `fields`, or the other two."""
    if fields is None and not (c2v_dtype or pre_relu):
        return None
    site.need_a5()
    if fields is None:
        if c2v_dtype not in (DataType.FP32, DataType.FP16, DataType.BF16):
            site.fail("syntax.argument", "a pipe that converts has FP32, FP16 or BF16 as `c2v_dtype`")
        return Epilogue(
            f"c2v_dtype={c2v_dtype} and pre_relu={bool(pre_relu)}", DataType.FP32, c2v_dtype, bool(pre_relu)
        )
    if c2v_dtype or pre_relu:
        site.fail("syntax.argument", "`acc_push_epilogue` cannot be combined with `c2v_dtype` or `pre_relu`")
    if (given := dict(fields)).keys() != {"layout", "quant", "relu"}:
        site.fail("syntax.argument", f"`acc_push_epilogue` has 'layout', 'quant' and 'relu', not {list(given)}")
    layout = site.choice("layout", given["layout"], ("nz2nd", "nz2dn", "nz2nz"))
    quant = site.choice("quant", given["quant"], _MODES)
    relu = site.choice("relu", given["relu"], ("no_relu", "normal_relu"))
    source, result, scale = _MODES[quant]
    if layout == "nz2nz" and result:
        site.fail("syntax.argument", "the layout 'nz2nz' takes only 'no_convert'")
    source = DataType.FP32 if layout == "nz2nz" else source
    return Epilogue(f"the epilogue {layout}, {quant} and {relu}", source, result, relu == "normal_relu", scale)


def finished(
    machine: Machine, pipe: int, epilogue: Epilogue, value: TileValue, type: TileType, wide: bool
) -> TileValue:
    """What arrives. Ties go to even, and a scaled result saturates."""
    if type.space is not MemorySpace.Acc or epilogue.source not in (None, type.dtype):
        wanted = f"an {epilogue.source} product" if epilogue.source else "a product"
        raise Fault("signature.pipe", f"a pipe with {epilogue.written} takes {wanted}, not {type}")
    tile = track(value)
    data, undef = np.maximum(tile.data, 0) if epilogue.relu else tile.data, tile.undef
    if epilogue.scale:
        if (scales := machine.shared.get((epilogue.scale, pipe))) is None:
            raise Fault("signature.pipe", f"pipe {pipe} has {epilogue.written}, so call pl.{epilogue.scale} first")
        factors, doubt = scales
        if np.ndim(factors):
            if (columns := data.shape[1]) > len(factors):
                raise Fault("signature.pipe", f"{type} needs a scale for each column, and has {len(factors)}")
            factors, doubt = factors[:columns], doubt[:columns]
        real: Any = np.float64 if wide else np.float32
        data, undef = np.clip(data.astype(real) * real(factors), -65504, 65504), np.maximum(undef, doubt)
    if epilogue.result and not wide:
        data = conversion(DataType.FP32, epilogue.result, "rint")(data)
    return settle(data, tile.valid, undef)


def _setter(site: Site, name: str, id: int | None, operand: Any, scales: Any) -> Plan:
    site.need_kernel()

    def run(machine: Machine, value: Any) -> None:
        setup = machine.shared.get((PipeSetup, id or 0, "aic"))
        if not (setup and setup.epilogue and setup.epilogue.scale == name):
            modes = " or ".join(repr(mode) for mode, row in _MODES.items() if row[2] == name)
            raise Fault("syntax.pipe-not-set-up", f"pl.{name} needs pipe {id or 0} set up with the 'quant' {modes}")
        machine.shared[name, id or 0] = scales(value)

    return Plan(None, run, [operand], machine=True)


@op("pl.set_quant_scalar system.set_quant_scalar", unit=Unit.CONTROL)
def set_quant_scalar(site: Site, scale: Scalar, *, id: int | None = None) -> Plan:
    """Sets the scale of the products that are pushed to a pipe from now on."""
    if scale.type.dtype is not DataType.FP32:
        site.fail("dtype.operand", f"the scale must be FP32, not {scale.type.dtype}")
    return _setter(site, "set_quant_scalar", id, scale, lambda value: (value, 0))


@op("pl.set_quant_vector system.set_quant_vector", unit=Unit.CONTROL)
def set_quant_vector(site: Site, controls: Tile, *, id: int | None = None) -> Plan:
    """As `set_quant_scalar`, with a word for each column, whose low 32 bits are its scale in FP32."""
    type = controls.type
    if type.space is not MemorySpace.Scaling or type.dtype.get_bit() != 64 or type.shape[:-1] != (1,):
        site.fail("dtype.operand", f"takes one row of 64-bit words in pl.Mem.Scaling, not {type}")

    def scales(value: TileValue) -> Any:
        words = track(value)
        if words.valid != type.shape:
            raise Fault("syntax.valid-shape", f"all the words must be valid, and only {list(words.valid)} are")
        if (words.data[words.undef == 0] >> 32).any():
            raise Fault("unsupported.pipe", "only the scale in the low 32 bits of each word is simulated")
        return words.data[0].astype(np.uint32).view(np.float32), words.undef[0]

    return _setter(site, "set_quant_vector", id, controls, scales)
