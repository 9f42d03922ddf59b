"""The one table of options, which pytest and `pto-harness run` both declare, and the values of one run."""

from __future__ import annotations

import argparse
import configparser
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from harness import engines
from harness.core.config import (
    FULL_SWIMLANE,
    NO_SHORTCUTS_VARIABLE,
    Inherited,
    MemoryPlanner,
    OptimizationStrategy,
    RunConfig,
    is_on,
)
from harness.core.names import choose
from harness.core.platforms import (
    DEFAULT_PLATFORM,
    ENGINES,
    KNOWN_PLATFORM_IDS,
    RUNTIMES,
    SIM_PLATFORM_IDS,
    parse_platforms,
)
from harness.core.versions import VERSION_VARIABLE, VERSIONS


@dataclass(frozen=True)
class Option:
    help: str
    default: Any
    parsing: Mapping[str, Any]  # Keywords for argparse.
    field: str | None = None  # The field of `RunConfig` that takes its value as it is.
    # Whether `pto-harness run` takes it too: on any engine, or only where the script runs on our simulator.
    run: Literal["any", "simulator"] | None = None
    env: str | None = None  # An environment variable that gives the value if the command line does not.
    ini: str | None = None  # A key of pytest's ini file that gives it if neither does.

    @property
    def is_flag(self) -> bool:
        return "metavar" not in self.parsing

    def declaration(self) -> dict[str, Any]:
        """The keywords of `add_argument`. An absent option parses as None, and `Options` supplies its default."""
        shown = "" if self.is_flag or self.default is None else f" ({self.default})"
        return {**self.parsing, "default": None, "help": self.help + shown}


def _flag(text: str, **more: Any) -> Option:
    return Option(text, False, {"action": "store_true"}, **more)


def _value(metavar: str, default: object, text: str, **more: Any) -> Option:
    ours = {name: more.pop(name) for name in ("field", "run", "env", "ini") if name in more}
    return Option(text, default, {"metavar": metavar, **more}, **ours)


