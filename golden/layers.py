"""The layers round attention in a decoder. Results are FP32 or wider."""

import torch

from golden.precision import widen


def rms_norm(x: torch.Tensor, gain: torch.Tensor, epsilon: float) -> torch.Tensor:
    x = widen(x)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * gain


def rope_tables(positions: int, head_dim: int, base: float = 10000.0) -> tuple[torch.Tensor, torch.Tensor]:
    """Cosines and sines, `[positions, head_dim / 2]` in FP32."""
    frequencies = base ** -(torch.arange(0, head_dim, 2, dtype=torch.float64) / head_dim)
    angles = torch.outer(torch.arange(positions, dtype=torch.float64), frequencies)
    return angles.cos().float(), angles.sin().float()


def rope(x: torch.Tensor, positions: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """`x` is `[tokens, heads, head_dim]`. Element `i` of a head is rotated with element `i + head_dim / 2`."""
    x = widen(x)
    cos, sin = (table[positions.long(), None].repeat(1, 1, 2) for table in (cos, sin))
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def swiglu(x: torch.Tensor, gate_weight: torch.Tensor, up_weight: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.silu(matmul(x, gate_weight)) * matmul(x, up_weight)


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return widen(a) @ widen(b)


def softmax(x: torch.Tensor) -> torch.Tensor:
    return torch.softmax(widen(x), dim=-1)
