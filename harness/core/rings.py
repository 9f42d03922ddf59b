"""Sizes of the task runtime's rings. For each ring the case's value beats the variable, which beats the default."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from harness.core.finding import Finding
from harness.core.versions import version_of

RING_COUNT = 4
RingSetting = int | Sequence[int] | None


class RingSettings(Protocol):
    """The part of a `RunConfig` that sizes the rings."""

    runtime: str | None
    pypto_version: str | None
    ring_task_window: RingSetting
    ring_heap: RingSetting
    ring_dep_pool: RingSetting


@dataclass(frozen=True)
class _Rule:
    default: int
    wording: str
    holds: Callable[[int], bool]


RING_RULES = {
    "ring_task_window": _Rule(16384, "a power of two from 4 to 2**30", lambda n: 4 <= n <= 2**30 and not n & (n - 1)),
    "ring_heap": _Rule(256 * 2**20, "a number of bytes, 1024 or more", lambda n: n >= 1024),
    "ring_dep_pool": _Rule(16384, "a number from 4 to 2**31 - 1", lambda n: 4 <= n < 2**31),
}
RING_VARIABLES = {key: f"PTO2_{key.upper()}" for key in RING_RULES}


@dataclass(frozen=True)
class RingSizes:
    """One size for each of the four rings. `host_build_graph` has one ring: its size is repeated."""

    task_window: tuple[int, ...]
    heap: tuple[int, ...]
    dep_pool: tuple[int, ...]
    findings: tuple[Finding, ...]  # Warnings about variables that were ignored.
    has_fixed_queues: bool  # Whether the ready queues of `host_build_graph` are known to have one size.


def per_ring(key: str, setting: object) -> tuple[int, ...]:
    """A setting as four checked sizes, with 0 where it leaves a ring unset. Raises ValueError."""
    if setting is None:
        return (0,) * RING_COUNT
    sizes: tuple[Any, ...] = tuple(setting) if isinstance(setting, list | tuple) else (setting,) * RING_COUNT
    if len(sizes) != RING_COUNT:
        raise ValueError(f"{key} takes one size for all rings or {RING_COUNT} sizes, not {len(sizes)}")
    rule = RING_RULES[key]
    for size in sizes:
        if type(size) is not int or not (size == 0 or rule.holds(size)):
            raise ValueError(f"{key} must be {rule.wording}, not {size!r}")
    return sizes


def overlay_rings(key: str, below: RingSetting, above: RingSetting) -> RingSetting:
    """`above`, with the rings that it leaves unset taken from `below`."""
    if not below or not above:
        return above or below
    return [high or low for low, high in zip(per_ring(key, below), per_ring(key, above), strict=True)]


def _from_variable(key: str, text: str, one_ring: bool) -> tuple[int, ...]:
    parts = [part.strip() for part in text.split(",")]
    if one_ring and len(parts) > 1:
        raise ValueError("host_build_graph has one ring and takes no list")
    if not all(re.fullmatch("[0-9]+", part) for part in parts):
        raise ValueError("sizes are plain decimal numbers")
    return per_ring(key, [int(part) for part in parts] if len(parts) > 1 else int(parts[0]))


def resolve_rings(config: RingSettings) -> RingSizes:
    one_ring = config.runtime == "host_build_graph"
    version = version_of(config.pypto_version)
    resolved, findings = [], []
    for key, rule in RING_RULES.items():
        variable, ambient = RING_VARIABLES[key], per_ring(key, None)
        text, setting = os.environ.get(variable), getattr(config, key)
        if not text and setting is None:
            resolved.append((rule.default,) * RING_COUNT)
            continue
        if text and version.does("no-ring-variables"):
            problem, cure = f"{variable}={text} is ignored", f"Set `{key}`. {version.note('no-ring-variables')}"
            findings.append(Finding("ring.variable-ignored", "warning", problem, cure=cure))
        elif text:
            try:
                ambient = _from_variable(key, text, one_ring)
            except ValueError as error:
                findings.append(Finding("ring.variable-ignored", "warning", f"{variable}={text} is ignored: {error}"))
        own = per_ring(key, setting)
        sizes = tuple(first or second or rule.default for first, second in zip(own, ambient, strict=True))
        resolved.append(sizes[:1] * RING_COUNT if one_ring else sizes)
    task_window, heap, dep_pool = resolved
    return RingSizes(task_window, heap, dep_pool, tuple(findings), not version.does("sized ready queues"))
