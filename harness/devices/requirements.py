"""Can this test run here? The questions behind the markers `arch` and `requires_op`, each with its own answer.

1. Is the device present, and of the right architecture?
2. Is the op defined?
3. Has it a kernel for this kind of device?
4. Was that kernel built for this chip? Only a launch shows it, so the test's own launch answers.
"""

import re
from collections.abc import Sequence

from harness.core.names import did_you_mean
from harness.core.platforms import SIM_PLATFORM_IDS, arch_of
from harness.core.torch_private import has_kernel
from harness.devices.discovery import DeviceError, discover, find_devices
from harness.devices.wire import resolve_op

_PLAIN_ARCHS = ("a2a3", "a5", "cpu")
_GPU_ARCHS = [f"sm{number}" for number in (50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 88, 89, 90)] + [
    f"sm{number}" for number in (100, 101, 103, 110, 120, 121)
]
_SM = re.compile(r"sm([0-9]{1,2})([0-9])(\+?)")
_DISPATCH_KEYS = {"cuda": "CUDA", "npu": "PrivateUse1"}
_COMPOSITE_KEYS = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


def check_arch_names(names: Sequence[object]) -> None:
    """Raise ValueError for a name that no device has: a misspelt one would skip its test for ever."""
    if not names:
        raise ValueError("arch needs at least one name, such as 'a5' or 'sm80'")
    for name in names:
        gpu = _SM.fullmatch(name) if isinstance(name, str) else None
        is_future = gpu is not None and 12 < int(gpu[1]) < 30
        if name not in _PLAIN_ARCHS and not (gpu and (gpu[0].rstrip("+") in _GPU_ARCHS or is_future)):
            raise ValueError(
                f"unknown architecture {name!r}{did_you_mean(str(name), [*_PLAIN_ARCHS, *_GPU_ARCHS]) or '.'} "
                f"Valid: {', '.join(_PLAIN_ARCHS)}, a CUDA one such as sm80, or sm80+ for that one and all later"
            )


def fits(arch: str, names: Sequence[str]) -> bool:
    """`sm80` fits what an sm80 binary runs on, which is sm80 to sm89. `sm80+` fits later generations too."""
    have = _SM.fullmatch(arch)
    for name in names:
        want = _SM.fullmatch(name)
        if have and want and (want[3] or have[1] == want[1]) and int(have[1] + have[2]) >= int(want[1] + want[2]):
            return True
    return arch in names


def arch_skip_reason(names: Sequence[str], platform: str, ids: Sequence[int] | None = None) -> str | None:
    check_arch_names(names)
    needs = f"needs architecture {' or '.join(names)}"
    if platform not in _DISPATCH_KEYS:
        if fits(arch_of(platform), names) or ("cpu" in names and platform in SIM_PLATFORM_IDS):
            return None  # Beside a simulator, native callables run on the CPU.
        reason = f"{needs}; the platform is {platform}"
        if all(map(_SM.fullmatch, names)):
            reason += ": use --platform cuda" if discover("cuda")[0] else " and this host has no CUDA GPU"
        return reason
    try:
        devices = find_devices(platform, ids)
    except DeviceError as error:
        return f"{needs}; {error}"
    if any(fits(device.arch, names) for device in devices):
        return None
    return f"{needs}; this host has {', '.join(dict.fromkeys(f'{d.name} ({d.arch})' for d in devices))}"


def check_op_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"\w+::\w+(\.\w+)?", name):
        raise ValueError(f"requires_op takes 'namespace::op' or 'namespace::op.overload', not {name!r}")


def op_skip_reason(name: str, platform: str, ids: Sequence[int] | None = None) -> str | None:
    """Asked in this process, where the test's imports have registered their ops. It opens no device.

    Beside a PyPTO platform torch runs on the host, so there the op needs a CPU kernel.
    """
    check_op_name(name)
    if platform in _DISPATCH_KEYS:
        try:
            find_devices(platform, ids)
        except DeviceError as error:
            return f"op {name} has no device to run on: {error}"
    try:
        op = resolve_op(name)
        overloads = [op] if "." in name else [getattr(op, overload) for overload in op.overloads()]
    except AttributeError:
        return f"op {name} is not defined: it is not in this build, or its library has not been imported"
    key = _DISPATCH_KEYS.get(platform, "CPU")
    if any(has_kernel(overload.name(), (key, *_COMPOSITE_KEYS)) for overload in overloads):
        return None
    return f"op {name} is defined, but has no {key} kernel"
