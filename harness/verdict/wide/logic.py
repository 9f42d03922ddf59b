"""Is the logic right? With no rounding on either side, the kernel and the golden must agree."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from harness.core.finding import Severity
from harness.core.wide import WideRun
from harness.verdict.formats import name_of, unit
from harness.verdict.sizes import as_rows, nearer, rms, row_rms, shared_gain, spread
from harness.verdict.wide import hidden
from harness.verdict.wide.results import Assessment, Difference, Results, probe, show, visible_unit
from harness.verdict.wide.systematic import find_systematic, with_goldens_constants

# Of the scale. FP64 is far finer, but a kernel may write a constant with the eight digits that FP32 holds.
AGREEMENT = 2.0**-21
_FP64_SHARE = 2.0**-24  # Of the real runs' rounding: FP64's own is less than this.
_FP64_NOISE = 2.0**-44  # Of the scale.
_PLAINLY = 2.0**-7  # Of an element's own size.
_FEWEST = 4
_ROW_SHARE = 1 / 8  # An error of this much of a unit throughout a row changes about one of its elements in ten.
_SMALLEST_GAIN = 2.0**-14  # That counts even where ties blur single elements.


def sharpness(values: Tensor, scale: Tensor, counted: Tensor, dtype: torch.dtype) -> float:
    """The smallest gain on `values` that is a mismatch."""
    best = float(row_rms(values / scale, counted).max())
    return min(visible_unit(dtype) * _ROW_SHARE / best, visible_unit(dtype)) if best else torch.inf


def judge_logic(results: Results, run: WideRun) -> Assessment:
    sharp = Assessment(0.0, [], sharpness(results.true, results.scale, results.counted, results.got.dtype))
    if (results.wide - results.true).div_(results.scale).abs_().max() <= _FP64_NOISE:  # As it usually is.
        return sharp
    if results.agree:
        return Assessment(0.0, [], hidden.smallest_gain(results)) | sharp
    gap = results.wide - results.true
    if tables := results.output.reference.truth.with_real_tables(results.name):
        rest = results.wide - results.of(tables)
        if (rest / results.scale).abs_().max() <= _FP64_NOISE:
            return sharp
        gap = nearer(gap, rest)
    gap = results.beyond_users(gap)
    if why := results.output.lineage.hidden:
        return _through_rounding(results, f"the golden {why}") | sharp
    allowed = _allowed(results, gap)
    differs = gap.abs() > allowed
    if not differs.any():
        return (Assessment(0.0) if run.on_bits else _small_elements(results, gap)) | _shared(results, gap) | sharp
    if _real_run_lacks(results) and (run.on_bits or not _is_rounded_away(results)):
        return _through_rounding(results, "the kernel or the golden means something else in FP64") | sharp
    if run.on_bits and not (differs := differs & _free_of_bits(results)).any():
        return _through_rounding(results, f"the kernel uses a float's bits at {show(run.on_bits[0])}") | sharp
    found = _graded(results, gap, differs, allowed, "with no rounding on either side")
    worse = (each for each in (found, _shared(results, gap), _small_elements(results, gap)) if each.used > 1)
    return next(worse, found) | sharp


def _through_rounding(results: Results, why: str) -> Assessment:
    found = _beyond_noise(results, why)
    if found.faults and (rounded := with_goldens_constants(results)):
        again, constants = _beyond_noise(rounded[0], why), ", ".join(f"{x:.6g}" for x in rounded[1])
        if not again.faults:
            dtype = name_of(results.output.coarsest)
            return replace(again, blurred_by=f"{why}, and seems to round {constants} to {dtype}")
    return found


def _beyond_noise(results: Results, why: str) -> Assessment:
    seen = hidden.compare(results, may_be_fine=bool(results.output.lineage.hidden))
    how = "with no rounding in the kernel"
    found = _graded(results, seen.gap, seen.gap.abs() > seen.allowed, seen.allowed, how)
    if found.used <= 1 and (trend := seen.trend):
        code, severity = _named(abs(trend.amount) / seen.least_gain)
        fault = Difference(code, severity, f"{_opening(severity)}: {how}, {trend.words}", size=trend.size)
        found = Assessment(abs(trend.amount) / seen.least_gain, [fault])
    if found.used <= 1 and not seen.is_clean and (smooth := _systematic(results, how)).used > found.used:
        return replace(smooth, sharpness=seen.least_gain)
    for fault in found.faults:
        fault.details.append(f"{why}, so as much as rounding explains was allowed for")
    return replace(found, sharpness=seen.least_gain, blurred_by=why if seen.is_blurred else "")


def _systematic(results: Results, how: str) -> Assessment:
    """Not where the golden is seen to use a rounded number."""
    lineage = results.output.lineage
    if not lineage.hidden or lineage.shared_error or not (found := find_systematic(results)):
        return Assessment(0.0)
    relative = (results.beyond_users(found.gap) / results.scale).abs_()
    if not (used := _visibility(results, relative, found.sampled)):
        return Assessment(0.0)
    code, severity = _named(used)
    headline = f"{_opening(severity)}: {how}, it is off by up to {hidden.amount(float(relative.max()))}, {found.words}"
    return Assessment(used, [Difference(code, severity, headline, size=relative)])


def _allowed(results: Results, gap: Tensor) -> Tensor:
    """Each step is taken only if some element needs it."""
    allowed = AGREEMENT * results.scale
    if (gap.abs() > allowed).any():
        # Where all of a row cancels, FP64's own rounding is as large as the row. It is far below that of the real runs.
        rounding = (results.real - results.wide).abs() + (results.expected - results.true).abs()
        allowed = torch.maximum(allowed, _FP64_SHARE * spread(rounding, results.scale, results.counted))
    if (gap.abs() > allowed).any():
        moves = results.moves(results.output.reference.truth.with_perturbed_products, results.true)
        smooth = [move * (move.abs() < _PLAINLY * _ROW_SHARE * results.scale) for move in moves]
        allowed = torch.maximum(allowed, 6 * results.allowance_for(smooth))
        if moves and results.output.lineage.decided:  # An element that jumps so easily depends on a tie.
            allowed = torch.maximum(allowed, 1.5 * torch.stack(moves).abs_().sum(0))
        elif moves:
            allowed = torch.maximum(allowed, (3 * torch.stack(moves).abs_().amax(0)).minimum(results.cap))
    return allowed


def _named(used: float) -> tuple[str, Severity]:
    return ("mismatch.logic", "error") if used > 1 else ("mismatch.logic-small", "warning")


def _opening(severity: Severity) -> str:
    return "the fault is in the logic" if severity == "error" else "the logic differs a little from the golden's"


def _hints(results: Results) -> list[str]:
    return [f"the cast at {show(line)} {words}, which is logic" for line, words in results.kernel.kept_casts[:3]]


def _visibility(results: Results, relative: Tensor, counted: Tensor) -> float:
    """Above 1, a difference would show in the output's dtype: in one element, or throughout a row. That is an error."""
    largest = max(float(relative.max()), float(row_rms(relative, counted).max()) / _ROW_SHARE)
    return largest / visible_unit(results.got.dtype)


