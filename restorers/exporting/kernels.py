"""The operators as they are exported.

Traced as it stands, attention would hold all its logits at once: gigabytes for sliding windows at
512×512, and the square of the pixels for `global`.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnzoo.dispatch import Kernel, use_kernels
from attnzoo.ops.box import Box
from attnzoo.ops.channel import EPSILON, channel_weights
from attnzoo.ops.topk import best_only
from restorers.exporting.repeats import Repeats
from restorers.exporting.steps import looped, shared_out, take, unrolled
from restorers.exporting.tiles import tiled_attention

QUERIES_AT_ONCE = 64
FEW_KEYS = 256  # whose logits take no more memory than a window's


def exported_kernels(repeats: Repeats) -> AbstractContextManager[Any]:
    def box_attention(*args: Any) -> tuple[Tensor, Tensor | None]:
        out, need_lse = repeats.call("box", tiled_attention, *args), args[-1]
        return (out[..., :-1], out[..., -1]) if need_lse else (out, None)

    return use_kernels(
        box_attention=Kernel(box_attention),
        pruned_attention=Kernel(_pruned_attention),
        listed_attention=Kernel(_listed_attention),
        dense_attention=Kernel(_dense_attention),
        channel_attention=Kernel(_channel_attention),
    )


def _pruned_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, box: Box, keys: int, scale: float
) -> Tensor:
    return tiled_attention(q, k, v, bias, box, scale, prune=partial(best_only, keys=keys))


def _listed_attention(
    q: Tensor, k: Tensor, v: Tensor, index: Tensor, bias: Tensor | None, scale: float
) -> Tensor:
    batch, height, width, heads, size = q.shape
    places, total = k.shape[1] * k.shape[2], batch * height * width
    filled = (index >= 0) & (index < places)
    starts = torch.arange(batch).view(-1, 1, 1, 1, 1) * places
    index = (torch.where(filled, index, 0) + starts) * heads
    # A number of slots that depends on the image has no best number of steps.
    slots = index.shape[4] if isinstance(index.shape[4], int) else FEW_KEYS
    numbers = shared_out(total, heads * slots * max(size, v.shape[4]))
    q, index, filled = (x.flatten(0, 2) for x in (q * scale, index, filled))
    k, v, biases = k.flatten(0, 3), v.flatten(0, 3), None if bias is None else bias.flatten(0, 2)

    def attend(step: Tensor) -> Tensor:
        own = take(numbers, step)
        near = take(index, own) + torch.arange(heads)[:, None]
        logits = (take(k, near) @ take(q, own)[..., None])[..., 0]
        logits = logits if biases is None else logits + take(biases, own)
        logits = torch.where(take(filled, own), logits, -torch.inf)
        # Not by their maximum, as in `slot_weights`: OpenVINO's is never -inf.
        has_key = (logits != -torch.inf).any(-1, keepdim=True)
        return torch.where(has_key, logits.softmax(-1), 0)[:, :, None] @ take(v, near)

    pixels = torch.arange(total).view(batch, height, width)
    return take(unrolled(attend, len(numbers))[:, :, 0], pixels)


def _dense_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    count, queries = q.shape[1] * q.shape[2], q.flatten(1, 2)
    keys, values = (k * scale).flatten(1, 2).permute(0, 2, 3, 1), v.flatten(1, 2).transpose(1, 2)

    def attend(queries: Tensor) -> Tensor:
        return (queries.transpose(1, 2) @ keys).softmax(-1) @ values

    if isinstance(keys.shape[3], int) and keys.shape[3] <= FEW_KEYS:
        return attend(queries).transpose(1, 2).unflatten(1, q.shape[1:3])

    def some(step: Tensor) -> Tensor:
        own = (step * QUERIES_AT_ONCE + torch.arange(QUERIES_AT_ONCE)).clamp(max=count - 1)
        return attend(queries.index_select(1, own)).permute(2, 0, 1, 3)

    out = looped(some, (count + QUERIES_AT_ONCE - 1) // QUERIES_AT_ONCE)
    return take(out, torch.arange(count).view(q.shape[1:3])).permute(2, 0, 1, 3, 4)


def _channel_attention(q: Tensor, k: Tensor, v: Tensor, temperature: Tensor, bias: Any) -> Tensor:
    """Sums each row first: ONNX Runtime's one running sum over a large map loses digits."""
    products = (q.permute(0, 1, 3, 4, 2) @ k.transpose(2, 3)).sum(1)
    q_length, k_length = (x.square().sum(2).sum(1).sqrt().clamp(min=EPSILON) for x in (q, k))
    cosines = products / q_length[..., None] / k_length[:, :, None]
    mixed = v.flatten(1, 2).transpose(1, 2) @ channel_weights(cosines, temperature, bias).mT
    return mixed.transpose(1, 2).unflatten(1, v.shape[1:3])
