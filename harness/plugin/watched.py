"""The runner behind the `test_runner` fixture. It tells the plugin of each case, and notes who reads a result."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from harness.case_run import CaseRun
from harness.core.case import PTOTestCase, RunResult
from harness.core.config import RunConfig
from harness.plugin.case_log import CaseLog
from harness.plugin.devices import memory_turn
from harness.plugin.observing import OBSERVERS
from harness.plugin.placement import placement
from harness.plugin.private import skip_at_test
from harness.runner import TestRunner
from harness.session.goldens import GoldenCache

if TYPE_CHECKING:
    import torch

    from harness.verdict import Reference


class WatchedResult(RunResult):
    on_read: Callable[[], None] | None = None

    def __getattribute__(self, name: str) -> Any:
        if name in ("passed", "error", "findings") and self.on_read:
            self.on_read()
        return super().__getattribute__(name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"on_read": None}


class WatchedRunner(TestRunner):
    def __init__(self, config: RunConfig, log: CaseLog) -> None:
        super().__init__(config)
        self._log = log
        self._held = ExitStack()

    def run(self, test_case: PTOTestCase) -> RunResult:
        with ExitStack() as self._held:
            item, index = self._log.item, self._log.count
            run = self.run_case(test_case, placement(item).platforms)
            if run.misplaced:
                skip_at_test(f"{run.misplaced}: see --platform")
            if run.result.passed and run.verdict:
                run = item.config.hook.pytest_harness_rerun(item=item, run=run, index=index) or run
            item.config.hook.pytest_harness_case(item=item, run=run, index=index)
            on_read = self._log.add(run)
            result = WatchedResult(**vars(run.result))
            result.on_read = on_read
            return result

    def phase_started(self, run: CaseRun, phase: str) -> None:
        item = self._log.item
        item.config.hook.pytest_harness_phase(item=item, run=run, phase=phase)

    def make_inputs(self, run: CaseRun) -> dict[str, torch.Tensor]:
        item = self._log.item
        self._held.enter_context(memory_turn(item.config, run.tensors))
        supplied = item.config.hook.pytest_harness_inputs(item=item, run=run, index=self._log.count)
        return supplied or super().make_inputs(run)

    def make_reference(self, run: CaseRun, golden: Callable[..., object]) -> Reference:
        compute = partial(super().make_reference, run, golden)
        cache = self._log.item.config.stash[OBSERVERS].find(GoldenCache)
        return cache.reference(run, golden, compute) if cache else compute()
