"""One direct call on the simulator: from the caller's tensors to a `Simulation`, and back into them."""

from __future__ import annotations

import ctypes
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import torch

from harness.card.host import Resident, to_array
from harness.card.ranks.host import Session
from harness.card.threads import one_torch_thread
from harness.card.undefined import UndefinedSource
from harness.core.config import RunConfig, session_config
from harness.core.dtypes import DataType
from harness.core.engine import Execution
from harness.core.finding import Finding
from harness.core.source import caller_place
from harness.core.specs import ScalarSpec, TensorSpec
from harness.debug import calls
from harness.debug.kept import KeptTensors
from harness.debug.postmortem import RECENT_CALLS, RecentCalls
from harness.engines.embedded import Simulation, bind_arguments
from harness.ir.enums import ParamDirection
from harness.ir.nodes import Loc, Param, Program
from harness.ir.types import TensorType
from harness.sim.run import Executable, RunOptions
from harness.standin.boundary import AT_LAUNCH, BadCall, BadTensor, deliver, entry_point, refusal
from harness.standin.device_tensor import DeviceTensor, worker_for
from harness.verdict import stale_outputs

_POISON = 0xA5  # Each byte of an undefined integer. All ones is NaN in every float that has one.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor | DeviceTensor)


def dtype_of(name: str, tensor: torch.Tensor) -> DataType:
    try:
        return DataType.from_torch(tensor.dtype)
    except ValueError as error:
        raise BadCall(f"the argument {name!r}: {error}") from None


def launch(
    executable: Executable,
    values: Sequence[Any],
    fixed: Mapping[str, float],
    config: RunConfig,
    allocated: Collection[int] = (),
    session: Session | None = None,
) -> None:
    """`values` has one for each parameter. `fixed` has the scalars that are compiled in.

    `allocated` are the positions of the outputs that the caller left out, and so did not clear.
    """
    program = executable.program
    arguments = {param.var.name: value for param, value in zip(program.entry.params, values, strict=True)}
    on_card = {name: value for name, value in arguments.items() if isinstance(value, DeviceTensor)}
    for name, tensor in on_card.items():
        _check_owner(name, tensor, config)
    arguments |= {name: tensor.contents(name) for name, tensor in on_card.items()}
    specs = [_spec(program, param, arguments[param.var.name], fixed) for param in program.entry.params]
    deliver(bind_arguments(program, specs), config)
    dtypes = {param.var.name: param.var.type.dtype for param in program.entry.params}
    AT_LAUNCH.get()(config.platform)
    watched = recent.watch() if (recent := RECENT_CALLS.get()) else None
    kept = _to_keep(program, arguments, on_card, watched) if watched else None
    before = {**arguments, **(kept or {})}
    residents = {name: _resident(name, x, before[name], dtypes[name]) for name, x in on_card.items()}
    simulation = Simulation(
        executable, specs, [], RunOptions(config=config, session=session or Session()), (), residents
    )
    execution = simulation.execute(before)
    fresh = [spec for index, spec in enumerate(specs) if index in allocated and isinstance(spec, TensorSpec)]
    stale = stale_outputs(fresh, arguments, {}, execution, partial(simulation.execute, purpose="rerun"))
    deliver([*execution.findings, *_why_undefined(execution, on_card), *stale], config)
    for name, output in execution.outputs.items():
        undefined = execution.undefined[name].mask if name in execution.undefined else None
        if name in on_card:  # The card keeps it, and so we keep what is undefined in it.
            on_card[name].set_undefined(name, undefined)
        _copy_back(arguments[name], output, None if name in on_card else undefined)
    if watched and kept is not None:
        tensors = [spec for spec in specs if isinstance(spec, TensorSpec)]
        call = calls.DirectCall(program.name, caller_place(), tensors, kept, execution if kept else None)
        watched.add(call, arguments)


@entry_point
def check_calls(recent: RecentCalls) -> list[str]:
    """After a test or a script has passed: delivers what its own comparisons let through, and gives notes."""
    if not recent.watched:
        return []
    findings, notes = recent.watched.judged(session_config().strict_findings)
    deliver(findings, session_config())
    return notes


def _to_keep(
    program: Program, arguments: Mapping[str, Any], on_card: Collection[str], watched: calls.WatchedCalls
) -> KeptTensors:
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    params = program.entry.params
    filled = {each.var.name for each in params if each.direction is ParamDirection.Out and each.var in program.written}
    read = [name for name in tensors if name not in filled or name in on_card]
    written = [var.name for var in program.written]
    for name in written:
        watched.before_write(tensors[name])
    # On a host even a `pl.Out` keeps its contents, so nothing is borrowed there.
    return KeptTensors(tensors, read, written, watched.comparisons.is_on and not program.on_host)


