"""`pto-harness doctor`: the engines, devices and tools of this host, and what to do about each that is missing."""

from __future__ import annotations

import argparse
import importlib.util
import os
import shutil
import textwrap
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from harness import engines
from harness.cli import CommandError, refusing
from harness.core.config import RunConfig, resolve_config
from harness.core.finding import CaseError
from harness.core.names import choose
from harness.core.platforms import ALL_PLATFORM_IDS, arch_of
from harness.core.versions import installed_version
from harness.devices import pool
from harness.devices.discovery import NOUNS, Device, DeviceError, discover, find_devices, parse_device_ids
from harness.engines.toolchain import installation
from harness.session.nightly import HOW_TO_GET, find_allure

if TYPE_CHECKING:
    from harness.conformance.probes import OpProbe

_OF_CONFORMANCE = ("platform", "device", "only", "out", "codegen_only")


class Diagnosis(NamedTuple):
    state: str  # "ok", "busy", "changed", "missing" or "failed".
    name: str
    words: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-probe", action="store_true", help="list the devices without opening them")
    group = parser.add_argument_group("the simulator against a card")
    group.add_argument("--conformance", action="store_true", help="run small kernels on both, and tabulate differences")
    group.add_argument("--platform", help=", ".join(ALL_PLATFORM_IDS))
    group.add_argument("--device", metavar="IDS", help="the cards that it may use, such as 0 or 4-7")
    group.add_argument("--only", action="append", metavar="TEXT", help="just the probes with this in their names")
    group.add_argument("--out", type=Path, metavar="FILE", help="default: conformance-PLATFORM.md")
    group.add_argument("--codegen-only", action="store_true", help="compile the probes, and run none")


def run(args: argparse.Namespace) -> int:
    """Fails only for what is there and broken: most hosts lack most of this, and need none of it."""
    if args.conformance:
        return _conformance(args)
    if stray := [name for name in _OF_CONFORMANCE if getattr(args, name)]:
        raise CommandError(f"--{stray[0].replace('_', '-')} goes with --conformance")
    failed = False
    for title, rows in (("Engines", _engines()), ("Devices", _devices(not args.no_probe)), ("Tools", _tools())):
        print(title)
        for state, name, words in rows:
            failed |= state == "failed"
            print(f"  {state:8}{name:14}{textwrap.indent(words, ' ' * 24).lstrip()}", flush=True)
    return int(failed)


def _version(distribution: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=distribution)), None)


def _found(name: str, found: str | None, cure: str) -> Diagnosis:
    return Diagnosis("ok", name, found) if found else Diagnosis("missing", name, cure)


def _engines() -> Iterator[Diagnosis]:
    yield Diagnosis("ok", "embedded", "simulates a2a3 and a5, and needs nothing else")
    if not engines.uses_standin("auto"):
        yield _real_toolchain()
    else:
        cure = "Needed for PyPTO programs on a card. Build PyPTO from https://github.com/hw-native-sys/pypto."
        if _version("pypto"):
            cure += "\nThe `pypto` installed here has no pypto.language: the one on PyPI is another project."
        yield Diagnosis("missing", "pypto", cure)
    yield Diagnosis("ok", "native", f"torch {_version('torch')}")


def _real_toolchain() -> Diagnosis:
    try:
        found = f"PyPTO of {installed_version()} in {installation.toolchain_folder()}, which --engine auto takes"
        misfits = list(installation.misfits())
    except ImportError as error:
        return Diagnosis("failed", "pypto", f"PyPTO is installed, but importing it raises: {error}")
    return Diagnosis("failed" if misfits else "ok", "pypto", "\n".join([found, *misfits]))


def _devices(probe: bool) -> Iterator[Diagnosis]:
    yield Diagnosis("ok", "cpu", f"{os.cpu_count()} cores")
    for family in NOUNS:
        devices, why_none = discover(family)
        if not devices:
            yield Diagnosis("missing", family, why_none.replace("). ", ").\n"))
        for device in devices:
            state, more = _condition(device) if probe else ("ok", "not probed")
            yield Diagnosis(state, f"{family}:{device.index}", f"{device.name}, {device.arch}: {more}")
    try:
        _is_free("doctor")
    except DeviceError as error:
        yield Diagnosis("failed", "locks", str(error))
    else:
        yield Diagnosis("ok", "locks", str(pool.lock_folder()))


def _is_free(lock_name: str) -> bool:
    lock = pool.try_lock(lock_name)
    if lock is not None:
        pool.unlock(lock)
    return lock is not None


def _condition(device: Device) -> tuple[str, str]:
    try:
        if device.lock_name and not _is_free(device.lock_name):
            return "busy", "another run holds it, so it was not probed"
        with pool.POOL.lease([device], through_torch=device.family == "cuda"):
            return "ok", "passed its probe"
    except CaseError as error:
        reason = pool.POOL.set_aside[device][1] if device in pool.POOL.set_aside else str(error)
        cure = "Leave it out with --device, or have it reset."
        if "+cpu" in (_version("torch") or "") and device.family == "cuda":
            cure = "This torch is built for the CPU only: install a CUDA build."
        return "failed", f"failed its probe.\n{reason}\n{cure}"


