"""A replay bundle: one safetensors file, with a JSON manifest in its header. Reading one runs no code from it."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from harness.core.dtypes import raw_bytes
from harness.core.files import ignored_folder, locked, replacing, trim

if TYPE_CHECKING:
    import torch

SUFFIX = ".replay.safetensors"
VERSION = 1
_KEY = "pto-harness-replay"


class BundleError(Exception):
    """A bundle cannot be read or written. The message names the file and the cause."""


@dataclass(frozen=True)
class Manifest:
    file: str  # The test's file, relative to the folder in which pytest was started.
    test: str  # The rest of its id.
    index: int  # Which of the test's cases.
    case: str
    error: str
    seed: int
    platform: str
    engine: str
    runtime: str  # Empty unless `--runtime` was given.
    strict_findings: bool
    case_timeout: float
    ring_variables: dict[str, str]
    scalars: dict[str, float]
    versions: dict[str, str]
    # The first release wrote none of these.
    pypto_version: str = "2026-08"
    variant: str = ""  # The hard input that the saved inputs are.
    drawn: dict[str, str] = field(default_factory=dict)  # The `params` that a search of shapes drew, as Python text.


_JSON_TYPES: dict[str, type | tuple[type, ...]] = {"str": str, "int": int, "bool": bool, "float": (int, float)}


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(raw_bytes(tensor).numpy().data)


def save(path: Path, manifest: Manifest, groups: Mapping[str, Mapping[str, torch.Tensor]], cap: int) -> None:
    """Store each tensor as `group/name`, then drop the folder's oldest bundles until all fit in `cap` bytes."""
    from safetensors.torch import save_file

    tensors = {f"{group}/{name}": tensor for group, members in groups.items() for name, tensor in members.items()}
    size = sum(tensor.nbytes for tensor in tensors.values())
    if size > cap:
        raise BundleError(f"its tensors take {size / 2**20:.1f} MiB, and --replay-cap is {cap // 2**20}")
    storages = set()
    for key, tensor in tensors.items():  # safetensors refuses tensors that share memory.
        address = tensor.untyped_storage().data_ptr()
        tensors[key] = (tensor.detach().clone() if address in storages else tensor.detach()).contiguous()
        storages.add(address)
    checksums = {key: _checksum(tensor) for key, tensor in tensors.items()}
    header = json.dumps({"version": VERSION, **asdict(manifest), "checksums": checksums})
    put(path, cap - size - len(header), lambda partial: save_file(tensors, partial, {_KEY: header}))


def put(path: Path, room: int, write: Callable[[Path], object]) -> None:
    """Have `write` make the bundle at `path`, after cutting the folder's others down to `room` bytes."""
    try:
        with locked(ignored_folder(path.parent) / ".lock"):
            trim(path.parent.glob(f"*{SUFFIX}"), room)
            with replacing(path) as partial:
                write(partial)
    except (OSError, SafetensorError, KeyError) as error:  # KeyError: a dtype that safetensors lacks.
        raise BundleError(f"{path} cannot be written: {error}") from None


def _read_header(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise BundleError(f"{path}: no such file. Newer bundles push out older ones: see --replay-cap")
    try:
        with safe_open(path, "numpy") as file:  # type: ignore[no-untyped-call,unused-ignore]
            header = json.loads((file.metadata() or {}).get(_KEY, "null"))
    except (OSError, SafetensorError, ValueError) as error:
        raise BundleError(f"{path} is cut short, or is not a replay bundle: {error}") from None
    if not isinstance(header, dict):
        raise BundleError(f"{path} holds tensors, but is not a replay bundle")
    if header.get("version") != VERSION:
        raise BundleError(f"{path} has format version {header.get('version')!r}; this pto-harness reads {VERSION}")
    header = {"pypto_version": "2026-08", "variant": "", "drawn": {}} | header
    for name, kind in [(each.name, str(each.type)) for each in fields(Manifest)] + [("checksums", "dict")]:
        if not isinstance(header.get(name), _JSON_TYPES.get(kind, dict)):
            raise BundleError(f"{path} is damaged: its manifest has no valid {name!r}")
    return header


def read_manifest(path: Path) -> Manifest:
    header = _read_header(path)
    return Manifest(**{each.name: header[each.name] for each in fields(Manifest)})


def read_tensors(path: Path, group: str) -> dict[str, torch.Tensor]:
    """The `inputs`, `expected` or `actual` tensors, by name. Empty if the case stopped before it made them."""
    checksums, tensors = _read_header(path)["checksums"], {}
    with safe_open(path, "pt") as file:  # type: ignore[no-untyped-call,unused-ignore]
        stored = file.keys()
        for key, checksum in checksums.items():
            if key.startswith(f"{group}/"):
                if key not in stored or _checksum(tensor := file.get_tensor(key)) != checksum:
                    raise BundleError(f"{path} is damaged: {key} is not what was saved")
                tensors[key.partition("/")[2]] = tensor
    return tensors
