"""Compares a kernel's wide run with a golden that may have rounded where we cannot take it out.

That is so for NumPy, for values computed beforehand and for a script's expected tensor. The gap between the two is
then the golden's rounding, plus any fault. Rounding is noise: it has a size that the dtypes limit, and no trend. So
single elements are held to a few times that size, and many together to a gain or an offset far below one rounding.

How finely the golden computed is read from the gap itself. If most elements agree to FP32, or to the one rounding in
which the result is stored, then it computed in FP32. `systematic` looks for what is too small for these limits.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from harness.verdict.formats import spacing, unit
from harness.verdict.reference import Output
from harness.verdict.sizes import FP32_WORK, ONE_ROUNDING, PEAK, as_rows, nearer, rms, row_rms, shared_gain, shrunk
from harness.verdict.wide.results import Results, probe, visible_unit

FP32_TIE = 2.0**-19  # Of the scale: how far from a tie FP32 arithmetic may move the operand of a decision.
_SMALLEST_TREND = 2.0**-20  # A few constants of FP32 precision can make a smaller one.
_ALIKE = 0.75  # With roundings of its own, a golden is further from the real run than from the wide one.
_MOST_MIRRORED = 2.0**-7  # Of the scale: the most that the golden is taken to round just because the kernel does.
# In multiples of the expected noise:
_MOST_LEVEL = 2.5  # A chain of roundings may raise the noise so far.
_MOST_OVERALL = 4.0
_MOST_IN_A_ROW = 3.0
_SHORTEST_LINE = 16
_STRAYS = 1 / 256  # Of the elements. So few may just be sensitive ones, whose samples were small by luck.
_SMALL_TERM = 32 * FP32_WORK  # Of the scale: the most that one more rounding of such a term does.
_NUDGED_PAIRS = 2


@dataclass
class Trend:
    amount: float
    words: str
    size: Tensor  # Each element's part of it, as a share of its scale.


@dataclass
class Seen:
    gap: Tensor
    allowed: Tensor
    trend: Trend | None
    least_gain: float  # A trend above this is an error.
    is_blurred: bool  # The golden seems to round to a narrow type on the way.
    is_clean: bool = False  # Nothing is left but FP32 arithmetic and the golden's last rounding.


def amount(share: float) -> str:
    return f"{share * 100:.3g}%" if share >= 1e-4 else f"{share:.2g}"


def too_far(gain: float) -> str:
    return f"{amount(abs(gain))} too {'large' if gain > 0 else 'small'}"


def compare(results: Results, *, may_be_fine: bool) -> Seen:
    """Not `may_be_fine` if it is the kernel that rounds out of our sight, by a trick that a wide run cannot undo."""
    scale, counted = results.scale, results.counted
    gap = results.beyond_users(results.wide - results.true)
    stored = stored_error(results)
    is_clean = gap.abs() <= stored + FP32_WORK * scale
    noise = torch.hypot(stored / 3**0.5, ONE_ROUNDING * FP32_WORK * scale)
    least_gain = smallest_gain(results)
    if is_clean.all():
        return Seen(gap, PEAK * noise, _trend(results, gap, is_clean, least_gain), least_gain, False, True)
    # The golden may round and decide just as the kernel does. Then the real results agree.
    unrounded = nearer(gap, results.beyond_users(results.wide_on_same_decisions - results.true))
    gap = nearer(unrounded, results.beyond_users(results.real - results.expected))
    is_fine = may_be_fine and _computes_in_fp32(results, unrounded, stored)
    most = FP32_WORK / 16 if is_fine else hidden_unit(results.output)
    mirrored = shrunk(results.real - results.wide_on_same_decisions, spacing(results.real, results.got.dtype) / 2)
    noise = noise.hypot(results.allowance_for([mirrored]).minimum(_MOST_MIRRORED * scale))
    noise = noise.hypot(results.output.lineage.shared_error * scale)
    if not is_fine:
        noise = noise.hypot(ONE_ROUNDING * 2 * stored)
    # A golden that agrees only on the kernel's own decisions may round before it decides, as the kernel does.
    decides_in_fp32 = is_fine and _computes_in_fp32(results, results.wide - results.true, stored)
    ties = _tie_allowances(results, FP32_TIE if decides_in_fp32 else hidden_unit(results.output))
    by_ties = torch.zeros_like(gap)

    def allowance() -> Tensor:
        return torch.maximum(by_ties, _allowed(gap * (gap.abs() > by_ties), noise, counted, is_fine))

    # Each step costs wide runs, and is taken only if some element needs it. In FP32, ties are the likeliest cause.
    if decides_in_fp32 and (gap.abs() > allowance()).any():
        by_ties = next(ties, by_ties)
    apart_from_inputs = noise
    if (gap.abs() > allowance()).any() or _trend(results, unrounded, is_clean, least_gain):
        noise = apart_from_inputs.hypot(results.conditioning(most))
    while (gap.abs() > (allowed := allowance())).any() and (more := next(ties, None)) is not None:
        by_ties = more
    if not is_fine and 0 < (gap.abs() > allowed).sum() <= _STRAYS * counted.sum():
        noise = apart_from_inputs.hypot(results.conditioning(most, thorough=True))
        allowed = allowance()
    if is_fine and (gap.abs() > allowed).any() and not stored.any() and _rounds_a_small_term(results, unrounded):
        return compare(results, may_be_fine=False)
    if not is_fine:  # A constant that was rounded on the way gives a small gain.
        least_gain = max(least_gain, min(rms(noise / scale, counted) / 2.5, most / 4))
    least_gain += results.output.lineage.shared_error
    return Seen(gap, allowed, _trend(results, unrounded, is_clean, least_gain), least_gain, not is_fine)


def agrees(results: Results) -> bool:
    """Whether the wide run is what the golden gave, apart from FP32 arithmetic and a last rounding, with no trend."""
    gap = results.wide - results.true
    is_clean = _is_clean(results, gap)
    return bool(is_clean.all()) and not _trend(results, gap, is_clean, smallest_gain(results))


def rounds_alike(results: Results) -> bool:
    """Whether the golden rounds and decides as the kernel does: the real run is nearer to it than the wide run is."""
    real, wide = (((x - results.expected) / results.scale).norm() for x in (results.real, results.wide))
    return bool(real < _ALIKE * wide)


def mirrors(results: Results) -> bool:
    """Whether the golden rounds alike, and what is left between it and the real run is noise with no trend.

    Further runs could then show little more.
    """
    if not rounds_alike(results):
        return False
    gap, own = results.real - results.expected, results.wide - results.expected
    noise = results.allowance_for([own]).minimum(_MOST_MIRRORED * results.scale)
    noise = noise.hypot(spacing(results.expected, results.got.dtype) / 2).hypot(FP32_WORK * results.scale)
    is_noise = (gap.abs() <= _allowed(gap, noise, results.counted, is_fine=True)).all()
    return bool(is_noise) and not _trend(results, gap, _is_clean(results, own), smallest_gain(results))


def _is_clean(results: Results, gap: Tensor) -> Tensor:
    """The elements that differ only by FP32 arithmetic, and by the rounding in which the golden's result is stored."""
    return gap.abs() <= stored_error(results) + FP32_WORK * results.scale


