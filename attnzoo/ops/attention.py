"""Attention between pixels. q, k and v are (B, H, W, heads, head_dim), with any strides."""

from typing import Any

import torch
from torch import Tensor

from ..dispatch import operator
from .box import Box
from .precision import compute_dtype, no_autocast, wide_dtype


def sliding_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window_size: int = 15,
    dilation: int = 1,
    bias: Tensor | None = None,
    *,
    scale: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Neighborhood attention: each query sees the window centred on it, pushed inside at a border.

    Args:
        q, k, v: Each (B, H, W, heads, head_dim).
        window_size: The window's side, an odd number w.
        dilation: The step between its keys.
        bias: (heads, 2w-1, 2w-1), added to the logits, and indexed by query minus key.
        scale: What multiplies q·k; by default head_dim^-½.
        return_lse: Also returns the logits' log-sum-exp, (B, H, W, heads).
    """
    return _attend(q, k, v, bias, Box(window_size, True, 0, dilation), scale, return_lse)


def window_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window_size: int = 8,
    shift: int = 0,
    bias: Tensor | None = None,
    *,
    scale: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention within Swin's windows, which are cut off at the map's edges.

    Args:
        q, k, v: Each (B, H, W, heads, head_dim).
        window_size: The window's side.
        shift: The row and column at which a window starts.
        bias, scale, return_lse: As for `sliding_attention`.
    """
    return _attend(q, k, v, bias, Box(window_size, False, shift), scale, return_lse)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, box: Box, scale: float | None, lse: bool
) -> Any:
    box.check()
    q, k, v = _checked(q, k, v)
    if k.shape != q.shape:
        raise ValueError(f"q and k must have one shape, not {tuple(q.shape)} and {tuple(k.shape)}")
    table = box.bias_shape(q.shape[3])
    if bias is not None and (bias.shape != table or bias.device != q.device):
        raise ValueError(
            f"bias must be {table} on {q.device}, not {tuple(bias.shape)} on {bias.device}"
        )
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    with no_autocast(q):
        result = box_attention(q, k, v, bias, box, scale, lse)
    return result if lse else result[0]


def _checked(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The three inputs, cast as autocast would cast them."""
    if q.ndim != 5 or k.shape != v.shape or k.shape[3:] != q.shape[3:]:
        shapes = [tuple(x.shape) for x in (q, k, v)]
        raise ValueError(f"q, k and v must be (B, H, W, heads, head_dim) alike, not {shapes}")
    q, k, v = q.to(compute_dtype(q)), k.to(compute_dtype(k)), v.to(compute_dtype(v))
    if not (q.is_floating_point() and q.dtype == k.dtype == v.dtype):
        raise ValueError(f"q, k and v need one float type, not {q.dtype}, {k.dtype}, {v.dtype}")
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v need one device, not {q.device}, {k.device}, {v.device}")
    return q, k, v


def _count(q: Tensor, k: Tensor, v: Tensor, bias: Any, box: Box, *_: Any) -> tuple[Any, int]:
    return (v.clone(), v.sum(-1)), 2 * q.numel() * box.keys_per_query(q.shape[1], q.shape[2])


@operator("attention", maps="q k v", count=_count)
def box_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, box: Box, scale: float, need_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """Every query against every key, then a mask: quadratic in the pixels, and easy to check.

    Returns the output and the log-sum-exp, which a kernel may leave out unless `need_lse`.
    """
    dtype, wide = q.dtype, wide_dtype(q)
    rows, row_index = _pairs(box, q.shape[1], q.device)
    columns, column_index = _pairs(box, q.shape[2], q.device)
    logits = torch.einsum("bijhd,bklhd->bhijkl", q.to(wide), k.to(wide)) * scale
    if bias is not None:
        logits = logits + bias.to(wide)[:, row_index[:, None, :, None], column_index[:, None]]
    logits = logits.masked_fill(~(rows[:, None, :, None] & columns[:, None]), -torch.inf)
    weights = logits.flatten(-2).softmax(-1).view_as(logits)
    out = torch.einsum("bhijkl,bklhd->bijhd", weights, v.to(wide))
    return out.to(dtype), logits.flatten(-2).logsumexp(-1).permute(0, 2, 3, 1)


def _pairs(box: Box, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each (query, key) along one axis: whether it is seen, and its place in the bias."""
    position = torch.arange(length, device=device)
    step, grid = position // box.dilation, position % box.dilation
    same_grid = grid[:, None] == grid
    seen = same_grid & box.sees(step[:, None], step, same_grid.sum(1, keepdim=True))
    return seen, box.bias_index(step[:, None], step)


def full_attention(q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None) -> Tensor:
    """Every query attends to every key.

    Args:
        q: (B, H, W, heads, head_dim).
        k, v: The same, but their map may have another size.
        scale: What multiplies q·k; by default head_dim^-½.
    """
    q, k, v = _checked(q, k, v)
    return dense_attention(q, k, v, q.shape[-1] ** -0.5 if scale is None else float(scale))


def _count_dense(q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, int]:
    return q.clone(), 2 * q.numel() * k.shape[1] * k.shape[2]


@operator("attention", maps="q k v", count=_count_dense)
def dense_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    logits = torch.einsum("bijhd,bklhd->bhijkl", q, k) * scale
    weights = logits.flatten(-2).softmax(-1).view_as(logits)
    return torch.einsum("bhijkl,bklhd->bijhd", weights, v)
