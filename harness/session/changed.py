"""`--changed`: remembers what each test that passed depended on. `plugin/changed.py` chooses the tests by that."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.core.files import ignored_folder, locked, replace_text
from harness.fingerprints import CACHE_FOLDER, FileReads, file_digest, loaded_files
from harness.report.facts import Facts
from harness.session.observer import Conclusion, Observer
from harness.session.options import Options

if TYPE_CHECKING:
    from harness.fingerprints.code import Reach

FILE_VERSION = 1
MAX_PASSES = 100_000  # The oldest are forgotten.
_FILE = "passed.json"

Passes = dict[str, Any]  # By the key of a test: {"code": its digest, "files": {path: digest}}.


@dataclass(frozen=True)
class Dependencies:
    """What is known of a test before it runs."""

    key: str  # The test under these settings.
    code: str  # A digest.
    reach: Reach


def read_passes(root: Path) -> Passes:
    """A file that is missing, damaged or of another version knows of no pass."""
    try:
        saved = json.loads((root / CACHE_FOLDER / _FILE).read_bytes())
        passes = saved["passes"] if saved["version"] == FILE_VERSION else {}
        return {key: {"code": each["code"], "files": dict(each["files"])} for key, each in passes.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}


class ChangedTests(Observer):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.reads = FileReads()
        self.is_script = True  # Until the plugin says that this process runs tests.
        self.present: Dependencies | None = None  # Of the running test, unless it can never be left out.
        self._news: Passes = {}  # None for a test that did not pass.

    def watching(self) -> AbstractContextManager[object]:
        return self.reads.noting()

    def take(self, test: str) -> Any:
        present, self.present = self.present, None
        if present is None and not self.is_script:
            return None
        covers = present.reach.covers if present else lambda file, line: True
        read = (each for site, files in list(self.reads.files.items()) if covers(*site) for each in files.items())
        taken = {"files": dict(read), "in_doubt": any(covers(*site) for site in list(self.reads.outside))}
        if present is None or present.reach.is_reflective:  # A script may also change its own search path.
            taken["modules"] = {file: file_digest(file) for file in loaded_files()}
        return taken | ({"key": present.key, "code": present.code, "known": present.reach.files} if present else {})

    def merge(self, test: Facts, parts: Sequence[Any]) -> None:
        if not (own := next((part for part in parts if "key" in part), None)):
            return
        files = {path: found for part in parts for path, found in part["files"].items()}
        modules = (each for part in parts for each in part.get("modules", {}).items())
        files |= {path: found for path, found in modules if path not in own["known"]}
        is_sure = test.outcome == "passed" and not any(part["in_doubt"] for part in parts)
        self._news[own["key"]] = {"code": own["code"], "files": files} if is_sure else None

    def finish(self, *, interrupted: bool, verbose: bool) -> Conclusion:
        if not self._news:
            return Conclusion()
        try:
            folder = ignored_folder(self.options.root / CACHE_FOLDER)
            with locked(folder / f"{_FILE}.lock"):  # Another run may have added to it since this one began.
                passes = {key: each for key, each in read_passes(self.options.root).items() if key not in self._news}
                kept = [*passes.items(), *((key, each) for key, each in self._news.items() if each)][-MAX_PASSES:]
                replace_text(folder / _FILE, json.dumps({"version": FILE_VERSION, "passes": dict(kept)}))
        except OSError as error:
            return Conclusion("pto-harness --changed", [f"This run's passes could not be kept: {error}"])
        return Conclusion()
