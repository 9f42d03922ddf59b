"""The pytest plugin: one module a concern. A later module's hook wrappers enclose an earlier one's."""

pytest_plugins = [
    "harness.plugin.options",
    "harness.plugin.session",
    "harness.plugin.collection",
    "harness.plugin.placement",
    "harness.plugin.fixtures",
    "harness.plugin.threads",
    "harness.plugin.summary",
    "harness.plugin.replay",
    "harness.plugin.toolchain",
    "harness.plugin.devices",
    "harness.plugin.facts",
    "harness.plugin.allure",
    "harness.plugin.hosts",
    "harness.plugin.benchmark",
    "harness.plugin.strength",
    "harness.plugin.progress",
]
