"""The versions of PyPTO, and the one list of how they differ.

PyPTO has no releases, so a version is a month of its main branch. The front end, the ops and the stand-in implement all
versions together, and ask a `Version` whether a name or a behaviour applies. A new version is a new entry of `CHANGES`.
"""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from harness.core.finding import Fault
from harness.core.names import choose

VERSION_VARIABLE = "PTO_HARNESS_PYPTO_VERSION"


class Added(NamedTuple):
    """A name as users write it, or one of its parameters. A parameter of an op is listed under its first spelling."""

    name: str
    parameter: str | None = None
    on_main: bool = True  # False if it was seen in one pull request only. A kernel that uses it then gets a warning.


class Removed(NamedTuple):
    name: str
    parameter: str | None = None
    cure: str = ""


class Deprecated(NamedTuple):
    """A name, or a string as one of its parameters, that early commits of this version take and later ones refuse."""

    name: str
    parameter: str | None
    cure: str


class NewDefault(NamedTuple):
    """The op's signature has the newest default of this parameter, and earlier versions had `before`."""

    name: str
    parameter: str
    before: Any


class Behaviour(NamedTuple):
    """Any other difference. The code that implements it asks `Version.does(name)`."""

    name: str
    says: str  # What holds from this version on, as a clause.
    on_main: bool = True  # As for `Added`, where an op's check asks `WrittenCall.need`.


class KnownBy(NamedTuple):
    """A file of the `pypto` package, by which an installed toolchain of this version or a later one is recognised."""

    path: str


Change = Added | Removed | Deprecated | NewDefault | Behaviour | KnownBy

_proposed = partial(Added, on_main=False)

