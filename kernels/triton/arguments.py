"""Checks made on the host. A kernel trusts its arguments, and an assertion on the device would spoil the context."""

from collections.abc import Sequence

import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
HEAD_DIMS = (16, 32, 64, 128, 256)


def check_tensor(
    name: str, tensor: torch.Tensor, shape: Sequence[int | None], dtypes: Sequence[torch.dtype], device: torch.device
) -> None:
    """`None` in `shape` stands for any size."""
    if tensor.dim() != len(shape) or any(n not in (None, got) for n, got in zip(shape, tensor.shape, strict=True)):
        wanted = ", ".join("any" if n is None else str(n) for n in shape)
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must have shape [{wanted}]")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} is {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the query is on {device}")
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous")


def check_query(q: torch.Tensor, rank: int) -> None:
    check_tensor("the query", q, [None] * rank, FLOATS, q.device)
    if q.shape[-1] not in HEAD_DIMS:
        raise ValueError(f"the head dimension is {q.shape[-1]}, but must be one of {HEAD_DIMS}")


def check_page_size(page_size: int) -> None:
    if page_size == 0 or page_size % 16:
        raise ValueError(f"the page size is {page_size}, but must be a multiple of 16")


def rows_in(budget: int, q: torch.Tensor) -> int:
    """How many rows like those of `q` make a tile of `budget` bytes, kept to what the matrix units take."""
    if q.dtype == torch.float32:  # Exact FP32 products bypass the matrix units, and a larger tile spills registers.
        return 16
    return min(max(budget // (q.shape[-1] * q.element_size()), 16), 128)