def _check_owner(name: str, tensor: DeviceTensor, config: RunConfig) -> None:
    allocation = tensor.allocation(name)
    if (worker := worker_for(config)) is None:
        where = f"platform {config.platform}, device {config.device_id} and runtime {config.runtime}"
        cure = "call it inside `with worker:`, or through worker.run"
        raise BadCall(f"the DeviceTensor {name!r} requires the owning worker, and none is active for {where}: {cure}")
    if allocation.owner is not worker:
        raise BadTensor(f"the DeviceTensor {name!r} is not a live allocation owned by this worker, but by another")


def _resident(name: str, tensor: DeviceTensor, contents: torch.Tensor, dtype: DataType) -> Resident:
    """`contents` are as they were kept, since a later run of this call must not see what the call has stored."""
    undefined, (file, line) = tensor.undefined(name), tensor.allocation(name).place
    source = UndefinedSource(Loc(file or "<unknown>", line or 0), "memory is allocated on the card, and not cleared")
    memory = tensor.contents(name).data_ptr(), tensor.shape, dtype
    return Resident(to_array(contents, dtype), None if undefined is None else undefined.numpy(), source, memory)


def _spec(program: Program, param: Param, value: Any, fixed: Mapping[str, float]) -> TensorSpec | ScalarSpec:
    name = param.var.name
    if not isinstance(value, torch.Tensor if isinstance(param.var.type, TensorType) else Real):
        raise BadCall(f"the parameter {name!r} is a {param.var.type}, and is given a {type(value).__name__}")
    if not isinstance(value, torch.Tensor):
        if name in fixed and not _same_scalar(fixed[name], float(value), param.var.type.dtype):
            message = f"{program.name!r} was compiled for {name}={fixed[name]}, so a card would ignore {value}"
            raise refusal("signature.compiled-in-scalar", message, f"Compile it with {name}=pl.RUNTIME")
        return ScalarSpec(name, value)
    if not value.is_cpu:
        raise BadTensor(f"the argument {name!r} is on {value.device}: pass a CPU tensor")
    if not value.is_contiguous():
        raise BadTensor(f"the argument {name!r} is not contiguous, which the real runtime refuses: use .contiguous()")
    dtype = dtype_of(name, value).passed_as(param.var.type.dtype)
    return TensorSpec(name, list(value.shape), dtype, is_output=param.var in program.written)


def _same_scalar(compiled_in: float, given: float, dtype: DataType) -> bool:
    """0.1 is the same as `ctypes.c_float(0.1)` to a parameter that is FP32."""
    pair = [float(compiled_in), given]
    if dtype.is_float() and repr(pair[0]) != repr(pair[1]):
        pair = torch.tensor(pair, dtype=torch.float64).to(dtype.torch_dtype).tolist()
    return repr(pair[0]) == repr(pair[1])


def _why_undefined(execution: Execution, on_card: Mapping[str, DeviceTensor]) -> Iterator[Finding]:
    """Warnings of undefined elements, which the caller may never look at. A later launch may fill a card's tensor."""
    for name, undefined in execution.undefined.items():
        poison = "NaN" if execution.outputs[name].is_floating_point() else f"bytes of {_POISON:#x}"
        for finding in undefined.explain(undefined.mask):
            if name not in on_card:
                yield replace(finding, severity="warning", problem=f"{finding.problem}. They come back as {poison}")
            elif finding.kind != "unwritten":
                yield replace(finding, severity="warning")


def _copy_back(tensor: torch.Tensor, output: torch.Tensor, undefined: torch.Tensor | None) -> None:
    """Torch's own copy would wake its threads."""
    assert tensor.is_contiguous() and output.is_contiguous() and tensor.nbytes == output.nbytes
    ctypes.memmove(tensor.data_ptr(), output.data_ptr(), tensor.nbytes)
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)
    if undefined is not None:
        words = tensor.detach().view(_INTEGERS[tensor.itemsize])
        poison = bytes([0xFF if tensor.is_floating_point() else _POISON] * tensor.itemsize)
        with one_torch_thread(tensor.numel()):
            words.masked_fill_(undefined, int.from_bytes(poison, "big", signed=True))
