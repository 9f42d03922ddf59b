"""Times a case that has passed."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from harness.core.platforms import is_card
from harness.devices import find_devices
from harness.report.baseline import Timing

if TYPE_CHECKING:
    from harness.core.result import CaseRun

CARD_WARMUP, CARD_ROUNDS = 5, 30
HOST_ROUNDS = 10  # At most.


def time_case(run: CaseRun, key: str, cpu: str, budget: float) -> Timing:
    """`cpu` names this host's processor. On it, rounds are cut to what fits in `budget` seconds, or to one."""
    assert run.compiled and run.execution and run.inputs is not None
    config = run.config
    card = is_card(config.platform, config.engine)
    fitting = max(1, min(HOST_ROUNDS, int(budget / run.result.timings["execute"])))
    if time_launches := getattr(run.compiled, "time_launches", None):
        if not card:  # The checked launch may have waited for the worker process to start, so ask again.
            once = time_launches(run.inputs, rounds=1, warmup=0).seconds[0]
            fitting = max(1, min(HOST_ROUNDS, int(budget / max(once, 1e-9))))
        launches = time_launches(run.inputs, rounds=CARD_ROUNDS if card else fitting, warmup=CARD_WARMUP if card else 0)
        return Timing(key, launches.device.name if card else cpu, launches.clock, launches.seconds)

    # Each execution takes its own lease. The checked one was the warm-up.
    by_host, by_device = [], []
    for _ in range(fitting):
        started = time.perf_counter()
        device_time = run.compiled.execute(run.inputs).device_time
        by_host.append(time.perf_counter() - started)
        by_device += [] if device_time is None else [device_time]
    if not card:
        return Timing(key, cpu, "simulator", by_host)
    models = " or ".join(sorted({device.name for device in find_devices(config.platform, config.device_ids)}))
    return Timing(key, models, "device", by_device) if by_device else Timing(key, models, "host", by_host)
