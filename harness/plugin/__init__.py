"""The pytest plugin: one module a concern. A later module's hook wrappers enclose an earlier one's."""

from importlib import import_module

import pytest

from harness.plugin import case_log
from harness.plugin.private import keep_bytecode

MODULES = [
    "harness.plugin.options",
    "harness.plugin.session",
    "harness.plugin.collection",
    "harness.plugin.placement",
    "harness.plugin.fixtures",
    "harness.plugin.after_failure",
    "harness.plugin.scripts",
    "harness.plugin.summary",
    "harness.plugin.replay",
    "harness.plugin.devices",
    "harness.plugin.allure",
    "harness.plugin.hosts",
    "harness.plugin.benchmark",
    "harness.plugin.observing",
    "harness.plugin.changed",
]


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    keep_bytecode("harness")
    pluginmanager.add_hookspecs(case_log)
    for name in MODULES:
        pluginmanager.register(import_module(name), name)
