"""What this process asks of its host: the cores and the memory that it may use, and git."""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_LARGE_BLOCK = 31 << 20


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def share_of_cores() -> int:
    """Of this xdist worker, and of the scripts that it starts."""
    return max(1, usable_cores() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))


def usable_memory() -> int:
    """The machine's memory in bytes, or the lowest limit of a control group that holds this process."""
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_group_limits()])


def _group_limits() -> Iterator[int]:
    """A container sees its own group at the root of the hierarchy. Elsewhere every enclosing group counts."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, name = (_GROUPS / "memory", "memory.limit_in_bytes") if controllers else (_GROUPS, "memory.max")
        relative = Path(group.lstrip("/"))
        for folder in (relative, *relative.parents):
            with suppress(OSError, ValueError):  # The group is out of sight, or its limit is "max".
                yield int((root / folder / name).read_text())


@cache
def keep_freed_memory() -> None:
    """Makes glibc reuse what a run frees, instead of handing it back and then touching new pages for the next tile.

    It keeps up to twice the largest block that has been freed, if that is under 32 MiB. This block is never touched.
    """
    bytes(_LARGE_BLOCK)


def git(folder: Path, *words: str, given: bytes = b"", variables: Mapping[str, str] | None = None) -> bytes:
    """What git prints. It leaves the index as it is. Raises ValueError with what git said."""
    environment = {**os.environ, "GIT_OPTIONAL_LOCKS": "0", **(variables or {})}
    try:
        done = subprocess.run(["git", *words], cwd=folder, input=given, capture_output=True, env=environment)
    except OSError as error:
        raise ValueError(f"git cannot be run: {error.strerror}") from None
    if done.returncode:
        raise ValueError(done.stderr.decode(errors="replace").strip())
    return done.stdout