def _graded(results: Results, gap: Tensor, differs: Tensor, allowed: Tensor, how: str) -> Assessment:
    if not differs.any():
        return Assessment(0.0)
    dtype, relative = results.got.dtype, (gap * differs / results.scale).abs_()
    size, used = float(relative.max()), _visibility(results, relative, results.counted)
    count = f"{int(differs.sum())} of {int(results.counted.sum())} elements"
    fault = Difference(*_named(used), "", _hints(results), size=relative)
    if used <= 1:
        fault.headline = (
            f"{_opening('warning')}: {how}, {count} are off by up to {size:.2g} of their row's size. That hardly shows"
            f" in {name_of(dtype)}. Look for another epsilon, a short constant or an approximation"
        )
        return Assessment(used, [fault])
    fault.headline = (
        f"{count} are outside the derived tolerance. The fault is in the logic: {how}, the kernel is off by up to"
        f" {hidden.amount(size)}"
    )
    fault.brief = f"{_opening('error')}: {how}, {count} are off, by up to {hidden.amount(size)}"
    share = gap.abs() / allowed
    fault.got, fault.expected = results.wide, results.true
    fault.share, fault.allowed = torch.where(differs, share, share.clamp(max=1)), allowed
    return Assessment(used, [fault])


def _shared(results: Results, gap: Tensor) -> Assessment:
    """A gain that all the elements share shows even where ties excuse each of them."""
    values = results.true / results.scale
    gain = shared_gain(gap / results.scale, values)
    used = abs(gain) / max(visible_unit(results.got.dtype) * _ROW_SHARE, _SMALLEST_GAIN)
    if used <= 1:
        return Assessment(0.0)
    headline = f"{_opening('error')}: with no rounding on either side, it is {hidden.too_far(gain)}"
    return Assessment(used, [Difference(*_named(used), headline, _hints(results), size=(values * gain).abs_())])


