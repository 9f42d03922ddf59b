"""The nightly's additions to pytest's JUnit file."""

import xml.etree.ElementTree as ET
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from harness.report import store
from harness.report.facts import printable
from harness.report.stamp import Stamp


def finish(source: Path, target: Path, stamp: Stamp, problems: Mapping[str, str]) -> None:
    """Stamp it, and add a failed test for each problem, so that a run which failed never reads as green."""
    try:
        root = ET.parse(source).getroot()
    except (OSError, ET.ParseError):  # pytest died or refused to start, which is among the problems.
        root = ET.fromstring('<testsuites><testsuite name="pytest" tests="0" errors="0" failures="0"/></testsuites>')
    suite = root[0]
    properties = suite.find("properties")
    if properties is None:
        properties = ET.Element("properties")
        suite.insert(0, properties)
    for name, value in asdict(stamp).items():
        ET.SubElement(properties, "property", name=name, value=printable(str(value)))
    for name, message in problems.items():
        case = ET.SubElement(suite, "testcase", classname="nightly", name=printable(name), time="0")
        ET.SubElement(case, "error", message=printable(message))
    for count in ("tests", "errors"):
        suite.set(count, str(int(suite.get(count, "0")) + len(problems)))
    store.replace(target, '<?xml version="1.0" encoding="utf-8"?>' + ET.tostring(root, encoding="unicode"))
