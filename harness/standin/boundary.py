"""Where a user's own call enters the stand-in: faults leave as exceptions and warnings of the user's line."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from harness.core import accepted
from harness.core.ambient import Ambient
from harness.core.config import RunConfig, resolve_config, session_config
from harness.core.finding import CaseError, Finding, errors_first
from harness.core.source import caller_place, is_users
from harness.core.versions import version_of

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
FindingsCallback = Callable[[Sequence[Finding]], None]

_SHOWN: dict[Any, Any] = {}  # With it, Python shows the warning of a call in a loop once.
_CALLBACKS = Ambient[tuple[FindingsCallback, ...]](())
# It is called with the platform just before each direct call is launched, and may stop that by raising.
AT_LAUNCH = Ambient[Callable[[str], None]](lambda platform: None)


class KernelWarning(UserWarning):
    """A finding of a direct call that is only a warning."""


class BadCall(TypeError):
    """The arguments do not meet the parameters, which upstream reports as a TypeError."""


class BadTensor(ValueError):
    """A tensor cannot be sent to a card, which upstream reports as a ValueError."""


def on_findings(callback: FindingsCallback, *, all_threads: bool = False) -> AbstractContextManager[None]:
    """After each call, `callback` gets the findings that were raised or shown, even those that the caller catches."""
    return _CALLBACKS.using((*_CALLBACKS.get(), callback), all_threads=all_threads)


def _record(findings: Sequence[Finding]) -> None:
    for callback in _CALLBACKS.get():
        callback(findings)


def entry_point(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """The user's faults lose the part of their traceback that is ours. Our own faults keep it."""

    @wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        __tracebackhide__ = True
        try:
            return function(*args, **kwargs)
        except (CaseError, BadCall, BadTensor) as error:
            if isinstance(error, CaseError):
                error.findings = accepted.left_to_report(error.findings, session_config().strict_findings)
                _record(error.findings)
            raise error.with_traceback(None) from None

    return call


def refusal(code: str, problem: str, cure: str = "") -> CaseError:
    return CaseError([Finding(code, "error", problem, *caller_place(), cure=cure)])


def warn(finding: Finding) -> None:
    """The warning is at the user's call, or at the finding's own line once that call is over."""
    file, line = caller_place()
    if not (file and is_users(file)) and finding.file:
        file, line = finding.file, finding.line
    warnings.warn_explicit(str(finding), KernelWarning, file or "<unknown>", line or 0, registry=_SHOWN)


def deliver(findings: Iterable[Finding], config: RunConfig) -> None:
    """Raise if the findings would fail a case; otherwise each is a Python warning."""
    findings = errors_first(findings)
    left = accepted.sift(finding for finding in findings if not finding.stops)
    fails = any(finding.severity == "error" or config.strict_findings for finding in left)
    if fails or any(finding.stops for finding in findings):
        raise CaseError(findings)
    _record(left)
    for finding in left:
        warn(finding)


def require_in_version(name: str, parameter: str | None = None, config: RunConfig | None = None) -> None:
    """Raise if this run's version of PyPTO lacks a function or its parameter, unless that is accepted."""
    resolved = resolve_config(config)
    if fault := version_of(resolved.pypto_version).refusal(name, parameter):
        deliver([fault.at(*caller_place())], resolved)


@contextmanager
def counting_launches() -> Iterator[Counter[str]]:
    """Counts the direct calls of every thread, by platform."""
    counts = Counter[str]()
    with AT_LAUNCH.using(lambda platform: counts.update([platform]), all_threads=True):
        yield counts