def smallest_gain(results: Results) -> float:
    """That is an error against a golden which computes in FP32."""
    return max(visible_unit(results.got.dtype) / 8, FP32_WORK)


def hidden_unit(output: Output) -> float:
    """Of the coarsest dtype that hidden work may have used. NumPy has none coarser than FP16."""
    coarsest, lineage = unit(output.coarsest), output.lineage
    if lineage.in_numpy:
        return max([min(coarsest, unit(torch.float16)), *map(unit, lineage.narrowed)])
    return coarsest


def may_have_ties(output: Output) -> bool:
    """A golden that computes `n // 41` on integers has no tie, whatever a kernel that multiplies by `1 / 41` meets."""
    return output.lineage.decided or bool(output.lineage.hidden and output.input_dtypes)


def stored_error(results: Results) -> Tensor:
    """Half an ULP of the narrow dtype in which the true values were held last, if they were."""
    for dtype in (torch.bfloat16, torch.float16):
        if unit(dtype) <= unit(results.output.coarsest) and torch.equal(results.true.to(dtype).double(), results.true):
            return spacing(results.true, dtype) / 2
    return torch.zeros_like(results.true)


def _computes_in_fp32(results: Results, gap: Tensor, stored: Tensor) -> bool:
    """Whether most elements agree to FP32, a shared gain apart. Those that are only copied say nothing."""
    relative = gap / results.scale
    gap = gap - shared_gain(relative, results.true / results.scale) * results.true
    computed = results.counted & (relative != 0)
    agree = computed & (gap.abs() <= stored + 4 * FP32_WORK * results.scale)
    # Even after several narrow roundings, most elements may be within the last one.
    return int(agree.sum()) >= (0.95 if stored.any() else 0.5) * int(computed.sum()) and int(agree.sum()) >= 8


