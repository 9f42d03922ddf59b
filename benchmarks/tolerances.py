"""Counts false alarms on legal kernels, and planted errors caught, for the derived bound and for two fixed rules.

    python benchmarks/tolerances.py [--seeds N]

Prints the table of docs/tolerances.md. The kernels are NumPy models, so that the order of each sum is known. Fails if
the derived bound raises a false alarm, or catches fewer errors in some row than a fixed rule that raises none there.
"""

import argparse
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness import DataType, TensorSpec, cast
from harness.core.engine import Execution, Rounding
from harness.verdict import judge, run_golden

DTYPES = DataType.FP32, DataType.FP16, DataType.BF16
COARSER = {torch.float32: torch.float16, torch.float16: torch.bfloat16, torch.bfloat16: torch.float8_e5m2}
RULES = "Derived", "Derived, opaque kernel", "Flat 1e-5", "`assert_close`"
Order = Callable[[Tensor], Tensor]


def running(terms: Tensor) -> Tensor:
    """The FP32 sum along the last axis, one term at a time."""
    return torch.from_numpy(np.cumsum(terms.numpy(), -1)[..., -1].copy())


def pairwise(terms: Tensor) -> Tensor:
    return terms[..., 0] if terms.shape[-1] == 1 else pairwise(terms[..., ::2] + terms[..., 1::2])


ORDERS: list[Order] = [
    running,
    pairwise,
    lambda terms: running(terms.flip(-1)),
    lambda terms: running(terms[..., torch.randperm(terms.shape[-1])]),
    lambda terms: running(running(terms.unflatten(-1, (-1, 16)))),
    lambda terms: running(running(terms.unflatten(-1, (4, -1)))),
    lambda terms: running(torch.from_numpy(np.sort(terms.numpy()))),
    lambda terms: terms.double().sum(-1).float(),
]


@dataclass
class Problem:
    inputs: dict[str, Tensor]
    golden: Callable[..., Tensor]  # Of the inputs in FP32.
    casts: int  # How many times the kernel narrows to the inputs' dtype, if that is not FP32.
    legal: list[Tensor]  # Before the last cast, like the next.
    planted: list[Tensor]


