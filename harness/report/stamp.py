"""What tells one nightly's files from another's."""

from __future__ import annotations

import secrets
import subprocess
from dataclasses import dataclass
from datetime import datetime, timezone

NO_COMMIT = "unknown"
DIRTY = "-dirty"


@dataclass(frozen=True)
class Stamp:
    run_id: str
    commit: str
    time: str
    seed: int

    @classmethod
    def now(cls, run_id: str | None, seed: int | None) -> Stamp:
        now = datetime.now(timezone.utc)
        return cls(
            run_id=run_id or f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}",
            commit=present_commit(),
            time=now.isoformat(timespec="seconds"),
            seed=secrets.randbelow(2**31) if seed is None else seed,
        )

    def same_code(self, other: Stamp) -> bool:
        return self.commit == other.commit != NO_COMMIT and not self.commit.endswith(DIRTY)


def present_commit() -> str:
    """The commit of the working directory. It is dirty if a tracked file differs or a Python file is untracked."""
    try:
        commit = _git("rev-parse", "HEAD")
        changes = _git("status", "--porcelain", "-uno") or _git("ls-files", "--others", "--exclude-standard", ":/*.py")
    except (OSError, subprocess.CalledProcessError):
        return NO_COMMIT
    return commit + DIRTY if changes else commit


def _git(*args: str) -> str:
    command = ["git", "--no-optional-locks", *args]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()
