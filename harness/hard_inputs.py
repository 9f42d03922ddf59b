"""Reruns a passing case on hard variants of its inputs. `randn` gives values near 1, which hide most numerical bugs."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from harness.case_run import CaseRun
from harness.core.config import RunConfig
from harness.core.dtypes import DataType
from harness.core.finding import Finding, errors_first
from harness.core.inputs import same_bits
from harness.core.source import definition_place
from harness.core.specs import TensorSpec
from harness.verdict.memory import within_free_memory

_FLOATS = (DataType.FP64, DataType.FP32, DataType.BF16, DataType.FP16, DataType.FP8E4M3FN, DataType.FP8E5M2)
# An element this large stands for infinity, as in an additive mask.
_SENTINEL = 1e20
# How far a variant goes. 128 is past where exp overflows FP32 (88), and the square of twice that overflows FP16.
# The mild one is for a golden that does not stay finite on the strong one.
STRONG, MILD = 128.0, 8.0
_LARGEST_EPSILON = 1e-4
_SAMPLE = 4096  # Elements.
_PLAINLY = 0.01  # Of an output's norm.
_RULE_OUT = "If the kernel is not meant to take such values, give the spec a `value_range`, or `vary=False`"


def _power_of_two(factor: float) -> float:
    """The power of two nearest to `factor`. Scaling by it changes no digit of an input."""
    return 2.0 ** round(math.log2(factor))


def _zero_rows(x: Tensor, size: float, far: float) -> Tensor:
    """Every eighth row, as a kernel may read only some of them. A single row is left alone, or nothing would remain."""
    if x.ndim < 2 or x.numel() == x.shape[-1]:
        return x
    rows = x.flatten(0, -2).clone()
    rows[::8] = 0
    return rows.view(x.shape)


def _one_outlier(x: Tensor, size: float, far: float) -> Tensor:
    flat = x.flatten().clone()
    flat[flat.abs().argmax()] = 8 * far * size
    return flat.view(x.shape)


# Each takes the values, their typical size, and how far to go.
VARIANTS: dict[str, Callable[[Tensor, float, float], Tensor]] = {
    "tiny": lambda x, size, far: x / _power_of_two(32 * far * max(size, 1 / 16)),
    "huge": lambda x, size, far: x * _power_of_two(far / min(size, 1)),
    "offset": lambda x, size, far: x + far * max(size, 1),
    "all negative": lambda x, size, far: -x.abs() - far * max(size, 1),
    "a zero row": _zero_rows,
    "ties": lambda x, size, far: (x / size).round() * size,
    "one outlier": _one_outlier,
}


def variable(specs: Sequence[TensorSpec], inputs: Mapping[str, Tensor]) -> list[TensorSpec]:
    """The float tensors that hold data.

    One with only one or two values is a setting or a mask, unless it has a range.
    """
    floats = [spec for spec in specs if spec.vary and spec.dtype in _FLOATS and spec.init_value is not None]
    return [spec for spec in floats if _count_values(inputs[spec.name]) > (0 if spec.value_range else 2)]


def _widened(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A tensor's values in FP32 or more, and which are data. NaN and extreme values mark padding and masks."""
    wide = tensor if tensor.dtype is torch.float64 else tensor.float()
    return wide, wide.abs() < min(_SENTINEL, torch.finfo(tensor.dtype).max)


def _count_values(tensor: Tensor) -> int:
    """How many different values the tensor has, up to three, apart from padding and masks."""
    if tensor.numel() > _SAMPLE and _count_values(tensor.reshape(-1)[:_SAMPLE]) == 3:
        return 3
    wide, is_data = _widened(tensor)
    rest, count = wide[is_data], 0
    while rest.numel() and count < 3:
        rest, count = rest[rest != rest[0]], count + 1
    return count


def vary(variant: str, spec: TensorSpec, tensor: Tensor, far: float) -> Tensor:
    """A new tensor, within the spec's range and its dtype's. Padding and masks stay as they are.

    With no range, a tensor whose values have one sign keeps that sign, as a variance or a log-probability must.
    """
    (own, is_data), limits = _widened(tensor), torch.finfo(tensor.dtype)
    data = own.where(is_data, 0)
    size = float(torch.linalg.vector_norm(data, dtype=torch.float64)) / math.sqrt(int(is_data.sum()))
    low, high = spec.value_range or (-math.inf, math.inf)
    sign = 0 if spec.value_range else int((data > 0).any()) - int((data < 0).any())
    varied = VARIANTS[variant](data * (sign or 1), size or 1.0, far) * (sign or 1)
    varied = varied.clamp(max(low, limits.min), min(high, limits.max))
    rounded = varied.to(tensor.dtype).double()  # Rounding can step over an end of the range.
    if sign:
        is_data = is_data & ((rounded * sign > 0) | ((rounded == 0) & (own == 0).any()))
    return rounded.where(is_data & (rounded >= low) & (rounded <= high), own.double()).to(tensor.dtype)


