"""GE-ViT's attention. Lifted tensors are (B, H, W, orientations, heads, head_dim)."""

from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..dispatch import operator, transformed
from .attention import sliding_attention
from .box import Span
from .precision import no_autocast, wide_dtype

# The literal form takes its queries in pieces of about this many logits and gathered keys. Their
# number is bounded, since each has a gradient as large as all the keys.
_PIECE, _MOST_PIECES = 2**22, 64
_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)

Part = tuple[Tensor, Tensor]
"""An attention's output over some of its keys, and their log-sum-exp."""


def lifting_attention(q: Tensor, k: Tensor, v: Tensor, biases: Tensor, scale: float) -> Tensor:
    """One sliding attention for each table in `biases`, (orientations, heads, 2w-1, 2w-1)."""
    window = (biases.shape[-1] + 1) // 2
    return torch.stack([sliding_attention(q, k, v, window, 1, x, scale=scale) for x in biases], 3)


@operator("fused attention", maps="q k v")
def group_attention(q: Tensor, k: Tensor, v: Tensor, biases: Tensor, scale: float) -> Tensor:
    """Each lifted query attends to every orientation of the pixels in its window.

    `biases[s, h]` is the (heads, 2w-1, 2w-1) table of orientation h for its keys in orientation
    h + s, counted round. So one call serves all the queries, with orientations as more heads.
    """
    count, heads = q.shape[3:5]
    window, queries = (biases.shape[-1] + 1) // 2, q.flatten(3, 4)
    # Laid twice end to end, the keys of every call are a view.
    keys, values = (torch.cat([x, x[:, :, :, :-1]], 3).flatten(3, 4) for x in (k, v))
    tables = biases.flatten(1, 2).unbind()

    def part(step: int) -> Part:
        k, v = (x.narrow(3, step * heads, count * heads) for x in (keys, values))
        bias = tables[step]
        return sliding_attention(queries, k, v, window, 1, bias, scale=scale, return_lse=True)

    if torch.is_grad_enabled():  # which keeps every part anyway
        out = _weighted_sum([part(step) for step in range(count)])
    else:
        out, lse = part(0)
        for step in range(1, count):
            out, lse = _absorb(out, lse, *part(step))
    return out.to(q.dtype).unflatten(3, (count, heads))


def _absorb(out: Tensor, lse: Tensor, other: Tensor, other_lse: Tensor) -> Part:
    """Both parts as one. It overwrites `out`."""
    share = (other_lse - lse).sigmoid()[..., None]
    return out.to(share.dtype).lerp_(other.to(share.dtype), share), torch.logaddexp(lse, other_lse)


def _weighted_sum(parts: list[Part]) -> Tensor:
    shares = torch.stack([lse for _, lse in parts]).softmax(0)[..., None].unbind()
    total = parts[0][0] * shares[0]
    for (out, _), share in zip(parts[1:], shares[1:], strict=True):
        total = total.addcmul(out, share)
    return total


def literal_attention(
    q: Tensor, k: Tensor, v: Tensor, position: Tensor, cells: Tensor, slots: Tensor, scale: float
) -> Tensor:
    """The paper's form: a softmax for each output and query orientation, summed over the second.

    `position`, (slots, 2w-1, 2w-1, heads, head_dim), is added to the keys. Output orientation h
    reads cell `cells[h, offset]` of slot `slots[h, query orientation, key orientation]`.
    """
    height, width, count, heads, size = q.shape[1:]
    side, wide = position.shape[1], wide_dtype(q)
    neighbours = _neighbours(Span((side + 1) // 2, True), height, width, q.device)
    queries, keys, values = (x.to(wide).flatten(1, 2) for x in (q, k, v))
    table = position.to(wide).flatten(0, 2).permute(1, 2, 0)

    def attend(queries: Tensor, pixels: Tensor, offsets: Tensor, seen: Tensor) -> Tensor:
        queries = (queries * scale).permute(0, 3, 1, 2, 4)
        near_keys, near_values = _windows(keys, pixels), _windows(values, pixels)
        # Neither product depends on the output's orientation, which only chooses among the second.
        content = (queries @ near_keys.transpose(3, 4)).unflatten(4, (count, pixels.shape[1]))
        content = content.masked_fill(~seen[:, None, None], -torch.inf).flatten(4)
        by_place = (queries.flatten(2, 3) @ table).unflatten(2, queries.shape[2:4])
        results = []
        for turned, chosen in zip(cells, slots, strict=True):
            places = (chosen[:, :, None] * side**2 + turned[offsets][:, None, None]).flatten(2)
            weights = (content + by_place.gather(4, places.expand_as(content))).softmax(4)
            results.append(weights.sum(3, keepdim=True) @ near_values)
        return torch.cat(results, 3).permute(0, 2, 3, 1, 4)

    with no_autocast(q):
        held = q.shape[0] * height * width * count * heads * side**2 * (count + size // 2)
        if torch.compiler.is_compiling() or transformed() or held <= _PIECE:
            out = attend(queries, *neighbours)
        else:
            pieces = min(held // _PIECE + 1, _MOST_PIECES)
            parts = zip(
                queries.chunk(pieces, 1), *(x.chunk(pieces) for x in neighbours), strict=True
            )
            out = torch.cat([_recomputed(attend, *part) for part in parts], 1)
    return out.unflatten(1, (height, width)).to(q.dtype)


def _windows(x: Tensor, pixels: Tensor) -> Tensor:
    """(B, heads, pixels, orientations · w², head_dim)"""
    near = x.index_select(1, pixels.flatten()).unflatten(1, pixels.shape)
    return near.permute(0, 4, 1, 3, 2, 5).flatten(3, 4)


def _neighbours(
    span: Span, height: int, width: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """For (pixels, w²) keys: where each is, its offset's cell, and whether it is on the map."""

    def axis(length: int) -> tuple[Tensor, Tensor, Tensor]:
        query = torch.arange(length, device=device)[:, None]
        key = span.first_key(query, query[-1] + 1) + torch.arange(span.window, device=device)
        return key.clamp(max=length - 1), span.bias_index(query, key), key < length

    y, cell_y, seen_y = (each[:, None, :, None] for each in axis(height))
    x, cell_x, seen_x = (each[:, None] for each in axis(width))
    pairs = y * width + x, cell_y * (2 * span.window - 1) + cell_x, seen_y & seen_x
    pixels, cells, seen = (each.flatten(2).flatten(0, 1) for each in pairs)
    return pixels, cells, seen
