"""Asks both questions of each output, with as few runs as it takes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from harness.core.engine import Execution
from harness.core.finding import CaseError
from harness.core.wide import WideKernel, WideRun
from harness.verdict.formats import spacing, unit
from harness.verdict.reference import Output
from harness.verdict.sizes import FP32_WORK, scale_of, shared_gain, spread
from harness.verdict.wide import hidden, logic, rounding
from harness.verdict.wide.results import Assessment, CannotTell, Difference, Results, Rows, probe

_MANY = 256  # Elements.
_NUDGED_RUNS = 8


def judge_card(results: Results, got: Tensor, simulated: Assessment) -> Assessment:
    """`results` and `simulated` are the simulator's. What is wrong there counts only if the card shows it too."""
    card = got.double().masked_fill(~results.counted, 0)
    if simulated.faults:
        ours, theirs = (((x - results.expected) / results.scale).norm() for x in (results.real, card))
        if theirs < ours / 2:
            raise CannotTell("the device's result is nearer to the golden than the simulator's")
    if simulated.used > 1:
        return simulated
    return simulated | _against_simulator(results, card)


def _against_simulator(results: Results, card: Tensor) -> Assessment:
    """A card may be about as far from the wide run as the simulator is, and must share no gain against it."""
    counted, scale = results.counted, results.scale
    explained = rounding.Explained(results)
    expected = spread(results.real - results.wide, scale, counted).maximum(explained.by_one_rounding)
    error = results.beyond_users(card - results.wide) * (card != results.expected)
    used = rounding.excess(error, expected, counted) / 2
    gain = shared_gain(results.beyond_users(card - results.real) / scale, results.true / scale)
    most = hidden.smallest_gain(results)
    if results.kernel.has_decisions and used > 1:
        raise CannotTell("the device's result is not the simulator's, and the two may decide ties differently")
    if abs(gain) > most:
        headline = f"the device's result is {abs(gain):.3%} {'larger' if gain > 0 else 'smaller'} than the simulator's"
        return Assessment(abs(gain) / most, [Difference("mismatch.card", "error", f"{headline}, which passes")])
    if used <= 1:
        return Assessment(used)
    headline = f"the kernel passes in the simulator, and the device's error is {2 * used:.3g} times the simulator's"
    share = error.abs() / (2 * expected)
    return Assessment(
        used, [Difference("mismatch.card", "error", headline, [], None, card, results.expected, share, 2 * expected)]
    )


