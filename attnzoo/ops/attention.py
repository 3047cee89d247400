"""Attention between pixels. q, k and v are (B, H, W, heads, head_dim), with any strides."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dispatch import operator
from .box import Box, Size, Span
from .inputs import check_weight, checked_qkv
from .precision import no_autocast, wide_dtype


def sliding_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window_size: Size = 15,
    dilation: Size = 1,
    bias: Tensor | None = None,
    *,
    scale: float | Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Neighborhood attention: each query sees the window centred on it, pushed inside at a border.

    A size is one number or (rows, columns), in pixels of the finer map.

    Args:
        q: (B, H, W, heads, head_dim).
        k, v: Likewise. Their map may be coarser or finer by a whole factor, and v of any width.
        window_size: The window's side: an odd number w of the coarser map's pixels.
        dilation: The step between its keys.
        bias: (heads, 2w-1, 2w-1), added to the logits, and indexed by query minus key.
        scale: What multiplies q·k: a number, or a (heads,) tensor. By default head_dim^-½.
        return_lse: Also returns the logits' log-sum-exp, (B, H, W, heads).
    """
    return attend_within(Box.around(window_size, dilation), q, k, v, bias, None, scale, return_lse)


def window_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window_size: Size = 8,
    shift: Size = 0,
    bias: Tensor | None = None,
    *,
    halo: Size = 0,
    zero_pad: bool = False,
    dilation: Size = 1,
    window_bias: Tensor | None = None,
    scale: float | Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention within Swin's windows, which are cut off at the map's edges.

    A size is one number or (rows, columns), in pixels of the finer map.

    Args:
        q, k, v, scale, return_lse: As for `sliding_attention`.
        window_size: The window's side.
        shift: The row and column at which a window starts.
        bias: Added to the logits, and indexed by query minus key, in pixels of the coarser map.
            With the window and its halo w and h of those, it is (heads, 2(w+h)-1, 2(w+h)-1).
        halo: How far beyond its window, on each side, a query sees keys.
        zero_pad: Puts a zero key and value at each place of a window or halo that is off the map.
        dilation: The step between a window's pixels. The other sizes then count such steps.
        window_bias: (heads, a window's queries, its keys), added to the logits. Both run by rows.
    """
    box = Box.fixed(window_size, shift, dilation=dilation, halo=halo, zero_pad=zero_pad)
    return attend_within(box, q, k, v, bias, window_bias, scale, return_lse)


def attend_within(
    box: Box,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    window_bias: Tensor | None = None,
    scale: float | Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Checks a call of either, and brings it to the one form that kernels take."""
    q, k, v = checked_qkv(q, k, v)
    box = box.between(q.shape[1:3], k.shape[1:3])
    box.check()
    if bias is not None:
        check_weight("bias", bias, box.bias_shape(q.shape[3]), q)
    if window_bias is not None:
        box, bias = _paired(box, window_bias, bias, q)
    q, number = scaled(q, scale)
    with no_autocast(q):
        result = box_attention(q, k, v, bias, box, number, return_lse)
    return result if return_lse else result[0]


def scaled(q: Tensor, scale: float | Tensor | None) -> tuple[Tensor, float]:
    """q, and the number that multiplies q·k. A tensor goes into q, so any backend trains it."""
    if not isinstance(scale, Tensor):
        return q, q.shape[-1] ** -0.5 if scale is None else float(scale)
    if scale.numel() == 1:
        return (q * scale.reshape(())).to(q.dtype), 1.0
    check_weight("scale", scale, (q.shape[3],), q)
    return (q * scale[:, None]).to(q.dtype), 1.0


def _paired(box: Box, window_bias: Tensor, bias: Tensor | None, q: Tensor) -> tuple[Box, Tensor]:
    """Both biases as one table: (heads, query row · key row, query column · key column)."""
    y, x = box
    check_weight(
        "window_bias", window_bias, (q.shape[3], y.queries * x.queries, y.keys * x.keys), q
    )
    table = window_bias.reshape(-1, y.queries, x.queries, y.keys, x.keys).transpose(2, 3)
    table = table.flatten(3).flatten(1, 2)
    if bias is not None:
        rows, columns = (_offsets_in_window(span, q.device) for span in box)
        table = table + bias[:, rows[:, None], columns]
    return Box(y._replace(paired=True), x._replace(paired=True)), table


def _offsets_in_window(span: Span, device: torch.device) -> Tensor:
    query, key = (torch.arange(count, device=device) for count in (span.queries, span.keys))
    return span.bias_index(query[:, None], key - span.halo // span.key_stride).flatten()


def _products(q: Tensor, v: Tensor, keys: int) -> tuple[Tensor, int]:
    """A result of the right shape, and the MACs of attention to this many `keys` for each query."""
    out = q.new_zeros(*q.shape[:4], v.shape[4])
    return out, (q.numel() + out.numel()) * keys


def _count(q: Tensor, k: Tensor, v: Tensor, bias: Any, box: Box, *_: Any) -> tuple[Any, int]:
    out, macs = _products(q, v, box.keys_per_query(q.shape[1], q.shape[2]))
    return (out, q.sum(-1)), macs


def _sizes(size: tuple[int, int], q: Any, k: Any, v: Any, bias: Any, box: Box, *_: Any) -> Any:
    cells = [(-(-side // span.cell), span) for side, span in zip(size, box, strict=True)]
    keys = tuple(count * span.query_stride for count, span in cells)
    return {"q": tuple(count * span.key_stride for count, span in cells), "k": keys, "v": keys}


@operator("attention", maps="q k v", count=_count, sizes=_sizes)
def box_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, box: Box, scale: float, need_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """Every query against every key, then a mask: quadratic in the pixels, and easy to check.

    Returns the output and the log-sum-exp, which a kernel may leave out unless `need_lse`.
    """
    logits = masked_logits(q, k, bias, box, scale)
    out = torch.einsum("bhijn,bnhd->bijhd", logits.softmax(-1), _with_zeros(v, box).flatten(1, 2))
    return out.to(q.dtype), logits.logsumexp(-1).permute(0, 2, 3, 1)


def masked_logits(q: Tensor, k: Tensor, bias: Tensor | None, box: Box, scale: float) -> Tensor:
    """(B, heads, H, W, keys), in float32 at least, with -inf for a key that is not seen."""
    rows, row_index = _pairs(box.rows, q.shape[1], q.device)
    columns, column_index = _pairs(box.columns, q.shape[2], q.device)
    keys = _with_zeros(k, box)
    logits = torch.einsum("bijhd,bklhd->bhijkl", q.to(keys.dtype), keys) * scale
    if bias is not None:
        logits = logits + bias.to(keys.dtype)[:, row_index[:, None, :, None], column_index[:, None]]
    return logits.masked_fill(~(rows[:, None, :, None] & columns[:, None]), -torch.inf).flatten(-2)


def _with_zeros(x: Tensor, box: Box) -> Tensor:
    down, across = _margin(box.rows), _margin(box.columns)
    return F.pad(x.to(wide_dtype(x)), (0, 0, 0, 0, across, across, down, down))


def _margin(span: Span) -> int:
    """How far off the map there are zero keys."""
    return (span.window + span.halo) // span.key_stride * span.dilation if span.zero_pad else 0


def _pairs(span: Span, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each (query, key) along one axis: whether it is seen, and its place in the bias."""
    keys, margin, dilation = span.key_length(length), _margin(span), span.dilation
    query = torch.arange(length, device=device)[:, None]
    key = torch.arange(-margin, keys + margin, device=device)
    steps = (keys - query % dilation + dilation - 1) // dilation
    same_grid = query % dilation == key % dilation
    query, key = query // dilation, key // dilation
    return same_grid & span.sees(query, key, steps), span.bias_index(query, key)


def full_attention(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float | Tensor | None = None
) -> Tensor:
    """Every query attends to every key.

    Args:
        q: (B, H, W, heads, head_dim).
        k, v: Likewise. Their map may have any size, and v any width.
        scale: As for `sliding_attention`.
    """
    q, k, v = checked_qkv(q, k, v)
    q, number = scaled(q, scale)
    return dense_attention(q, k, v, number)


def _count_dense(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, int]:
    return _products(q, v, k.shape[1] * k.shape[2])


@operator("attention", maps="q k v", count=_count_dense)
def dense_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    logits = torch.einsum("bijhd,bklhd->bhijkl", q, k) * scale
    weights = logits.flatten(-2).softmax(-1).view_as(logits)
    return torch.einsum("bhijkl,bklhd->bijhd", weights, v)