def wrong_for_their_size(gap: Tensor, values: Tensor, scale: Tensor) -> Tensor:
    """The elements that are plainly off, however small they are beside their row. A few near zero are so by chance."""
    wrong = (gap.abs() > _PLAINLY * values.abs()) & (gap.abs() > _FP64_NOISE * scale) & (values != 0)
    return wrong & (wrong.sum() >= _FEWEST)


def _small_elements(results: Results, gap: Tensor) -> Assessment:
    """The tail of a softmax, or a channel with a tiny scale, hides below the size of its row."""
    if not wrong_for_their_size(gap, results.true, results.scale).any():
        return Assessment(0.0)
    # Leave out what is small because larger terms cancel.
    for move in results.moves(results.output.reference.truth.with_perturbed_products, results.true):
        gap = gap * (gap.abs() > 1000 * move.abs())
    wrong = wrong_for_their_size(gap, results.true, results.scale)
    if not wrong.any():
        return Assessment(0.0)
    # A whole channel is not tiny by chance, so it is held to its own size.
    really = as_rows(wrong & ((results.real - results.expected).abs() > _PLAINLY / 2 * results.expected.abs()))
    is_cancelled = (results.expected - results.true).abs() > _PLAINLY * results.true.abs()
    channels = (really & ~as_rows(is_cancelled)).sum(0) >= max(0.75 * len(really), _FEWEST)
    used, first = 2.0 if channels.any() else 0.0, results.rows.whole(wrong).nonzero()[0].tolist()
    headline = (
        f"the logic differs from the golden's in {int(wrong.sum())} elements that are tiny beside their row. With no"
        f" rounding on either side, {first} is {results.wide[wrong][0]:.6g}, not {results.true[wrong][0]:.6g}"
    )
    return Assessment(used, [Difference(*_named(used), headline, size=(gap * wrong / results.scale).abs_())])


def _free_of_bits(results: Results) -> Tensor:
    """The elements that do not depend on a bit trick."""
    run = probe(results.kernel.run_with_other_bits)
    return results.of(run.outputs) == results.wide if run else torch.zeros_like(results.counted)


def _real_run_lacks(results: Results) -> bool:
    """Whether the real results agree far better than the wide ones say that they should.

    Then one side depends on its dtype: it rounds by adding a large number, say.
    """
    dtype, scale = results.output.expected.dtype, results.scale
    wide, true = (x.to(dtype).double().nan_to_num_(1e300, 1e300, -1e300) for x in (results.wide, results.true))
    foretold = ((wide - true) / scale).clamp_(-1, 1)
    if not (int(foretold.count_nonzero()) >= 16 or foretold.abs().max() > 4 * unit(dtype)):
        return not (results.wide.abs().max() < 1e39 and results.true.abs().max() < 1e39)
    seen = (results.real - results.expected) / scale
    return rms(seen, results.counted) < rms(foretold, results.counted) / 4


def _is_rounded_away(results: Results) -> bool:
    """Whether the kernel has a small gain or offset that its next rounding removes. That is logic all the same.

    It goes one way throughout, where a trick that counts on rounding leaves noise. A golden that has a constant as the
    kernel's dtype holds it differs in one way too, but rightly.
    """
    gap, own = ((x - results.true) / results.scale for x in (results.wide, results.expected))
    one_way = max(gap.sum().abs(), (gap * results.true.sign()).sum().abs()) > 0.9 * gap.abs().sum()
    is_the_goldens = (own * gap).sum() > gap.square().sum() / 2
    if not one_way or gap.abs().max() >= _PLAINLY or is_the_goldens:
        return False
    run = probe(results.kernel.run_with_real_constants)
    return run is not None and bool(((results.of(run.outputs) - results.true) / results.scale).norm() > gap.norm() / 8)