OPTIONS = {
    "platform": _value("LIST", DEFAULT_PLATFORM, f"comma list of {', '.join(KNOWN_PLATFORM_IDS)}", run="simulator"),
    "engine": _value("NAME", "auto", f"what runs PyPTO programs: {', '.join(ENGINES)}", field="engine", run="any"),
    "device": _value("IDS", None, "cards to use, such as 0, 4-7 or 0,2-4 (all that are found)"),
    "runtime": _value(
        "NAME", None, f"{' or '.join(RUNTIMES)} (the test's marker, else the first)", field="runtime", run="simulator"
    ),
    "pypto-version": _value(
        "YYYY-MM",
        None,
        f"whose rules and meanings apply: {' or '.join(VERSIONS)} (the installed toolchain's, else the newest)",
        field="pypto_version",
        run="any",
        env=VERSION_VARIABLE,
        ini="pypto_version",
    ),
    "manual": _value("WHICH", "exclude", "exclude, include or only: tests marked manual"),
    "seed": _value("N", 0, "changes every random input", type=int, field="seed", run="any"),
    "case-timeout": _value(
        "SECONDS", 600.0, "limit on one compile or execution", type=float, field="case_timeout", run="simulator"
    ),
    "codegen-only": _flag("compile each case, and neither run nor compare it", field="codegen_only"),
    "no-simulate": _flag("on the real toolchain, do not simulate each program as well", run="any"),
    "strict-findings": _flag("a warning fails its case", field="strict_findings", run="simulator"),
    "deterministic": _flag(
        "fail if an output depends on the order of atomic adds", field="deterministic", run="simulator"
    ),
    "no-shortcuts": _flag(
        "simulate each statement by itself and in order, which is slower",
        field="no_shortcuts",
        run="simulator",
        env=NO_SHORTCUTS_VARIABLE,
    ),
    "accepted": _value("FILE", None, "the list of accepted findings (the nearest pto-accepted.toml)", run="any"),
    "findings-json": _value("FILE", None, "write every finding to this file, as JSON", run="any"),
    "no-annotations": _flag("under GitHub Actions, write no annotations and no summary of the job", run="any"),
    "changed": _flag("run only the tests whose code, files or settings have changed since they last passed"),
    "cache-goldens": _flag("keep the goldens' results on disk, and use them while their inputs and code are the same"),
    "golden-cache-cap": _value("MIB", 4096, "most that those results may take", type=int),
    "golden-cache-dir": _value("DIR", None, "where to keep them (.pto-cache/goldens)"),
    "scripts": _flag("run each script that has a main block as a test, with the ini file's script_args"),
    "min-compared": _value("N", 0, "fail a run that compares fewer cases than this", type=int),
    "replay-dir": _value("DIR", ".pto-replay", "where failures save their bundles"),
    "replay-cap": _value("MIB", 2048, "most that the bundles may take; 0 saves none", type=int),
    "replay-from": _value("BUNDLE", None, argparse.SUPPRESS),
    "kernel-bench": _flag("time each case that passes, through pytest-benchmark"),
    "baseline": _value("FILE", ".benchmarks/baseline.json", "earlier timings, for --kernel-bench"),
    "slowdown": _value("PERCENT", None, "report a case this much slower (10 on a device's clock, else 50)", type=float),
    "fail-on-slowdown": _flag("a slowdown fails the run"),
    "update-baseline": _flag("accept this run's timings and costs as the baseline"),
    "kernel-cov": _flag("measure line and branch coverage of kernel source", run="simulator"),
    "kernel-cov-report": _value("PATH", None, "write that coverage to this file, as LCOV"),
    "kernel-cov-fail-under": _value("PERCENT", None, "fail below this share of lines or of branches", type=float),
    "mutate": _flag("make small faults in the kernels, and list those that no case notices"),
    "mutate-fail-under": _value("PERCENT", None, "fail below this share of mutants killed", type=float),
    "kernel-cost": _flag("estimate each test's time on a card, with hints and counts", run="simulator"),
    "cost-baseline": _value("FILE", None, "keep those estimates in this file, and report each that rises"),
    "cost-margin": _value("PERCENT", 10.0, "report a rise only if it is more than this", type=float),
    "fail-on-cost-rise": _flag("such a rise fails the run"),
    "kernel-trace": _value("DIR", None, "write each test's schedule to this folder, for Perfetto", run="simulator"),
    "hard-inputs": _flag("rerun each case that passes on hard variants of its float inputs: tiny, huge, ties ..."),
    "against": _value("REV", None, "also run each case on the kernels of this git revision, and say where they part"),
    "probe": _value(
        "FILE:LINE",
        None,
        "show what that line of a kernel computes, or with FILE:NAME that variable; add ' if CONDITION'",
        action="append",
        run="simulator",
    ),
    "probe-limit": _value("N", 4, "values that each probe shows for each test", type=int, run="simulator"),
    "probe-save": _value("DIR", None, "save those values in this folder, as safetensors", run="simulator"),
    # Upstream's.
    "strategy": _value("NAME", "Default", "pass strategy"),
    "precompile-workers": _value("N", None, "without effect: each case is compiled by its own test", type=int),
    "execute-workers": _value("N", 0, "without effect: -n says how many cases run at once", type=int),
    "strict-case-discovery": _flag("without effect: a case need not be known before its test runs"),
    "memory-planner": _value("NAME", "default", "default, pypto, dsa-rp or ptoas"),
}
OF_TOOLCHAIN = {  # Only the real toolchain obeys these.
    "analyze-auto-scopes-for-deps": _flag(
        "pypto engine: derive dependencies while compiling", field="analyze_auto_scopes_for_deps"
    ),
    "save-kernels": _flag("pypto engine: keep the generated code", field="save_kernels"),
    "kernels-dir": _value("DIR", None, "pypto engine: where to keep it", field="save_kernels_dir"),
    "dump-passes": _flag("pypto engine: write the IR after each pass", field="dump_passes"),
    "enable-chip-swimlane": _flag("pypto engine: trace tasks, at the full level"),
    "chip-swimlane-level": _value("N", None, "pypto engine: trace tasks, at this level", type=int, choices=range(5)),
    "dump-args": _value(
        "N", 0, "pypto engine: dump task arguments", type=int, nargs="?", const=1, field="enable_dump_args"
    ),
    "enable-pmu": _value(
        "N", 0, "pypto engine: read the cores' counters", type=int, nargs="?", const=2, field="enable_pmu"
    ),
    "enable-dep-gen": _flag("pypto engine: write the task graph", field="enable_dep_gen"),
    "enable-scope-stats": _flag("pypto engine: record how full the rings get", field="enable_scope_stats"),
}
OPTIONS |= OF_TOOLCHAIN
_PLANNERS = {"default": None} | {planner.name.lower().replace("_", "-"): planner for planner in MemoryPlanner}


# The files that pytest takes its settings from, in its order, and the section of each.
_INI_SECTIONS = {"pytest.toml": "pytest", ".pytest.toml": "pytest", "pytest.ini": "pytest", ".pytest.ini": "pytest"}
_INI_SECTIONS |= {"pyproject.toml": "tool.pytest", "tox.ini": "pytest", "setup.cfg": "tool:pytest"}