def coarse(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(COARSER[dtype]).float()


def common_faults(right: Tensor, dtype: torch.dtype) -> list[Tensor]:
    swapped = right.clone()
    swapped[5, [2, 3]] = right[5, [3, 2]]
    return [swapped, right * 1.05, right * 1.01, coarse(right, dtype)]


def matmul(k: int, dtype: torch.dtype, draw: Callable[..., Tensor]) -> Problem:
    a, b = draw(16, k).to(dtype), draw(k, 16).to(dtype)
    terms = (a.float()[:, None] * b.float().T).contiguous()
    right, place = terms.sum(-1), int(torch.randint(k, ()))
    one_short = right.clone()
    one_short[3, 7] -= terms[3, 7, place]
    narrow_total = torch.zeros_like(right)
    for part in terms.unflatten(-1, (-1, 16)).sum(-1).unbind(-1):
        narrow_total = coarse(narrow_total + part, dtype)
    planted = [right - terms[..., place], one_short, right + terms[..., -1], narrow_total]
    planted += [coarse(a, dtype) @ b.float(), *common_faults(right, dtype)]
    return Problem({"a": a, "b": b}, lambda a, b: a @ b, 1, [order(terms) for order in ORDERS], planted)


def softmax(n: int, dtype: torch.dtype, draw: Callable[..., Tensor]) -> Problem:
    x = (draw(16, n) * 3).to(dtype)
    shifted = x.float() - x.float().amax(-1, keepdim=True)
    e = shifted.exp()
    total = e.sum(-1, keepdim=True)
    legal = [e / order(e)[:, None] for order in ORDERS]
    legal += [e * total.reciprocal(), (shifted * math.log2(math.e)).exp2() / total, (shifted - total.log()).exp()]
    legal.append(x.float().exp() / x.float().exp().sum(-1, keepdim=True))
    rough = coarse(shifted, dtype).exp()
    planted = [e / (total - e[:, -1:]), e / (total + (-x.float().amax(-1, keepdim=True)).exp()), e / total.roll(1, 0)]
    planted += [(x.float() * 1.01).softmax(-1), rough / rough.sum(-1, keepdim=True), *common_faults(e / total, dtype)]
    return Problem({"x": x}, lambda x: x.softmax(-1), 1, legal, planted)


def attention(keys: int, dtype: torch.dtype, draw: Callable[..., Tensor]) -> Problem:
    q, k, v = (draw(rows, 64).to(dtype) for rows in (16, keys, keys))

    def online(
        order: Tensor, block: int = 64, scale: float = 0.125, narrow: torch.dtype = dtype, stale: int = -1
    ) -> Tensor:
        peak, total, out = torch.full((16, 1), -math.inf), torch.zeros(16, 1), torch.zeros(16, 64)
        for step, rows in enumerate(order.split(block)):
            scores = q.float() @ k[rows].float().T * scale
            new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
            weights, keep = cast((scores - new_peak).exp(), narrow).float(), (peak - new_peak).exp()
            total = total * keep + weights.sum(-1, keepdim=True)
            out = out * (1 if step == stale else keep) + weights @ v[rows].float()
            peak = new_peak
        return out / total

    def dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (q @ k.T * 0.125).softmax(-1) @ v

    forwards = torch.arange(keys)
    legal = [
        online(order, block) for order in (forwards, forwards.flip(0), torch.randperm(keys)) for block in (16, 128)
    ]
    weights = cast((q.float() @ k.float().T * 0.125).softmax(-1), dtype).float()
    legal += [order(weights[:, None] * v.float().T) for order in ORDERS[:2]]
    planted = [online(forwards[:-1]), online(torch.cat([forwards, forwards[:1]])), online(forwards, stale=1)]
    planted += [online(forwards, scale=0.125 * 1.02), online(forwards, narrow=COARSER[dtype])]
    return Problem({"q": q, "k": k, "v": v}, dense, 2, legal, planted + common_faults(legal[0], dtype))


def closes(got: Tensor, expected: Tensor) -> bool:
    try:
        torch.testing.assert_close(got, expected)
    except AssertionError:
        return False
    return True


def alarms(problem: Problem, dtype: DataType) -> Counter[tuple[str, str]]:
    """By kind of kernel and by rule; the rule "" counts the kernels."""
    shape = problem.legal[0].shape
    tensors = {**problem.inputs, "out": torch.zeros(shape, dtype=dtype.torch_dtype)}
    specs = [TensorSpec(name, list(x.shape), dtype, is_output=name == "out") for name, x in tensors.items()]

    def golden(t: dict[str, Tensor]) -> None:
        t["out"][:] = problem.golden(*(t[name].float() for name in problem.inputs))

    reference, counts = run_golden(golden, tensors, specs), Counter[tuple[str, str]]()
    expected = reference.expected["out"]
    sites = [Rounding(dtype, "round", "kernel", line) for line in range(problem.casts) if dtype != DataType.FP32]
    for kind, results in (("legal", problem.legal), ("planted", problem.planted)):
        for result in results:
            got = cast(result, dtype)
            execution = Execution({"out": got}, "a model")
            passes = [not judge(reference, execution, roundings=r, explain=False).findings for r in (sites, None)]
            passes += [torch.allclose(got.float(), expected.float(), 1e-5, 1e-5), closes(got, expected)]
            counts[kind, ""] += 1
            counts.update((kind, rule) for rule, passed in zip(RULES, passes, strict=True) if not passed)
    return counts


def row(label: str, counts: Counter[tuple[str, str]]) -> str:
    cells = [f"{counts['legal', rule]} / {counts['planted', rule]}" for rule in ("", *RULES)]
    return "| " + " | ".join([label, *cells]) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=20, help="sets of inputs for each row; half are all positive")
    seeds = parser.parse_args().seeds
    problems = [(f"matmul, K = {k:,}", matmul, k) for k in (16, 64, 256, 1024, 4096)]
    problems += [(f"softmax of {n:,}", softmax, n) for n in (64, 4096)]
    problems += [(f"attention, {n:,} keys", attention, n) for n in (256, 4096)]
    print("| Problem | Legal / planted | " + " | ".join(RULES) + " |\n|---|" + "--:|" * (len(RULES) + 1))
    overall, faults = Counter[tuple[str, str]](), []
    for dtype in DTYPES:
        for name, make, size in problems:
            counts = Counter[tuple[str, str]]()
            for seed in range(seeds):
                torch.manual_seed(seed)
                counts += alarms(make(size, dtype.torch_dtype, (torch.randn, torch.rand)[seed % 2]), dtype)
            print(row(f"{dtype} {name}", counts), flush=True)
            overall += counts
            best = max((counts["planted", rule] for rule in RULES[2:] if not counts["legal", rule]), default=0)
            if counts["legal", RULES[0]] or counts["legal", RULES[1]] or counts["planted", RULES[0]] < best:
                faults.append(f"{dtype} {name}")
    print(row("**All**", overall))
    if faults:
        raise SystemExit(f"the derived bound falls short for: {'; '.join(faults)}")


if __name__ == "__main__":
    main()
