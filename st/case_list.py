"""Builds the entries of `CASES`."""

from typing import Any

import pypto.language as pl


def case(kernel: str, *labels: str, **params: Any) -> dict[str, Any]:
    """An entry whose name is the kernel's, then the labels, then the parameters: `-k` can select by any of them."""
    words = [_spell(key, value) for key, value in params.items()]
    return {"name": "-".join([kernel, *labels, *words]), "params": params}


def in_dsl(params: dict[str, Any]) -> dict[str, Any]:
    """`params` with its dtype as a kernel takes it. The real toolchain's `pl.FP32` is not `DataType.FP32`."""
    return params | {"dtype": getattr(pl, params["dtype"])}


def _spell(key: str, value: object) -> str:
    if isinstance(value, str):
        return value
    return key + ("_".join(map(str, value)) if isinstance(value, list) else f"{value:g}")