def read_ini(folder: Path) -> Mapping[str, str]:
    """pytest's settings for `folder`, for a command that does not start pytest. Raises ValueError."""
    import tomli

    for path in filter(Path.is_file, (up / name for up in [folder, *folder.parents] for name in _INI_SECTIONS)):
        try:
            if path.suffix == ".toml":
                table: Any = tomli.loads(path.read_text("utf-8-sig"))
            else:
                (sections := configparser.RawConfigParser()).read(path, "utf-8-sig")
                table = dict(sections)
        except (ValueError, configparser.Error) as error:
            raise ValueError(f"{path}: {error}") from None
        for key in _INI_SECTIONS[path.name].split("."):
            table = table.get(key, {})
        if table or "pytest" in path.stem:
            return {key: str(value) for key, value in table.get("ini_options", table).items()}
    return {}


@dataclass(frozen=True)
class Options:
    """The options of one run. `options["seed"]` is the value that was given, or else the default."""

    given: Mapping[str, Any]  # Fit for JSON.
    folder: Path  # Where the command was typed. Relative paths start here.
    root: Path  # The project's folder. Files are named from here, so that workers on other hosts name them alike.

    @classmethod
    def read(cls, parsed: Mapping[str, Any], ini: Mapping[str, str], folder: Path, root: Path) -> Options:
        """Take each option from the command line, else from the environment, else from the ini file."""
        given = {}
        for name, option in OPTIONS.items():
            text = (os.environ.get(option.env or "") or ini.get(option.ini or "") or "").strip()
            if parsed.get(name) is not None:
                given[name] = parsed[name]
            elif text and option.is_flag:
                given[name] = is_on(text)
            elif text:
                given[name] = option.parsing.get("type", str)(text)
        return cls(given, folder, root)

    def __getitem__(self, name: str) -> Any:
        return self.given.get(name, OPTIONS[name].default)

    def path(self, name: str) -> Path | None:
        return self.folder / self[name] if self[name] else None

    def changed(self, values: Mapping[str, Any]) -> Options:
        """A copy with these values in place of the given ones. None stands for an option that is not given."""
        merged = {**self.given, **values}
        return replace(self, given={name: value for name, value in merged.items() if value is not None})

    def words(self, prefix: str = "--") -> list[str]:
        """The command line that gives these options."""
        words = []
        for name, value in self.given.items():
            if OPTIONS[name].is_flag:
                words += [f"{prefix}{name}"] if value else []
            else:
                words += [f"{prefix}{name}={each}" for each in (value if isinstance(value, list) else [value])]
        return words

    def shown(self, path: str | Path) -> str:
        """A path from the working folder if it lies there, so that a command also works in another checkout."""
        return str(Path(path).relative_to(self.folder) if Path(path).is_relative_to(self.folder) else path)

    def platforms(self) -> tuple[str, ...]:
        """The platforms that were asked for. Raises ValueError."""
        platforms = parse_platforms(self["platform"])
        return ("cpu",) if self["engine"] == "native" and platforms == (DEFAULT_PLATFORM,) else platforms

    def engines(self) -> dict[str, str]:
        """The engine of each platform on offer. A list of only simulators also offers the CPU. Raises ValueError."""
        platforms = self.platforms()
        offered = (*platforms, "cpu") if set(platforms) <= set(SIM_PLATFORM_IDS) else platforms
        return {platform: engines.choose_engine(self["engine"], platform) for platform in offered}

    def run_config(self, platform: str) -> RunConfig:
        """Raises ValueError for a value that is not valid."""
        device_ids = None
        if self["device"] is not None:
            from harness.devices.discovery import parse_device_ids

            device_ids = parse_device_ids(self["device"])
        swimlane = self["chip-swimlane-level"]
        return RunConfig(
            platform=Inherited(platform),
            device_id=device_ids[0] if device_ids else 0,
            device_ids=device_ids,
            simulate=not self["no-simulate"],
            strategy=OptimizationStrategy[choose("strategy", self["strategy"], OptimizationStrategy.__members__)],
            memory_planner=_PLANNERS[choose("memory planner", self["memory-planner"], _PLANNERS)],
            enable_chip_swimlane=FULL_SWIMLANE * self["enable-chip-swimlane"] if swimlane is None else swimlane,
            **{option.field: self[name] for name, option in OPTIONS.items() if option.field},
        )