# For each version, oldest first: how it differs from the one before.
CHANGES: dict[str, tuple[Change, ...]] = {
    "2026-08": (),
    "2026-11": (
        KnownBy("language/typing/constexpr.py"),
        # Ops.
        NewDefault("pl.cast", "saturation_mode", before="off"),
        NewDefault("pl.load", "target_memory", before="Vec"),
        NewDefault("pl.create_tile", "target_memory", before="Vec"),
        Removed("pl.create_tensor", "init_value", "Fill the tensor in a kernel, as in `t[:] = pl.full(...)`"),
        *map(Added, ("pl.NZ", "pl.AccPhase", "pl.STPhase", "pl.CachePolicy", "pl.KernelType", "pl.SyncAllMode")),
        *map(Added, ("pl.tensor.set_cache_policy", "pl.tile.select", "pl.tensor.matmul_mx")),
        *map(Added, ("pl.tile.quant_mx", "pl.tensor.quant_mx", "pl.tile.quant_mx_raw", "pl.tile.tmov_x2zz")),
        *map(Added, ("pl.FP4E2M1X2", "pl.FP4E1M2X2", "pl.MX_A_ND")),
        *(Added(f"pl.system.{each}") for each in ("barrier", "set_flag", "wait_flag")),
        *(_proposed(f"pl.{level}img2col") for level in ("", "tile.", "tensor.")),
        *(_proposed(f"pl.tile.{each}") for each in ("quant", "dequant", "gemv_mx", "gemv_mx_acc", "gemv_mx_bias")),
        *(_proposed(f"pl.system.{each}") for each in ("get_buf", "rls_buf", "set_intra_block", "wait_intra_block")),
        *(_proposed(f"pl.{each}", "aiv_subblockid") for each in ("tpush_to_aic", "tpop_from_aic")),
        *(
            _proposed(f"pl.{side}_initialize_pipe", key)
            for side in ("aic", "aiv")
            for key in ("c2v_dtype", "pre_relu", "acc_push_epilogue")
        ),
        *(_proposed(f"pl.{level}set_quant_{each}") for level in ("", "system.") for each in ("scalar", "vector")),
        *(_proposed(f"pl.matmul_mx{form}", "acc_phase") for form in ("", "_acc", "_bias")),
        *(_proposed("pl.tensor.view", each) for each in ("offsets", "steps")),
        *(_proposed(f"pl.row_{each}", "out_layout") for each in ("sum", "prod", "max", "min")),
        _proposed("pl.tensor.subview"),
        _proposed("pl.tile.quant_mx_raw", "canonical_axis1"),
        _proposed("pl.system.barrier", "core_type"),
        Deprecated("pl.FP4", None, "Use pl.FP4E2M1X2, whose last axis counts pairs"),
        *(Deprecated(f"pl.system.bar_{each}", None, "Use pl.system.barrier(pipe=...)") for each in ("v", "m", "all")),
        *(Deprecated(f"pl.system.{each}", "core_type", "Use pl.KernelType") for each in ("sync_set", "sync_wait")),
        Deprecated("pl.system.syncall", "core_type", "Use pl.KernelType"),
        Deprecated("pl.system.syncall", "mode", "Use pl.SyncAllMode"),
        *(Deprecated(f"pl.{each}", "acc_phase", "Use pl.AccPhase") for each in ("gemv", "gemv_acc", "gemv_bias")),
        *(Added(f"pl.matmul{form}", "acc_phase") for form in ("", "_acc")),
        *(Added(f"pl.matmul{form}", "tf32_mode") for form in ("", "_acc", "_bias")),
        Added("pl.tile.batch_matmul_acc", "init_cond"),
        Added("pl.tile.ci", "tmp"),
        *(Added("pl.cast", each) for each in ("saturation_mode", "tmp")),
        *(Added("pl.store", each) for each in ("pre_quant", "pre_relu", "st_phase", "cache")),
        *(Added("pl.assemble", each) for each in ("pre_quant", "pre_relu")),
        Added("pl.load", "cache"),
        Added("pl.create_tile", "compact"),
        Added("pl.col_sum", "is_binary"),
        Added("pl.rem", "high_precision"),
        Added("pl.fmod", "high_precision"),
        Added("pl.gemv_acc", "init_cond"),
        Behaviour("saturating casts", "a cast to an integer saturates by default"),
        Behaviour("flat gather", "pl.gather with an index and no `dim` indexes the flattened source"),
        Behaviour("views of MX scales", "a tensor in an MX layout can be sliced and viewed"),
        Behaviour("whole FP16 sorts", "sort32 gives four FP16 elements for each one, which holds all the pairs"),
        Behaviour("precise rsqrt of tiles", "rsqrt of a tile takes `high_precision`", on_main=False),
        Behaviour("FP8E5M2 in MX", "the MX products take FP8E5M2 too", on_main=False),
        Behaviour("FP8 in gemv", "on a5 the gemv ops take FP8 too", on_main=False),
        Behaviour("scales into Mat", "pl.assemble of tiles takes `pre_quant`", on_main=False),
        Behaviour("any pipe's barrier", "pl.system.barrier takes other pipes than V, M and ALL", on_main=False),
        Behaviour("any scattered reduction", "reduce_scatter in a kernel takes Max, Min and Prod too"),
        Behaviour(
            "counted rows", "all_to_all_v waits for its peers, takes INT8, and sends only the rows that it counts"
        ),
        Behaviour("shards of Mat", "on a5 pl.aiv_shard takes a tile in Mat too", on_main=False),
        Behaviour("rows broadcast", "the arithmetic of tensors repeats a second operand of one row"),
        Added("pld.tensor.all_to_all_v", "core_num"),
        *map(Added, ("pld.tensor.put_async", "pld.tensor.get_async")),
        *map(_proposed, ("pld.tensor.indexed_all_to_all_v", "pld.num_workers", "pld.system.num_workers")),
        Added("pld.alloc_window_buffer", "memory_source"),
        *(_proposed("pld.tensor.allgather", each) for each in ("engine", "defer")),
        *(_proposed(f"pld.tensor.{each}", "core_num") for each in ("broadcast", "reduce_scatter")),
        Behaviour("collectives as tasks", "a card's orchestrator can call all_to_all_v and allgather"),
        Behaviour("whole-line windows", "each window buffer has cache lines of its own"),
        # The rest of the language.
        Added("pl.constexpr"),
        Added("pl.graph"),
        Added("pl.jit.graph"),
        Behaviour("typed jit kernels", "the `level` of @pl.jit.incore makes an AIC, AIV or Group function"),
        Added("pl.at", "predicate"),
        Added("pl.spmd", "dumps"),
        Added("pl.submit", "timing_slot"),
        Added("pl.spmd_submit", "timing_slot"),
        Added("JITFunction.specialize"),
        Added("JITFunction.warmup"),
        Behaviour("run-time scalars", "a pl.Scalar parameter is a run-time value, and a constant needs pl.constexpr"),
        Behaviour("jit constants", "a jit function takes any constant from outside it, and is rebuilt if one changes"),
        Behaviour("folded branches", "a jit function has only that arm of an `if` which its constants choose"),
        Behaviour("compared strings", "an `if` of a jit function can compare strings", on_main=False),
        Behaviour("jit shape inference", "a jit function can pass on whatever tensor it has a name for"),
        Behaviour("bare parameters", "a parameter of a jit entry needs no annotation"),
        Behaviour("deps on any spmd", "pl.spmd takes `deps` without `as`"),
        Behaviour("empty launches", "a launch is skipped if its number of blocks turns out not to be positive"),
        Behaviour("positional fill value", "pl.tile.full takes its value by position too"),
        Behaviour("buffer IR", "`enable_buffer_ir=True` on a2a3 gives the tiles that a loop carries their own buffers"),
        Behaviour("live tiles in Mat", "upstream's tests on a2a3 expect a tile in Mat to keep its buffer while needed"),
        Behaviour("no scalar results", "a kernel cannot return a scalar"),
        Behaviour("annotations cast", "an INDEX takes the integer dtype of the variable that it is assigned to"),
        Behaviour("layouts agree", "an argument must have the layout that its parameter declares"),
        Behaviour("later assembler", "the limits of ptoas 0.57 are not checked, as a later ptoas is used"),
        # The driver.
        Removed(
            "pypto.runtime.run", cure="Use ir.compile(program, **config.compile_kwargs())(*tensors, config=config)"
        ),
        Removed("pypto.runtime.compile_program", cure="Use ir.compile(program, output_dir=...)"),
        Added("pypto.ir.compile", "execution_mode"),
        Behaviour("FP8E5M2 tensors", "the runtime takes tensors of FP8E5M2"),
        Behaviour("keyword-config", "RunConfig takes only keywords"),
        Behaviour("backend-is-target", "a RunConfig's backend_type chooses the architecture"),
        Behaviour("sized ready queues", "host_build_graph sizes its ready queues for the graph"),
        Behaviour("no-ring-variables", "only RunConfig sizes the rings"),
        Behaviour("platform-matrix", "a test that takes test_runner or case_run runs on each listed platform"),
    ),
}
VERSIONS = tuple(CHANGES)
NEWEST = VERSIONS[-1]
MAY_BE_NEWER = f"We know PyPTO up to {NEWEST}, so the name may be newer than we are"