def _tools() -> Iterator[Diagnosis]:
    cure = "PyPTO's assembler, for the pypto engine past --codegen-only. Put it on PATH, or set PTOAS_ROOT."
    yield _found("ptoas", installation.find_ptoas(), cure)
    runtime = importlib.util.find_spec("simpler")
    cure = "PyPTO's runtime, for the pypto engine past --codegen-only. Build https://github.com/hw-native-sys/simpler."
    yield _found("simpler", _version("simpler") or runtime.origin if runtime else None, cure)
    yield from _checkouts()
    cure = "GCC 15, under this name, compiles the kernels for PyPTO's own simulator: --engine pypto --platform a2a3sim."
    yield _found(installation.SIMULATOR_COMPILER, shutil.which(installation.SIMULATOR_COMPILER), cure)
    yield _found("triton", _version("triton"), "For Triton kernels on a GPU: pip install triton")
    yield _found(
        "torch_npu", _version("torch_npu"), "For --platform npu: pip install torch-npu, to match torch and CANN"
    )
    yield _found("allure", find_allure(), f"For the nightly's index.html. {HOW_TO_GET}")
    yield _found(
        "java", shutil.which("java"), "Allure runs on it. Install a Java runtime, such as default-jre-headless."
    )
    yield _found("ssh", shutil.which("ssh"), "For workers on other hosts (--tx ssh=...). Install an OpenSSH client.")


def _checkouts() -> Iterator[Diagnosis]:
    for name, root in installation.checkouts().items():
        checkout = installation.read_checkout(root)
        if checkout is None:
            cost = "PyPTO then compiles every case again at its launch, while it holds the card."
            yield Diagnosis("failed", f"{name} tree", f"git cannot read {root}.\n{cost}")
        elif checkout.changed:
            files = ", ".join(checkout.changed[:3]) + ", ..." * (len(checkout.changed) > 3)
            cost = "Scripts and direct calls then compile their C++ again at every launch. Cases do not."
            if name == "pto-isa":
                cost = "simpler will delete this checkout and clone it again, which needs the network."
            yield Diagnosis("changed", f"{name} tree", f"{root} has stray or edited files: {files}\n{cost}")
        else:
            yield Diagnosis("ok", f"{name} tree", f"{root}, clean at {checkout.commit[:9]}")


def _conformance(args: argparse.Namespace) -> int:
    """Does the simulator give what this host's card gives?

    0 if the two agree, 1 if they do not, and 2 if they could not be compared.
    """
    with refusing(ValueError, OSError, CaseError):
        config = _settings(args)
        probes = _chosen(arch_of(config.platform), args.only or [""])
        out = args.out or Path(f"conformance-{config.platform}.md")
        out.touch()  # A folder that is not there must not come to light after the last probe.
        return _compare(probes, config, out)


def _settings(args: argparse.Namespace) -> RunConfig:
    if args.platform is None:
        raise ValueError(f"--conformance needs --platform: {', '.join(ALL_PLATFORM_IDS)}")
    platform = choose("PyPTO platform", args.platform, ALL_PLATFORM_IDS)
    ids = None if args.device is None else parse_device_ids(args.device)
    if engines.uses_standin("auto"):
        raise ValueError("--conformance needs the PyPTO toolchain, and `pypto.language` is not importable")
    if not args.codegen_only:
        find_devices(platform, ids)
        if installation.find_ptoas() is None:
            raise ValueError(
                "the assembler ptoas is neither under $PTOAS_ROOT nor on PATH. Without it, use --codegen-only"
            )
    return resolve_config(RunConfig(platform=platform, engine="pypto", device_ids=ids, codegen_only=args.codegen_only))


def _chosen(arch: str, words: list[str]) -> list[OpProbe]:
    from harness.conformance.probes import probes_for

    probes = probes_for(arch)
    for word in words:
        if not any(word in probe.name for probe in probes):
            ops = dict.fromkeys(probe.name.split()[0] for probe in probes)
            raise ValueError(f"no probe has {word!r} in its name. The names start with {', '.join(ops)}")
    return [probe for probe in probes if any(word in probe.name for word in words)]


def _compare(probes: list[OpProbe], config: RunConfig, out: Path) -> int:
    from harness.conformance import comparison

    os.environ.setdefault("PYPTO_RUNTIME_LOG", "error")  # Or the runtime prints a page of timings for each probe.
    rows, facts = [], {"platform": config.platform, **_versions()}
    for probe, simulated, real in comparison.run_on_both(probes, config):
        rows.append(comparison.compare(probe, simulated, real, config.platform))
        if real.device:
            facts["device"] = real.device
        out.write_text(comparison.page(rows, len(probes), facts))  # An interrupted run leaves its rows.
        print(f"  {rows[-1].outcome:10}{probe.name}", flush=True)
    print(f"{comparison.tally(rows, len(probes))}. The table is in {out}")
    return int(not all(row.agrees for row in rows))


def _versions() -> dict[str, str]:
    versions = {name: _version(name) or "unknown" for name in ("pto-harness", "pypto", "simpler", "ptoas", "torch")}
    for name, root in {"pypto": installation.toolchain_folder().parents[1], **installation.checkouts()}.items():
        if commit := installation.revision(root)[1]:
            versions[f"{name} commit"] = commit
    return versions
