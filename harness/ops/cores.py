"""Which core this is, and how cores wait for each other."""

from __future__ import annotations

from harness.ir.nodes import Const, Plan
from harness.ir.types import INDEX, TASK_ID
from harness.ops.builder import Site
from harness.ops.registry import op

CLUSTERS = {"a2a3": 24, "a5": 36}  # Each has one cube core and two vector cores.


@op("*.get_block_idx")
def get_block_idx(site: Site) -> Plan:
    site.need_kernel()
    return Plan(INDEX, lambda machine: machine.agent.block, [], machine=True)


@op("*.get_block_num")
def get_block_num(site: Site) -> Plan:
    site.need_kernel()
    return Plan(INDEX, lambda machine: machine.blocks, [], machine=True)


@op("*.get_subblock_idx")
def get_subblock_idx(site: Site) -> Plan:
    site.need_kernel()
    return Plan(INDEX, lambda machine: machine.lane, [], machine=True)


@op("system.available_cluster_count")
def available_cluster_count(site: Site) -> Const:
    return Const(INDEX, CLUSTERS[site.builder.arch])


@op("system.available_aiv_count")
def available_aiv_count(site: Site) -> Const:
    return Const(INDEX, 2 * CLUSTERS[site.builder.arch])


@op("system.task_invalid")
def task_invalid(site: Site) -> Const:
    return Const(TASK_ID, None)