@dataclass(frozen=True)
class Version:
    name: str

    def has(self, name: str, parameter: str | None = None) -> bool:
        return self.refusal(name, parameter) is None

    def refusal(self, name: str, parameter: str | None = None) -> Fault | None:
        """Why this version's compiler refuses a name or a parameter that another version has."""
        for since, row in _rows(name):
            if isinstance(row, Added | Removed) and row.parameter == parameter:
                what = f"{name}({parameter}=...)" if parameter else name
                if isinstance(row, Added) and self.name < since:
                    return self._fault("syntax.newer-pypto", f"{what} came with PyPTO {since}", "", since)
                if isinstance(row, Removed) and self.name >= since:
                    return self._fault("syntax.older-pypto", f"PyPTO {since} refuses {what}", row.cure, _before(since))
        return None

    def deprecation(self, name: str, parameter: str | None = None) -> Fault | None:
        """A warning about a name, or about a string as this parameter."""
        for since, row in _rows(name):
            if isinstance(row, Deprecated) and row.parameter == parameter and self.name >= since:
                what = f"a string as `{parameter}` of {name}" if parameter else name
                problem = f"later commits of PyPTO {since} refuse {what}"
                return self._fault("syntax.deprecated", problem, row.cure, _before(since))
        return None

    def doubt(self, name: str, parameter: str | None = None) -> Fault | None:
        """A warning about a name, a parameter or a behaviour that may never have reached the main branch."""
        for since, row in _rows(name):
            if isinstance(row, Added | Behaviour) and not row.on_main and self.name >= since:
                if isinstance(row, Behaviour):
                    return _unmerged(f"a compiler in which {row.says}")
                if row.parameter == parameter:
                    return _unmerged(f"{name}({parameter}=...)" if parameter else name)
        return None

    def defaults(self, name: str) -> dict[str, Any]:
        """The defaults of an op's parameters, where they are not the newest."""
        rows = reversed(_rows(name))
        return {row.parameter: row.before for since, row in rows if isinstance(row, NewDefault) and self.name < since}

    def does(self, behaviour: str) -> bool:
        ((since, _),) = _rows(behaviour)
        return self.name >= since

    def note(self, behaviour: str) -> str:
        """A sentence for a finding that would not be there in the versions on the other side of this behaviour."""
        ((since, row),) = _rows(behaviour)
        assert isinstance(row, Behaviour)
        return f"From PyPTO {since} on, {row.says}. {self.setting(self.across(behaviour))}"

    def across(self, behaviour: str) -> str:
        """The nearest version on the other side of this behaviour."""
        ((since, _),) = _rows(behaviour)
        return _before(since) if self.name >= since else since

    def _fault(self, code: str, problem: str, cure: str, other: str) -> Fault:
        cure = ". ".join(filter(None, [cure, self.setting(other)]))
        return Fault(code, problem, cure=cure, values={"pypto_version": self.name}, recoverable=True)

    def setting(self, other: str) -> str:
        return f"This run follows PyPTO {self.name}; if yours is {other}, set --pypto-version={other}"


