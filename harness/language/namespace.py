"""The names of `pypto.language`, other than `jit`, which needs an engine to run on."""

from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

from harness.core.dtypes import DataType
from harness.core.names import did_you_mean
from harness.core.versions import MAY_BE_NEWER
from harness.ir import enums
from harness.language import annotations, control, graphs, lanes, source, statements, tasks
from harness.language.annotations import Annotation, Directed, MemRef, Split, Symbol
from harness.language.frame import Keyword
from harness.language.missing import Missing, why_unknown
from harness.ops import dialect

_SUB_LANGUAGES = {
    **dict.fromkeys(("reg", "reg_scope", "Reg", "RegKind", "hardware_loop"), "register"),
    **dict.fromkeys(("simt", "simt_scope", "SimtAxis"), "thread"),
}
_OF_RANKS = {name: getattr(enums, name) for name in ("NotifyOp", "WaitCmp", "ReduceOp", "CommEngine")}


def unknown(prefix: str, name: str, known: Mapping[str, Any]) -> Missing:
    if name.startswith("_") or name == "pytestmark":
        raise AttributeError(name)
    if prefix == "pl" and name in _SUB_LANGUAGES:
        return Missing(f"pl.{name}", f": a5's {_SUB_LANGUAGES[name]} sub-language is not simulated")
    suggestion = did_you_mean(name, known)
    if prefix.partition(".")[0] in ("pl", "pld"):
        return Missing(f"{prefix}.{name}", partial(why_unknown, f"{prefix}.{name}", suggestion))
    return Missing(f"{prefix}.{name}", suggestion and f". {MAY_BE_NEWER}{suggestion}")


class SubModule(SimpleNamespace):
    """`pl.tile`, `pl.tensor` and so on."""

    def __getattr__(self, name: str) -> Missing:
        return unknown(vars(self).get("_name", "pl"), name, vars(self))


def keywords() -> dict[str, Keyword]:
    """The constructs that the front end reads itself, by spelling."""
    defined = (each for module in (control, graphs, lanes, statements, tasks) for each in vars(module).values())
    return {spelling: each for each in defined if isinstance(each, Keyword) for spelling in each.spellings}


def _spelt(family: str) -> dict[str, Any]:
    table = {**dialect().spellings, **keywords()}
    return {name.split(".")[1]: meaning for name, meaning in table.items() if name.startswith(f"{family}.")}


def names() -> dict[str, Any]:
    families = {
        each: SubModule(_name=f"pl.{each}", **_spelt(each))
        for each in ("tile", "tensor", "system", "array", "prefetch")
    }
    families["tile"].MaskPattern = enums.MaskPattern
    vars(families["system"]).update(AUTO=-1, KernelType=enums.KernelType, SyncAllMode=enums.SyncAllMode)
    return {
        **_spelt("pl"),
        **families,
        **{
            name: kind
            for name, kind in vars(enums).items()
            if getattr(kind, "__members__", None) and name not in _OF_RANKS
        },
        **DataType.__members__,
        **enums.TensorLayout.__members__,
        **{kind: Annotation(kind) for kind in ("Tensor", "Tile", "Scalar", "Array", "Tuple")},
        **{kind: Annotation(kind) for kind in ("AsyncEvent", "AsyncSession", "PrefetchAsyncContext", "Ptr")},
        **{name: getattr(source, name) for name in ("function", "inline", "program", "parse", "loads")},
        **{name: getattr(annotations, name) for name in ("TensorView", "TileView", "RUNTIME", "cross_core_slot")},
        "parse_program": source.parse,
        "loads_program": source.loads,
        "InlineFunction": source.Source,
        "DataType": DataType,
        **{each.value: each for each in DataType if each.is_pair()},
        **dict.fromkeys(("A2A3CachePolicy", "A5CachePolicy"), enums.CachePolicy),
        "Mem": enums.MemorySpace,
        "Out": Directed(enums.ParamDirection.Out),
        "InOut": Directed(enums.ParamDirection.InOut),
        "TaskId": Annotation("Scalar", dtype=DataType.TASK_ID),
        "constexpr": annotations.CONSTEXPR,
        "ConstexprMarker": Annotation,
        "IntLike": int,
        "MemRef": MemRef,
        "dynamic": Symbol,
        "DynVar": Symbol,
        "split": Split,
        "optimizations": SubModule(_name="pl.optimizations", split=Split, cross_core_slot=annotations.cross_core_slot),
        "AUTO": -1,
    }


def distributed_names() -> dict[str, Any]:
    """The names of `pypto.language.distributed`."""
    return {
        **_spelt("pld"),
        **{each: SubModule(_name=f"pld.{each}", **_spelt(f"pld_{each}")) for each in ("tile", "tensor", "system")},
        **_OF_RANKS,
        "AtomicType": enums.AtomicType,
        "DistributedTensor": Annotation("Tensor", distributed=True),
        "CommCtx": Annotation("Scalar", dtype=DataType.INT64),
    }
