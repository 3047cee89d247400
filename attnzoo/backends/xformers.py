"""The xformers package's memory-efficient attention, which runs only on a GPU."""

import torch
import torch.nn.functional as F
import xformers.ops
from torch import Tensor

from ..dispatch import register_backend
from ..ops.box import Box
from .external import why_not_inputs
from .halo_tiles import HaloTiles

ALIGNMENT = 8  # of a head's channels, and of a row of the bias
NEWEST_GPU = (9, 0)
MAX_BATCH = 2**16 - 1  # its kernels put the batch on a grid's last axis


def why_unavailable(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "xformers has attention only for a GPU"
    if torch.cuda.get_device_capability(device) > NEWEST_GPU:
        return "its kernels that take a bias need a GPU of compute capability 9.0 or less"
    if not hasattr(xformers.ops, "memory_efficient_attention"):
        return (
            f"xformers {xformers.__version__} keeps its attention in mslk, which is missing or "
            "is PyPI's empty placeholder; install mslk from PyTorch's index, or xformers 0.0.35"
        )
    return None


XFORMERS = register_backend("xformers", why_unavailable)


def _attend(inputs: list[Tensor], offsets: Tensor | None, scale: float) -> Tensor:
    """On (B, tokens, heads, head_dim) inputs, whose heads it pads."""
    q, k, v = (F.pad(x, (0, -x.shape[-1] % ALIGNMENT)).contiguous() for x in inputs)
    out = xformers.ops.memory_efficient_attention(q, k, v, offsets, scale=scale)
    return out[..., : inputs[2].shape[-1]]


def _why_not_box(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, box: Box, scale: float, need_lse: bool
) -> str | None:
    if need_lse:
        return "its differentiable call returns no log-sum-exp"
    return why_not_inputs(q, v)


@XFORMERS.kernel("box_attention", _why_not_box)
def _box_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, box: Box, scale: float, need_lse: bool
) -> tuple[Tensor, None]:
    """Each tile is one sequence, whose mask and bias are added to its logits."""
    batch, height, width, heads, _ = q.shape
    tiling = HaloTiles(box, height, width, q.device)
    seen = tiling.seen()
    learned = q.new_zeros(()) if bias is None else tiling.bias(bias.float()).to(q.dtype)
    # Finite, because a kernel's first block of keys may be wholly masked.
    offsets = torch.where(seen[None], learned, torch.finfo(q.dtype).min / 2)
    offsets = F.pad(offsets.permute(1, 2, 0, 3, 4), (0, -seen.shape[3] % ALIGNMENT))
    offsets = offsets.expand(batch, -1, -1, -1, -1, -1).flatten(0, 2).contiguous()
    offsets = offsets[..., : seen.shape[3]].expand(-1, heads, -1, -1)
    tiled = (tiling.queries(q), tiling.keys(k), tiling.keys(v))
    sequences = [x.permute(0, 2, 3, 4, 1, 5).flatten(0, 2) for x in tiled]
    parts = zip(*(x.split(MAX_BATCH) for x in (*sequences, offsets)), strict=True)
    out = torch.cat([_attend(inputs, part, scale) for *inputs, part in parts])
    out = out.unflatten(0, (batch, *seen.shape[:2])).permute(0, 4, 1, 2, 3, 5)
    return tiling.scatter(out), None


@XFORMERS.kernel("dense_attention", lambda q, k, v, _: why_not_inputs(q, v))
def _dense_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    return _attend([x.flatten(1, 2) for x in (q, k, v)], None, scale).unflatten(1, q.shape[1:3])