def _unmerged(what: str) -> Fault:
    problem = f"only some branches of PyPTO are known to have {what}, so your compiler may refuse this call"
    return Fault("syntax.unmerged", problem, cure="Compile the kernel with the real toolchain, or accept this finding")


@cache
def _rows(name: str) -> list[tuple[str, Change]]:
    return [(since, row) for since, rows in CHANGES.items() for row in rows if row[0] == name]


def _before(version: str) -> str:
    return VERSIONS[VERSIONS.index(version) - 1]


@cache
def installed_folder() -> Path | None:
    """That of the real `pypto` package. The `pypto` on PyPI is another project, which has no `pypto.language`."""
    specs = (finder.find_spec("pypto", None) for finder in sys.meta_path)
    # The stand-in's package has no folders.
    folders = next(filter(None, (spec.submodule_search_locations for spec in specs if spec)), [])
    return next((Path(folder) for folder in folders if Path(folder, "language").is_dir()), None)


def installed_version() -> str | None:
    if not (folder := installed_folder()):
        return None
    markers = ((since, row) for since, rows in CHANGES.items() for row in rows if isinstance(row, KnownBy))
    return max((since for since, marker in markers if (folder / marker.path).exists()), default=VERSIONS[0])


def version_of(setting: str | None = None) -> Version:
    """With no setting: the environment's, else the installed toolchain's, else the newest. Raises ValueError."""
    name = setting or os.environ.get(VERSION_VARIABLE, "").strip() or installed_version() or NEWEST
    return Version(choose("PyPTO version", name, VERSIONS))
