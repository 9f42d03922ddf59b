"""How fast the Triton paged attention reads its KV cache at Case1's size, against a copy on the same GPU.

Run from the repository's root: `python -m benchmarks.triton_paged_attention`. It fails below 60% of the copy.
"""

import statistics
import sys
from collections.abc import Callable

import torch

from golden.paged_attention import paged_attention as golden

BATCH, HEADS, HEAD_DIM, PAGE_SIZE, PAGES = 256, 16, 128, 128, 64
SCALE = HEAD_DIM**-0.5
LEAST_SHARE = 0.6
MOST_ERROR = torch.finfo(torch.bfloat16).eps


def make_inputs() -> tuple[torch.Tensor, ...]:
    """Query, key cache, value cache, a shuffled block table and the context lengths."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        return (
            torch.randn(BATCH, HEADS, HEAD_DIM, dtype=torch.bfloat16),
            *torch.randn(2, BATCH * PAGES, PAGE_SIZE, HEAD_DIM, dtype=torch.bfloat16),
            torch.randperm(BATCH * PAGES, dtype=torch.int32).view(BATCH, PAGES),
            torch.full([BATCH], PAGES * PAGE_SIZE, dtype=torch.int32),
        )


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA GPU, and torch finds none")
    import triton.testing

    from kernels.triton.paged_attention import paged_attention

    inputs = make_inputs()
    query, keys, values, table, _ = inputs
    out = torch.full(query.shape, torch.nan, device="cuda")
    source = torch.stack([keys, values])
    target = torch.empty_like(source)

    def ours() -> torch.Tensor:
        paged_attention(*inputs, out, SCALE)
        return out

    def gather() -> list[torch.Tensor]:
        return [cache.index_select(0, table.flatten()).view(BATCH, 1, -1, HEAD_DIM) for cache in (keys, values)]

    def attend(pages: list[torch.Tensor]) -> torch.Tensor:
        # The heads go in as the query rows of one head, so that torch too reads each key once.
        return torch.nn.functional.scaled_dot_product_attention(query[:, None], *pages, scale=SCALE)[:, 0]

    gathered = gather()
    contenders: dict[str, Callable[[], torch.Tensor]] = {
        "ours": ours,
        "torch, gathering the pages": lambda: attend(gather()),
        "torch, pages gathered beforehand": lambda: attend(gathered),
    }
    expected = golden(*inputs, SCALE)
    errors = {name: float((run() - expected).norm() / expected.norm()) for name, run in contenders.items()}
    if not all(error <= MOST_ERROR for error in errors.values()):
        sys.exit(f"a result is wrong, so nothing was timed; relative errors: {errors}")

    # Turns are interleaved, so that a drift in the clocks falls on all alike. do_bench flushes L2 before each launch.
    runs = {"copy": lambda: target.copy_(source), **contenders}
    turns = [{name: triton.testing.do_bench(run, return_mode="median") for name, run in runs.items()} for _ in range(5)]
    times = {name: [turn[name] for turn in turns] for name in runs}
    moved = {name: source.nbytes * (2 if name == "copy" else 1) for name in runs}  # A copy reads and writes.
    rates = {name: moved[name] / statistics.median(times[name]) / 1e6 for name in runs}

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    print(f"KV cache: {source.nbytes / 2**30:g} GiB\n{'':34}{'ms (least to most)':>24}{'GB/s':>7}{'of copy':>9}  error")
    for name, ms in times.items():
        spread = f"{statistics.median(ms):.3f} ({min(ms):.3f} to {max(ms):.3f})"
        error = f"  {errors[name]:.1e}" if name in errors else ""
        print(f"{name:34}{spread:>24}{rates[name]:7.0f}{rates[name] / rates['copy']:9.1%}{error}")
    return int(rates["ours"] < LEAST_SHARE * rates["copy"])


if __name__ == "__main__":
    sys.exit(main())