Rerun = Callable[[CaseRun, dict[str, Tensor]], CaseRun]  # `TestRunner.rerun`.


def is_news(finding: Finding, original: CaseRun) -> bool:
    """Whether a variant's finding is worth reporting.

    A `vacuous` one is not, as a variant may well give zeros or a constant. Nor is a warning that the case already has.
    """
    known = {(each.code, each.file, each.line) for each in original.result.findings}
    is_known = finding.severity == "warning" and (finding.code, finding.file, finding.line) in known
    return finding.kind != "vacuous" and not is_known


def judge_variant(rerun: Rerun, original: CaseRun, variant: str, inputs: dict[str, Tensor]) -> CaseRun | None:
    """The case on these inputs. None if its golden raises on them, or does not stay finite."""

    def attempt(config: RunConfig) -> CaseRun:
        run = rerun(replace(original, config=config), inputs)
        news = errors_first(finding for finding in run.result.findings if is_news(finding, original))
        run.variant, run.result.findings = variant, news
        news[:] = [replace(each, problem=f"on the hard input {variant}: {each.problem}") for each in news]
        if news and news[0].severity == "error":
            lines = [news[0].problem, *_changes(original, inputs)]
            news[0] = replace(news[0], problem="\n    ".join(lines), cure=f"{news[0].cure} {_RULE_OUT}".strip())
        run.conclude()
        return run

    run = attempt(original.config)
    if any(finding.kind == "golden" and finding.severity == "error" for finding in run.result.findings):
        return None
    if not run.result.passed and run.verdict:
        return next((again for again in map(attempt, _fairer_configs(original, run)) if again.result.passed), run)
    return run


def _changes(original: CaseRun, inputs: Mapping[str, Tensor]) -> Iterator[str]:
    def described(tensor: Tensor) -> str:
        wide, is_data = _widened(tensor)
        data = wide[is_data]
        zeros = f", with {count:,} zeros" if (count := int((data == 0).sum())) else ""
        return f"from {data.min():.3g} to {data.max():.3g}{zeros}"

    for name, own in (original.inputs or {}).items():
        if own.is_floating_point() and not same_bits(inputs[name], own):
            yield f"{name!r} has values {described(inputs[name])}, where the case has them {described(own)}"


def _fairer_configs(original: CaseRun, run: CaseRun) -> Iterator[RunConfig]:
    """A tolerance that the user set was chosen for the case's own inputs, so it does not fail a variant by itself.

    A tolerance of zero asks for equality, on any input.
    """
    config = original.config
    if config.rtol or config.atol:
        yield replace(config, rtol=None, atol=None)
    if config.atol and 0 < _output_size(original) < _output_size(run):
        yield replace(config, atol=config.atol * _output_size(run) / _output_size(original))


def _output_size(run: CaseRun) -> float:
    outputs = run.reference.expected.values() if run.reference else ()
    floats = [x.double().nan_to_num(0, 0, 0) for x in outputs if x.is_floating_point() and x.numel()]
    return max((float(x.square().mean().sqrt()) for x in floats), default=0.0)


def _golden_reads(original: CaseRun, spec: TensorSpec) -> bool:
    """A golden that does not read a tensor keeps its own copy, or was computed beforehand, and would miss a variant."""
    return spec.is_output or original.reference is None or original.reference.truth.reads(spec.name)


