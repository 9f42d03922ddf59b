"""One lock file a device, shared by every process and user of the host. The kernel frees it when its holder dies."""

import contextlib
import fcntl
import os
from pathlib import Path

from harness.devices.discovery import DeviceError


def lock_folder() -> Path:
    """Not under TMPDIR, which differs between users and between CI jobs."""
    return Path(os.environ.get("PTO_HARNESS_LOCK_DIR") or "/tmp/pto-harness-locks")


def try_lock(name: str) -> int | None:
    """A descriptor that holds the lock until `unlock`, or None if somebody else has it."""
    path = lock_folder() / f"{name}.lock"
    try:
        descriptor = _open(path)
    except OSError as error:
        raise DeviceError(
            f"cannot open the device lock {path}: {error.strerror}. "
            "Set PTO_HARNESS_LOCK_DIR to one folder that all users of the devices can write to"
        ) from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def unlock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough: a worker may have a copy of the descriptor.
    os.close(descriptor)


def _open(path: Path) -> int:
    """Lock files are empty, opened for reading, and never removed: removal would let two holders lock two files."""
    with contextlib.suppress(FileExistsError):
        path.parent.mkdir(parents=True)
        path.parent.chmod(0o1777)
    # In a sticky folder Linux refuses a plain O_CREAT on another user's file, so create and open are two steps.
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL, 0o444)
    except FileExistsError:
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    os.fchmod(descriptor, 0o444)  # Whatever the umask.
    return descriptor
