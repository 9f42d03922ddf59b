"""The folder that `compiled.output_dir` names: our IR and findings to read, and the program to run again."""

from __future__ import annotations

import json
import os
import pickle
import re
import tempfile
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from harness.core.dtypes import DataType
from harness.core.files import ignored_folder
from harness.core.finding import Finding
from harness.ir.nodes import Param, Program
from harness.ir.printer import show
from harness.ir.types import TensorType
from harness.standin.boundary import BadTensor, refusal

VERSION = 2  # Of the pickled IR. Raise it with any release that changes a node or an op's parameters.
MANIFEST = "build.json"
PRINTED = "program.ir"
PICKLED = "program.pickle"
FINDINGS = "findings.txt"
RUNNER = "debug/run.py"


@dataclass(frozen=True)
class Build:
    """All that running a compiled program needs. None of it is the user's Python."""

    program: Program
    findings: Sequence[Finding]  # Warnings.
    platform: str
    runtime: str | None  # Only if the compile named one.
    fixed: Mapping[str, float]  # The scalars whose values are compiled in.
    output_indices: Sequence[int]  # The parameters that are declared `pl.Out`.
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


def new_folder(name: str) -> Path:
    """Where upstream would put it. A random ending keeps apart two builds of the same second."""
    parent = ignored_folder(Path(os.environ.get("PYPTO_PROG_BUILD_DIR") or "build_output"))
    prefix = f"{re.sub(r'[^A-Za-z0-9_]', '_', name)}_{time.strftime('%Y%m%d_%H%M%S')}_"
    return Path(tempfile.mkdtemp(prefix=prefix, dir=parent)).resolve()


def write_findings(folder: Path, findings: Iterable[Finding]) -> None:
    text = "\n\n".join(map(str, dict.fromkeys(findings))) or "No findings."
    (folder / FINDINGS).write_text(f"{text}\n", encoding="utf-8")


def reset(folder: Path, findings: Iterable[Finding]) -> None:
    """Leave only these findings. An earlier build in the same folder must not pass for this one."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in (MANIFEST, PRINTED, PICKLED, RUNNER):
        (folder / name).unlink(missing_ok=True)
    write_findings(folder, findings)


def write(folder: Path, build: Build) -> None:
    reset(folder, build.findings)
    (folder / PRINTED).write_text(show(build.program), encoding="utf-8")
    with (folder / PICKLED).open("wb") as file:
        pickle.dump(build, file)
    (folder / RUNNER).parent.mkdir(exist_ok=True)
    (folder / RUNNER).write_text(_runner(build), encoding="utf-8")
    manifest = {"version": VERSION, "pto-harness": version("pto-harness"), "id": build.id}
    (folder / MANIFEST).write_text(json.dumps(manifest | {"program": build.program.name, "platform": build.platform}))


def read_id(folder: Path) -> str:
    """Which build the folder holds. Raises if it holds none that we can run."""
    if not (folder / MANIFEST).is_file():
        if any((folder / name).exists() for name in ("kernel_config.py", "compiled_meta.json", "orchestration")):
            raise refusal(
                "unsupported.toolchain-build",
                f"{folder} was built by the real PyPTO toolchain, and only that can run it",
            )
        raise FileNotFoundError(f"{folder} holds no compiled program, as it has no {MANIFEST}")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        made_by, identity = (manifest["version"], manifest["pto-harness"]), str(manifest["id"])
    except (ValueError, KeyError, TypeError) as error:
        raise BadTensor(f"{folder / MANIFEST} is damaged ({error!r}): compile the program again") from None
    if made_by != (VERSION, version("pto-harness")):
        raise BadTensor(
            f"{folder} was built by another release of pto-harness ({made_by[1]}): compile the program again"
        )
    return identity


def read(folder: Path) -> Build:
    read_id(folder)
    try:
        build: Build = pickle.loads((folder / PICKLED).read_bytes())
    except Exception as error:  # A damaged pickle may raise anything.
        raise BadTensor(f"{folder / PICKLED} cannot be read ({error!r}): compile the program again") from None
    return build


_RUNNER = '''"""Runs this build on made-up arguments, and shows its findings: pto-harness run debug/run.py"""

from pathlib import Path

import torch
from pypto.ir import CompiledProgram


def _inline_inputs():
    """Put your own here. An extent or a scalar that is known only at run time is 1."""
    return [
{arguments}    ]


if __name__ == "__main__":
    CompiledProgram.from_dir(Path(__file__).parents[1])(*_inline_inputs())
'''


def _runner(build: Build) -> str:
    lines = (
        f"        {_made_up(build, param, index in build.output_indices)},  # {param.var.name}\n"
        for index, param in enumerate(build.program.entry.params)
    )
    return _RUNNER.format(arguments="".join(lines))


def _made_up(build: Build, param: Param, is_output: bool) -> str:
    declared = param.var.type
    if not isinstance(declared, TensorType):
        value = build.fixed.get(param.var.name, 1)
        return f"float('{value}')" if isinstance(value, float) else repr(value)
    shape = tuple(1 if extent is None else extent for extent in host_shape(declared))
    is_random = declared.dtype in (DataType.FP32, DataType.FP16, DataType.BF16) and not is_output
    return f"torch.{'randn' if is_random else 'zeros'}({shape}, dtype={declared.dtype.torch_dtype})"


def host_shape(declared: TensorType) -> list[int | None]:
    """The host packs FP4 in pairs along the last axis."""
    *rows, last = declared.shape
    return [*rows, last // 2 if last and declared.dtype is DataType.FP4 else last]
