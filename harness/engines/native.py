"""The native engine: any Python callable, on a torch device, in the worker process."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from harness.core.engine import Execution, Purpose, Undefined
from harness.core.finding import CaseError, Finding
from harness.core.ranges import show_ranges
from harness.core.source import Place, definition_place, signature_of
from harness.devices.pool import lease, pack, start_worker
from harness.engines.binding import Spec, names_out_of_order

if TYPE_CHECKING:
    import torch

    from harness.core.config import RunConfig
    from harness.core.specs import ScalarSpec, TensorSpec
    from harness.devices.launch import LaunchResult, NativeLaunch
    from harness.devices.torch_device import LaunchTimes


class NativeEngine:
    def compile(
        self, program: Any, tensors: Sequence[TensorSpec], scalars: Sequence[ScalarSpec], config: RunConfig
    ) -> NativeProgram:
        place = _place_of(program)
        warnings = _check_signature(program, [*tensors, *scalars], place)
        if not config.codegen_only:
            start_worker()
        return NativeProgram(program, tensors, scalars, config, place, warnings)


def _place_of(program: object) -> Place:
    while isinstance(program, functools.partial):
        program = program.func
    place = definition_place(program)
    return place if place[0] else definition_place(type(program).__call__)


def _check_signature(program: Callable[..., object], specs: list[Spec], place: Place) -> list[Finding]:
    """Raises `CaseError` if the specs are too many or too few. Gives the warnings."""
    try:
        signature = signature_of(program, follow_wrapped=False)
    except (TypeError, ValueError):  # A built-in may have none. A wrong call then fails in the worker.
        return []
    try:
        bound = signature.bind(*specs).arguments
    except TypeError as error:
        names = [spec.name for spec in specs]
        why = _odd_names(signature, names) or error
        message = f"the callable takes {signature}, and the case passes ({', '.join(names)}): {why}"
        raise CaseError([Finding("signature.callable", "error", message, *place)]) from None
    return list(names_out_of_order("the callable's parameters", bound))


def _odd_names(signature: inspect.Signature, names: list[str]) -> str | None:
    """By position it is always the last that is missing or too many. The names may show which really is."""
    needed = [name for name, each in signature.parameters.items() if each.default is each.empty]
    if set(names) < set(needed):
        return "it has no spec for " + ", ".join(repr(name) for name in needed if name not in names)
    if set(signature.parameters) < set(names):
        return "there is no parameter for " + ", ".join(repr(x) for x in names if x not in signature.parameters)
    return None


@dataclass(frozen=True)
class NativeProgram:
    function: Callable[..., object]
    specs: Sequence[TensorSpec]
    scalars: Sequence[ScalarSpec]
    config: RunConfig
    place: Place
    findings: Sequence[Finding] = ()

    def execute(self, tensors: Mapping[str, torch.Tensor], purpose: Purpose = "test") -> Execution:
        with self._blaming_function(), pack(self._launch(tensors).check) as job, lease(self.config) as held:
            outcome: LaunchResult = held.run(job, timeout=self.config.case_timeout, worker_key="native")
            if outcome.stray_writes:  # It may have written further than the guards reach.
                held.replace_worker()
        names = {*outcome.unwritten, *outcome.from_poison, *outcome.from_guards}
        undefined = {name: self._undefined(name, outcome) for name in names}
        findings = list(self._stray_writes(outcome))
        return Execution(outcome.outputs, str(held.device), findings, undefined, changed=outcome.changed)

    def time_launches(self, tensors: Mapping[str, torch.Tensor], *, rounds: int, warmup: int) -> LaunchTimes:
        """Time the callable under one lease, with one copy of the inputs. The timeout applies to each launch."""
        timed = functools.partial(self._launch(tensors).time, rounds=rounds, warmup=warmup)
        with self._blaming_function(), pack(timed) as job, lease(self.config) as held:
            return held.run(job, timeout=self.config.case_timeout, worker_key="native")

    def _launch(self, tensors: Mapping[str, torch.Tensor]) -> NativeLaunch:
        from harness.devices.launch import Argument, NativeLaunch

        arguments = []
        for spec in self.specs:
            tensor = tensors[spec.name]
            initial = None if spec.is_output and spec.init_value is None else tensor
            arguments.append(Argument(spec.name, tuple(tensor.shape), tensor.dtype, initial, spec.is_output))
        return NativeLaunch(self.function, arguments, [spec.value for spec in self.scalars])

    @contextmanager
    def _blaming_function(self) -> Iterator[None]:
        """A fault with no line of the user's on its stack, as a GPU's is, points at the callable."""
        try:
            yield
        except CaseError as error:
            file, line = self.place
            placed = (f if f.file else replace(f, file=file, line=line) for f in error.findings)
            raise CaseError(placed, error.device) from None

    def _stray_writes(self, outcome: LaunchResult) -> Iterator[Finding]:
        for spec in self.specs:
            for count, first, last in outcome.stray_writes.get(spec.name, ()):
                side = "before the start" if first < 0 else "past the end"
                where = f"index {first}" if first == last else f"indices {first} to {last}"
                message = f"{count} element(s) written {side} of {spec.name} {list(spec.shape)}, at flat {where}"
                yield Finding("out-of-bounds.stray-write", "error", message, *self.place)

    def _undefined(self, name: str, outcome: LaunchResult) -> Undefined:
        never = "were never written"
        if outcome.returned_tensor and name in outcome.unwritten and outcome.unwritten[name].all():
            never += " (what the callable returns is ignored: it must write its outputs in place)"
        stale = "come from reading an output before writing it (an output with no init_value starts undefined)"
        table: list[tuple[str, dict[str, torch.Tensor], str]] = [
            ("unwritten.output", outcome.unwritten, never),
            ("uninitialized.output-read", outcome.from_poison, stale),
            ("out-of-bounds.stray-read", outcome.from_guards, "come from reading outside a tensor"),
        ]
        causes = [(code, masks[name], words) for code, masks, words in table if name in masks]

        def explain(compared: torch.Tensor) -> list[Finding]:
            return [
                Finding(
                    code,
                    "error",
                    f"{name}: {count} of {mask.numel()} elements {words}: {show_ranges(part.numpy())}",
                    *self.place,
                )
                for code, mask, words in causes
                if (count := int((part := mask & compared).sum()))
            ]

        return Undefined(functools.reduce(lambda a, b: a | b, (mask for _, mask, _ in causes)), explain)