@dataclass
class Assessor:
    """For one execution. Its methods raise `CannotTell`."""

    execution: Execution

    @cached_property
    def simulated(self) -> Execution | None:
        """The execution itself, or the simulator's stand-in for one on a card."""
        if self.execution.wide:
            return self.execution
        return self.execution.simulate() if self.execution.simulate else None

    @property
    def can_widen(self) -> bool:
        return bool(self.execution.wide or self.execution.simulate)

    @property
    def kernel(self) -> WideKernel:
        if self.simulated is None or self.simulated.wide is None:
            raise CannotTell("the simulator cannot run this program")
        return self.simulated.wide

    @cached_property
    def _run(self) -> WideRun | str:
        try:
            return self.kernel.run()
        except CaseError as error:
            finding = error.findings[0]
            return f"in FP64 the kernel stops at {finding.file}:{finding.line}: {finding.message.splitlines()[0]}"

    @property
    def run(self) -> WideRun:
        if isinstance(self._run, str):
            raise CannotTell(self._run)
        return self._run

    def judge_floats(self, output: Output, compared: Tensor, *, thorough: bool = True) -> Assessment:
        """Unless `thorough`, rounding is reported only where it is an error."""
        name = output.spec.name
        got, parameter = self.execution.outputs[name], self.execution.parameters.get(name)
        keeps_contents = self.execution.wide and parameter and parameter.settled != "Out"
        rows = Rows.changed(output, got, compared) if keeps_contents else Rows(got.shape)
        output, got, compared = output.expecting(rows.of(output.expected)), rows.of(got), rows.of(compared)
        if settled := self._without_a_wide_run(output, got, compared):
            return settled
        results, overflowed = self._results(output, rows, got, compared)
        is_hidden = results.output.lineage.hidden
        if (
            is_hidden
            and not thorough
            and self.kernel.has_decisions
            and not overflowed.any()
            and hidden.mirrors(results)
        ):
            return Assessment(0.0, [], logic.sharpness(results.true, results.scale, results.counted, got.dtype))
        found = logic.judge_logic(results, self.run)
        if found.used <= 1:
            is_shown = not (found.faults or is_hidden or found.blurred_by or output.rtol or output.atol)
            opening = "the logic is right" if is_shown else "no fault of logic shows"
            rounded = rounding.judge_rounding(results, overflowed, opening, thorough=thorough)
            found |= replace(rounded, faults=[x for x in rounded.faults if thorough or x.severity == "error"])
        if self.simulated is not self.execution and thorough:
            found = judge_card(results, got, found)
        return replace(found, faults=list(map(rows.placed, found.faults)))

    def _results(self, output: Output, rows: Rows, got: Tensor, compared: Tensor) -> tuple[Results, Tensor]:
        """The four results, and the elements that overflow in the real run alone.

        A large case is spared the golden's wide replay if the kernel's wide run agrees with what the golden gave.
        """
        name, truth = output.spec.name, output.reference.truth
        if truth.is_large and truth.may_replay_wide:
            as_given = replace(output, reference=replace(output.reference, truth=truth.without_wide_replay))
            results, overflowed = self._results(as_given, rows, got, compared)
            results.agree = hidden.agrees(results)
            if results.agree:
                return results, overflowed
        wide = rows.of(self.run.outputs[name])
        assert self.simulated
        real = rows.of(self.simulated.outputs[name])
        four = real.double(), output.wanted, wide.double(), rows.of(truth.of(name)).double()
        finite = [x.abs() < torch.inf for x in four]
        special = compared & ~(finite[0] & finite[1]) & (four[0] != four[1])
        overflowed = special & finite[1] & finite[2] & finite[3]
        on_card = self.simulated is not self.execution and bool((got.double().isfinite() != finite[0])[compared].any())
        if on_card or (special & ~overflowed).any():
            raise CannotTell("")  # A NaN or an infinity that is wrong under any tolerance.
        counted = compared & finite[0] & finite[1]
        if (counted & ~(finite[2] & finite[3])).any():
            raise CannotTell("in FP64 the kernel or the golden is not finite")
        if not counted.any():
            raise CannotTell("")
        values = four if counted.all() else [x.masked_fill(~counted, 0) for x in four]
        return Results(output, rows, self.kernel, real, counted, *values), overflowed

    def _without_a_wide_run(self, output: Output, got: Tensor, compared: Tensor) -> Assessment | None:
        """A wide run can change nothing if the real one is as close as the logic must be.

        A narrow result shows that only if the kernel rounds nowhere, or if it has the very bits of a golden of which
        nothing finer is known.
        """
        dtype, own = output.expected.dtype, self.execution.wide
        is_all_we_know = output.reference.truth.trace.incomplete and int(compared.count_nonzero()) >= _MANY
        if unit(dtype) > logic.AGREEMENT and (own is None or own.rounding_lines) and not is_all_we_know:
            return None
        counted = compared & output.wanted.isfinite()
        values = output.wanted.masked_fill(~counted, 0)
        scale = scale_of(values, counted)
        error = output.error(got).masked_fill_(~compared, 0)
        if (error > logic.AGREEMENT * scale).any() or logic.wrong_for_their_size(error, values, scale).any():
            return None
        return Assessment(0.0, [], logic.sharpness(values, scale, counted, dtype))

    def judge_integers(self, output: Output, wrong: Tensor, *, thorough: bool = True) -> Assessment:
        """For the `wrong` elements, which differ from the golden's. It has no fault if ties explain them all.

        If `thorough`, only a tie that FP32 rounding decides counts. Otherwise the tensors' own dtypes may decide it.
        """
        name = output.spec.name
        if not thorough and self.kernel.sorts and output.error(self.execution.outputs[name])[wrong].max() > 1:
            raise CannotTell("it may hold the order of a sort, which equal values leave open")
        run = self.run
        assert self.simulated
        got, wide = output.numbers(self.simulated.outputs[name]), output.numbers(run.outputs[name])
        if not torch.equal(got[wrong], output.numbers(self.execution.outputs[name])[wrong]):
            raise CannotTell("")
        true = output.numbers(output.reference.truth.of(name).to(output.expected.dtype))
        same = probe(self.kernel.run_on_same_decisions)
        twice = max(same.decisions if same else [], key=lambda each: each.rounded_twice, default=None)
        astray = wrong & (got != wide)
        if twice and twice.rounded_twice and (astray & (wide == true)).any():
            return Assessment(torch.inf, [rounding.double_rounding(twice, "error")] if thorough else [])
        size = hidden.FP32_TIE if thorough else max(hidden.FP32_TIE, unit(output.coarsest))
        in_doubt, near_ties = self._ties(output, wrong, wide, true, got, size)
        if (differs := wrong & (wide != true) & ~in_doubt).any():
            how = "in the kernel" if output.lineage.hidden else "on either side"
            headline = f"the fault is in the logic: with no rounding {how}, {int(differs.sum())} elements differ"
            return Assessment(torch.inf, [Difference("mismatch.logic", "error", headline, size=differs.double())])
        if not thorough or not (wrong & ~near_ties & ~in_doubt).any():
            return Assessment(0.0)

        def loss(outputs: dict[str, Tensor]) -> int:
            return int((output.numbers(outputs[name]) != wide)[wrong].sum())

        if not astray.any() or not (lost := rounding.losses(self.kernel, loss, int(astray.sum()) / 4)):
            raise CannotTell("")
        headline = f"with no rounding these agree, but the kernel's rounding changes {int(astray.sum())} elements"
        details = rounding.blamed_lines(self.kernel, dict.fromkeys(lost, torch.inf))
        return Assessment(torch.inf, [Difference("mismatch.rounding", "error", headline, details, next(iter(lost)))])

    def _ties(
        self, output: Output, wrong: Tensor, wide: Tensor, true: Tensor, got: Tensor, size: float
    ) -> tuple[Tensor, Tensor]:
        """The `wrong` elements whose true value a tie leaves in doubt, and those whose real value it does."""
        name, truth, none = output.spec.name, output.reference.truth, torch.zeros_like(wrong)
        if not (self.kernel.has_decisions and hidden.may_have_ties(output)):
            return none, none
        if not output.lineage.hidden:
            runs = truth.with_perturbed_products if (wide != true)[wrong].any() else []
            moved = [output.numbers(run[name].to(output.expected.dtype)) != true for run in runs]
            return torch.stack([none, *moved]).any(0), truth.near_ties(name, wrong, size, wide=False)
        # We cannot disturb the golden, so both its value and the kernel's must be ones that the kernel could give.
        gives_theirs, gives_ours = wide == true, wide == got
        for seed in range(_NUDGED_RUNS):
            if (gives_theirs & gives_ours)[wrong].all():
                break
            if run := probe(partial(self.kernel.run_with_nudged_decisions, size, seed)):
                nudged = output.numbers(run.outputs[name])
                gives_theirs, gives_ours = gives_theirs | (nudged == true), gives_ours | (nudged == got)
        return gives_theirs & (wide != true) & gives_ours, gives_theirs & gives_ours

    def computes_in_fp32(self, output: Output, compared: Tensor) -> bool:
        """Whether the kernel is seen to round this output only as it stores it."""
        if self.simulated is None or isinstance(run := self._run, str) or run.on_bits:
            return False
        wide = run.outputs[output.spec.name].double()
        counted = compared & wide.isfinite()
        wide = wide.masked_fill(~counted, 0)
        error = (self.simulated.outputs[output.spec.name].double() - wide).abs_().masked_fill_(~counted, 0)
        allowed = spacing(wide, output.expected.dtype) / 2 + 4 * FP32_WORK * scale_of(wide, counted)
        return not (error > allowed).any()