def _rounds_a_small_term(results: Results, gap: Tensor) -> bool:
    """Whether most elements may agree to FP32 only because the narrow inputs have a small part in them.

    So it is with a gradient in a weight. The usual gap is then more than a few roundings to FP32 all the same, and it
    is noise, so it follows none of the inputs that have the output's shape.
    """
    inputs = results.inputs_alike().values()
    patterns = (x.double().nan_to_num(0.0, 0.0, 0.0).sign() * results.counted for x in inputs)
    if all(x.itemsize > 2 for x in inputs) or any(shared_gain(gap / results.scale, each) for each in patterns):
        return False

    def usual(error: Tensor) -> float:
        return float((error / results.scale)[results.counted].abs_().median())

    if (most := hidden_unit(results.output)) <= FP32_WORK or usual(gap) <= 4 * unit(torch.float32):
        return False
    return usual(results.conditioning(most)) < min(_SMALL_TERM, 256 * usual(gap))


def _allowed(gap: Tensor, noise: Tensor, counted: Tensor, is_fine: bool) -> Tensor:
    """For each element. In a row that is too noisy as a whole, it is the noise itself."""
    ratio = (gap / noise).abs_()
    if rms(ratio.clamp(max=2 * _MOST_OVERALL), counted) > _MOST_OVERALL + 8 / int(counted.sum()) ** 0.5:
        return noise
    some = ratio.clamp(max=PEAK)[ratio > 0]
    level = 1.0 if is_fine or not len(some) else min(max(float(some.square().mean().sqrt()), 1.0), _MOST_LEVEL)
    limit = level * (_MOST_IN_A_ROW + 8 / as_rows(gap).shape[1] ** 0.5)
    return torch.where(row_rms(ratio.clamp(max=2 * limit), counted) > limit, noise, PEAK * level * noise)


def _tie_allowances(results: Results, size: float) -> Iterator[Tensor]:
    """For the elements that jump when the operands of decisions move by `size`: how far they may.

    Each allowance rests on one more pair of runs, in which the operands move in opposite ways.
    """
    if not (may_have_ties(results.output) and results.kernel.has_decisions):
        return
    moves: list[Tensor] = []
    for pair in range(_NUDGED_PAIRS):
        runs = (probe(partial(results.kernel.run_with_nudged_decisions, size, 2 * pair + side)) for side in (0, 1))
        moves += results.moves((run.outputs for run in runs if run), results.wide)
        furthest = torch.stack([torch.zeros_like(results.wide), *moves]).abs_().amax(0)
        # Several ties may meet in one element, and fall in other ways than in any of these runs.
        yield (2 * furthest + 4 * results.allowance_for(moves)) * (furthest > 0)


def _trend(results: Results, gap: Tensor, is_clean: Tensor, limit: float) -> Trend | None:
    """A gain or an offset that the wide run has against the golden, and that the real one has too."""
    scale, relative = results.scale, gap / results.scale
    typical = float(scale[results.counted][:: scale.numel() // 4096 | 1].median())
    patterns = {"gain": results.true / scale, "offset": (typical / scale).clamp_(max=1) * results.counted}
    small, least = None, _SMALLEST_TREND + 1.5 * results.output.lineage.shared_error
    for where, part in _parts(results, gap, is_clean):
        errors = relative.where(part, 0)
        for kind, whole in patterns.items():
            pattern = whole if part is results.counted else whole * part
            if not (found := shared_gain(errors, pattern)):
                continue
            real = results.beyond_users(results.real - results.expected) / scale
            words = f"{too_far(found)}" if kind == "gain" else f"off by {found * typical:+.3g}"
            trend = Trend(found, f"it is {words} {where}", (pattern * found).abs_())
            if abs(found) > limit and float((real * pattern).sum() / pattern.square().sum()) / found > 1 / 3:
                return trend
            explains_the_gap = (pattern * found).norm() > 0.9 * errors.norm()
            if not small and least < abs(found) <= limit and explains_the_gap:
                small = trend
    return small


def _parts(results: Results, gap: Tensor, is_clean: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The whole output; and the rows, or the columns, that stand apart from others which show no hidden rounding."""
    yield "throughout", results.counted
    clean, computed = as_rows(is_clean), as_rows(gap != 0)
    for axis, noun in ((1, "rows"), (0, "columns")):
        if clean.shape[axis] >= _SHORTEST_LINE:
            is_off = ~clean.all(axis, keepdim=True)
            sound = int((~is_off & (computed.sum(axis, keepdim=True) >= clean.shape[axis] / 2)).sum())
            if is_off.any() and sound >= max(4, is_off.numel() / 4):
                total = as_rows(results.output.initial).shape[1 - axis]
                where = f"in {int(is_off.sum())} of its {total} {noun}"
                yield where, is_off.expand(clean.shape).reshape(gap.shape) & results.counted
