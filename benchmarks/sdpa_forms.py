"""A block's mathematics as its authors would write it: torch's layers, a partition, and SDPA."""

import math
import re
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import torch
import torch.nn.functional as F

import attnzoo
from attnzoo.backends.halo_tiles import HaloTiles
from attnzoo.dispatch import Kernel, use_kernels

from .targets import EXAMPLE

DIM = 180
GUIDE = Path(__file__).parents[1] / "docs" / "guides" / "new-attention.md"


def build(name):
    """A block at SwinIR's width: one of ours, or the guide's example."""
    if name == EXAMPLE:
        examples = re.findall(r"^```python\n(.*?)^```", GUIDE.read_text("utf-8"), re.S | re.M)
        exec(next(code for code in examples if EXAMPLE in code), {"__name__": EXAMPLE})
    return attnzoo.build_at(name, DIM, layer_index=1)


@contextmanager
def on_sdpa():
    """Within this, a block runs its plain formula, and its attention is SDPA."""
    kernels = use_kernels(box_attention=Kernel(windows), pruned_attention=Kernel(best_keys))
    with attnzoo.use_backend("reference"), kernels:
        yield


def windows(q, k, v, bias, box, scale, _need_lse=False):
    """`box_attention` for fixed windows that divide the map. Only a halo may not be shifted."""
    (batch, height, width, heads, _), (y, x) = q.shape, box
    queries, (keys, values) = _partition(q, box, False), (_partition(t, box, True) for t in (k, v))
    index, offsets = _tables(box, height, width, batch, q.device, q.dtype)
    if bias is not None:
        learned = bias.flatten(1)[None, :, index].to(q.dtype)
        offsets = learned if offsets is None else learned + offsets
    out = F.scaled_dot_product_attention(*_one_width(queries, keys, values), offsets, scale=scale)
    out = out[..., : v.shape[4]].unflatten(2, (y.queries, x.queries))
    out = out.unflatten(0, (batch, height // y.queries, width // x.queries))
    out = out.permute(0, 1, 4, 2, 5, 3, 6).reshape(batch, height, width, heads, -1)
    shift = y.shift // y.query_stride, x.shift // x.query_stride
    return out.roll(shift, (1, 2)) if any(shift) else out, None


def best_keys(q, k, v, bias, box, keys, scale):
    """Top-k attention on tiles and halos. SDPA would only compute the logits a second time."""
    tiling = HaloTiles(box, q.shape[1], q.shape[2], q.device)
    index, kind = _patterns(box, q.shape[1], q.shape[2], q.device)
    table = q.new_zeros(box.bias_shape(1)) if bias is None else bias.to(q.dtype)
    table = F.pad(table.flatten(1), (0, 1), value=-torch.inf)
    offsets = table[:, index].index_select(1, kind.flatten()).unflatten(1, kind.shape)
    logits = (tiling.queries(q * scale) @ tiling.keys(k).mT).add_(offsets)
    cutoff = logits.detach().topk(keys, sorted=False).values.amin(-1, keepdim=True)
    weights = logits.masked_fill_(logits < cutoff, -torch.inf).softmax(-1)
    return tiling.scatter(weights @ tiling.keys(v))


@lru_cache(8)
def _patterns(box, height, width, device):
    """The few patterns of bias entries that tiles have, and each tile's. The last entry hides."""
    tiling, entries = HaloTiles(box, height, width, device), math.prod(box.bias_shape(1))
    index = tiling.bias(torch.arange(entries, device=device).view(box.bias_shape(1)))[0]
    index = index.masked_fill(~tiling.seen(), entries)
    patterns, kind = index.flatten(0, 1).unique(dim=0, return_inverse=True)
    return patterns, kind.view(index.shape[:2])


def _one_width(*inputs):
    """SDPA's fast kernels need that, and on a GPU a multiple of 8."""
    width = max(t.shape[-1] for t in inputs)
    width += -width % 8 if inputs[0].is_cuda else 0
    return [t if t.shape[-1] == width else F.pad(t, (0, width - t.shape[-1])) for t in inputs]


def _partition(t, box, of_keys):
    """(windows, heads, tokens, head_dim)"""
    strides = [span.key_stride if of_keys else span.query_stride for span in box]
    (tall, down, top), (wide, across, left) = (
        (span.window // stride, span.shift // stride, span.halo // stride * of_keys)
        for span, stride in zip(box, strides, strict=True)
    )
    t = t.roll((-down, -across), (1, 2)) if down or across else t
    if top or left:
        t = F.pad(t, (0, 0, 0, 0, left, left, top, top))
        t = t.unfold(1, tall + 2 * top, tall).unfold(2, wide + 2 * left, wide)
        t = t.permute(0, 1, 2, 5, 6, 3, 4)
    else:
        t = t.unflatten(2, (-1, wide)).unflatten(1, (-1, tall)).transpose(2, 3)
    return t.flatten(3, 4).flatten(0, 2).transpose(1, 2)


@lru_cache(8)
def _tables(box, height, width, batch, device, dtype):
    """Each pair's entry in the bias, and the windows' mask if there is any. Both are kept."""
    entries, seen = [], []
    for span, length in zip(box, (height, width), strict=True):
        assert length % span.queries == 0 and span.dilation == 1 and not (span.shift and span.halo)
        start = torch.arange(length // span.queries)[:, None, None] * span.window + span.shift
        query = start // span.query_stride + torch.arange(span.queries)[:, None]
        key = (start - span.halo) // span.key_stride + torch.arange(span.keys)
        steps = torch.tensor(span.key_length(length))
        entries.append(span.bias_index(query[0], key[0]))
        seen.append(span.sees(query % length, key % steps if span.shift else key, steps))
    index = entries[0][:, None, :, None] * box.columns.bias_side + entries[1][:, None]
    index = index.flatten(2).flatten(0, 1).to(device)
    both = seen[0][:, None, :, None, :, None] & seen[1][:, None, :, None]
    mask = torch.where(both, 0.0, -torch.inf).view(-1, 1, *index.shape).repeat(batch, 1, 1, 1)
    return index, None if both.all() else mask.to(device, dtype)
