"""Files that other runs and other users share: written whole or not at all, by one writer at a time, within a cap."""

from __future__ import annotations

import os
import re
import secrets
import stat
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` if the block ends without an exception.

    A file that exists keeps its permissions, and a link keeps its target. A new file follows the umask.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{secrets.token_hex(4)}-{path.name}")
    partial.touch(exist_ok=False)
    try:
        mode = stat.S_IMODE((path if path.exists() else partial).stat().st_mode)
        yield partial
        partial.chmod(mode)  # Some writers, such as safetensors, make a private file of their own.
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def replace_text(path: Path, text: str) -> None:
    """Give `path` all of `text`, or leave it as it was."""
    with replacing(path) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold the lock file `path`, which every user who can reach it may take. Without `wait`, raises TimeoutError."""
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(path, mode=0o666).acquire(timeout=-1 if wait else 0)
    except PermissionError:
        cause = "its folder is read-only"
        if path.exists():
            cause = "it is another user's or read-only. Delete it while nothing runs"
        raise PermissionError(f"cannot take the lock {path}, as {cause}") from None
    with held:
        yield


def ignored_folder(folder: Path) -> Path:
    """Made on first use, and then ignored by git. Raises OSError."""
    if not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".gitignore").write_text("*\n")
    return folder


def stem_for(test: str) -> str:
    """A name for a file about this test: readable, and different for each test."""
    readable = re.sub(r"[^\w.-]+", "_", test).strip("_.")[-120:]
    return f"{readable}-{zlib.crc32(test.encode()):08x}"


def sizes_and_times(files: Iterable[str | Path]) -> Iterator[tuple[str, int, int]]:
    """The size and the time of change of each file that exists."""
    for file in files:
        try:
            status = os.stat(file)
        except OSError:
            continue
        yield str(file), status.st_size, status.st_mtime_ns


def trim(files: Iterable[Path], room: int) -> None:
    """Delete the oldest of these files, until the rest take no more than `room` bytes."""
    for file, size, _ in sorted(sizes_and_times(files), key=lambda each: -each[2]):
        if (room := room - size) < 0:
            with suppress(FileNotFoundError):  # Another run has deleted it.
                os.unlink(file)