class VariantSearch:
    """Tries variants on one case, and notes in `original.hard_inputs` what became of each."""

    def __init__(
        self, rerun: Rerun, original: CaseRun, progress: Callable[[str], None], variants: Iterable[str] = VARIANTS
    ) -> None:
        self.rerun, self.variants = rerun, variants
        assert original.inputs is not None
        self.original, self.inputs, self.progress = original, original.inputs, progress
        self.specs = [spec for spec in variable(original.tensors, original.inputs) if _golden_reads(original, spec)]

    def runs(self) -> Iterator[CaseRun]:
        self.original.hard_inputs = fates = {}
        for variant in self.variants:
            self.progress(f"hard input {variant!r}")
            if not any(self._varied(variant, [spec], STRONG) for spec in self.specs):
                continue  # There is no row to zero, say, or the ranges allow no change.
            fates[variant] = False
            for run in self._runs_of(variant):
                fates[variant] = True
                yield run

    def first_failure(self, counts: Callable[[CaseRun], bool]) -> CaseRun | None:
        """The first run that `counts`, made ready to be reported in the case's place."""
        if found := next(filter(counts, self.runs()), None):
            found = self._with_unrepeatable_golden() or found
            found.hard_inputs = self.original.hard_inputs
            found.result.timings = self.original.result.timings | found.result.timings
        return found

    def _with_unrepeatable_golden(self) -> CaseRun | None:
        """A run that fails for its golden, if that now gives another result on the case's own inputs."""
        again, first = self.rerun(self.original, self.inputs), self.original.reference
        assert first
        if again.reference and all(same_bits(x, first.expected[name]) for name, x in again.reference.expected.items()):
            return None
        if again.result.passed:  # It differs only as a sum in another order does.
            return None
        problem = "the golden gives another result when it is called again, so it cannot judge hard inputs"
        cure = "Make its modules and its state inside the golden, or give the specs `vary=False`"
        place = definition_place(first.golden.function)
        again.result.findings = [Finding("golden.not-repeatable", "error", problem, *place, cure=cure)]
        again.conclude()
        return again

    def _runs_of(self, variant: str) -> Iterator[CaseRun]:
        """Varies all inputs at once. It varies each by itself if the golden cannot take that, or after a failure."""
        for far in (STRONG, MILD):
            together = self._judge(variant, self.specs, far)
            if together and together.result.passed:
                yield together
                break
            alone = filter(None, (self._judge(variant, [spec], far) for spec in self.specs if len(self.specs) > 1))
            if together:
                yield next((run for run in alone if not run.result.passed), together)
                break
            yield from alone

    def _varied(self, variant: str, specs: Sequence[TensorSpec], far: float) -> dict[str, Tensor]:
        """Only the tensors that the variant changes."""
        try:
            with within_free_memory(self.inputs.values()):
                varied = {spec.name: vary(variant, spec, self.inputs[spec.name], far) for spec in specs}
        except MemoryError:
            note = f"the hard input {variant!r} was left out, as it takes more memory than is free"
            self.original.result.notes += [note] * (note not in self.original.result.notes)
            return {}
        return {name: new for name, new in varied.items() if not same_bits(new, self.inputs[name])}

    def _judge(self, variant: str, specs: Sequence[TensorSpec], far: float) -> CaseRun | None:
        varied = self._varied(variant, specs, far)
        name = f"{variant!r} of {', '.join(map(repr, varied))}"
        return judge_variant(self.rerun, self.original, name, self.inputs | varied) if varied else None


def magnified(rerun: Rerun, run: CaseRun, progress: Callable[[str], None]) -> CaseRun:
    """For a case that passed with a difference of logic too small to show: its failure on a hard input, if it has one.

    A difference that was seen is tried on every variant. Where none was seen, another epsilon may still be lost in
    the noise of FP32, so it is tried on tiny inputs, and counts if it shows plainly there. Other failures on those
    inputs are left to `--hard-inputs`, as nobody has asked for them.
    """
    if not (run.result.passed and run.reference and run.config.rtol is None and run.config.atol is None):
        return run
    small = {each.values["output"] for each in run.result.findings if each.code == "mismatch.logic-small"}
    if not (small or _has_other_epsilons(run)):
        return run
    plain = {name for name, spec in run.reference.specs.items() if spec.compare is None}
    # Values that were computed beforehand would not follow the inputs.
    lineages = {name: run.reference.truth.lineage(name) for name in (small & plain if small else plain)}
    outputs = {name for name, lineage in lineages.items() if not lineage.is_precomputed}

    def shows(variant: CaseRun) -> bool:
        errors = (each for each in variant.result.findings if (each.code, each.severity) == ("mismatch.logic", "error"))
        wrong = outputs & {each.values["output"] for each in errors}
        return any(small or _is_plainly_wrong(variant, name) for name in wrong)

    started = time.perf_counter()
    search = VariantSearch(rerun, run, progress, VARIANTS if small else ["tiny"])
    failure = search.first_failure(shows) if outputs else None
    run.hard_inputs, run.result.timings["hard inputs"] = None, time.perf_counter() - started
    return failure if failure and failure.variant else run


def _has_other_epsilons(run: CaseRun) -> bool:
    """Whether kernel and golden differ in their tiny constants. A golden in NumPy shows none."""
    assert run.reference and run.execution
    if not run.execution.wide or run.reference.truth.is_large:
        return False
    kernels, goldens = (
        {f"{abs(x):.4g}" for x in constants if 0 < abs(x) <= _LARGEST_EPSILON}
        for constants in (run.execution.wide.constants, run.reference.truth.constants())
    )
    return kernels != goldens


def _is_plainly_wrong(run: CaseRun, name: str) -> bool:
    assert run.reference and run.execution
    expected, got = run.reference.expected[name].double(), run.execution.outputs[name].double()
    return bool((got - expected).nan_to_num(0, 0, 0).norm() > _PLAINLY * expected.nan_to_num(0, 0, 0).norm())
