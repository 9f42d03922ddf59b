"""`pto-harness replay BUNDLE`: rerun a failed test on the inputs that it saved."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from harness.cli import refusing
from harness.core.rings import RING_VARIABLES
from harness.debug.bundle import BundleError, Manifest, read_manifest

TAKES_EXTRA = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Other options go to pytest."
    parser.add_argument("bundle", type=Path, metavar="BUNDLE")
    parser.add_argument("--engine", help="default: the engine on which it failed, unless --platform is given")
    parser.add_argument("--platform", help="default: the platform on which it failed")
    parser.add_argument("--file", type=Path, help="the test's file, if it is not where the bundle says")


def _test_file(manifest: Manifest, given: Path | None) -> Path:
    """pytest imports whatever it is pointed at, so a bundle may name only a file below this folder."""
    file = Path(os.path.abspath(given or manifest.file))
    if not file.is_file() or not (given or file.is_relative_to(Path.cwd())):
        raise BundleError(
            f"the test's file {str(given or manifest.file)!r} is not in this folder. "
            "Run the command where pytest was run, or give the file with --file"
        )
    return file


def run(args: argparse.Namespace) -> int:
    with refusing(BundleError):
        manifest = read_manifest(args.bundle)
        file = _test_file(manifest, args.file)
    options = {
        "replay-from": args.bundle,
        "platform": args.platform or manifest.platform,
        "engine": args.engine or ("auto" if args.platform else manifest.engine),
        "runtime": manifest.runtime,
        "pypto-version": manifest.pypto_version,
        "seed": str(manifest.seed),
        "case-timeout": manifest.case_timeout,
        "manual": "include",
        "named-by-bundle": None if args.file else file,
    }
    command = [sys.executable, "-m", "pytest", f"{file}::{manifest.test}", "-n0"]
    command += [f"--pto-{name}={value}" for name, value in options.items() if value]
    command += ["--pto-strict-findings"] * manifest.strict_findings
    rings = {name: str(value) for name, value in manifest.ring_variables.items() if name in RING_VARIABLES.values()}
    return subprocess.run([*command, *args.extra], env=rings | dict(os.environ), check=False).returncode
