"""The checks that the operators share for their inputs."""

import torch
from torch import Tensor

from .precision import compute_dtype


def checked_qkv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The three inputs, cast as autocast would cast them."""
    if not (
        q.ndim == k.ndim == v.ndim == 5
        and k.shape[:4] == v.shape[:4]
        and (q.shape[0], *q.shape[3:]) == (k.shape[0], *k.shape[3:])
        and q.shape[4] > 0
    ):
        raise ValueError(
            "q, k and v must be (B, H, W, heads, head_dim), with one B and heads, one head_dim in "
            f"q and k, and one map in k and v, not {[tuple(x.shape) for x in (q, k, v)]}"
        )
    q, k, v = q.to(compute_dtype(q)), k.to(compute_dtype(k)), v.to(compute_dtype(v))
    if not (q.is_floating_point() and q.dtype == k.dtype == v.dtype):
        raise ValueError(f"q, k and v need one float type, not {q.dtype}, {k.dtype}, {v.dtype}")
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v need one device, not {q.device}, {k.device}, {v.device}")
    return q, k, v


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def check_weight(name: str, weight: Tensor, shape: tuple[int, ...], q: Tensor) -> None:
    check_tensor(name, weight)
    if weight.shape != shape or weight.device != q.device:
        raise ValueError(
            f"{name} must be {shape} on {q.device}, not {tuple(weight.shape)} on {weight.device}"
        )
    if weight.dtype == torch.bool:  # SDPA would take it for a mask
        raise ValueError(f"{name} must be floats, not torch.bool: it is no mask")
