import re
from collections import defaultdict
from pathlib import Path

import harness


def test_no_class_name_has_two_meanings():
    """A leading underscore does not tell two classes apart for a reader, or for a search."""
    package, files_of = Path(harness.__file__).parent, defaultdict(list)
    for path in package.rglob("*.py"):
        for name in re.findall(r"^class _?(\w+)[(:]", path.read_text(encoding="utf-8"), re.MULTILINE):
            files_of[name].append(str(path.relative_to(package)))
    assert files_of["Finding"] == ["core/finding.py"]
    assert {name: files for name, files in files_of.items() if len(files) > 1} == {}
