"""Other ways to run window and sliding attention.

Each takes a `Work` and a pass. Where a peer wants its own layout or head size, its inputs are
made that way, outside the timing.
"""

import pytest
import torch
import torch.nn.functional as F

import attnzoo
from attnzoo.backends.external import power_of_two_heads
from attnzoo.backends.flex_layout import Layout
from attnzoo.backends.halo_tiles import HaloTiles

from .cases import DEVICE, DTYPE, ON_GPU, leaf, one_pass
from .timing import seconds


def require(backend):
    if reason := attnzoo.backend_status(DEVICE)[backend]:
        pytest.skip(reason)


def _padded(work, least):
    return power_of_two_heads([torch.empty(0, work.head_dim)], least)[0].shape[1]


def natten(work, pass_):
    require("natten")
    import natten

    from attnzoo.backends.natten import LEAST_HEAD_DIM, NATTEN

    size = _padded(work, LEAST_HEAD_DIM)
    qkv = [leaf(*work.shape[:4], size).requires_grad_(pass_ != "forward") for _ in range(3)]
    why_not = NATTEN.kernels["box_attention"].why_not
    if reason := why_not(*qkv, work.bias_table(), work.box, 1.0, False):
        pytest.skip(reason)

    def run(options):
        window, dilation = work.box.rows.window, work.box.rows.dilation
        return one_pass(pass_, lambda: natten.na2d(*qkv, window, 1, dilation, **options), qkv)

    def warm_seconds(options):
        call = run(options).call
        call()
        return seconds(call, 20)

    best = {}
    if forward := natten.get_configs_for_cutlass_hopper_fna(*qkv):
        tiles = [
            {"q_tile_shape": q, "kv_tile_shape": kv, "kernel_schedule": schedule}
            for (q, kv), schedule in forward
        ]
        best = min(tiles, key=warm_seconds)
        if pass_ != "forward":
            tiles = [
                best | {"backward_q_tile_shape": q, "backward_kv_tile_shape": kv}
                for q, kv in natten.get_bwd_configs_for_cutlass_hopper_fna(*qkv)
            ]
            best = min(tiles, key=warm_seconds)
    return run(best)


def flex(work, pass_, tile):
    """Compiled, on tokens that are already in tiles, with one tile to a block."""
    from torch.nn.attention.flex_attention import flex_attention

    if not ON_GPU and pass_ != "forward":
        pytest.skip("on a CPU it has no backward pass")
    layout = Layout.of(work.box, *work.size, tile)
    mask, bias = layout.block_mask(DEVICE), work.bias_table()
    size = _padded(work, 16)
    qkv = [leaf(work.batch, work.heads, mask.seq_lengths[0], size) for _ in range(3)]
    options = {"score_mod": layout.score_mod(bias), "block_mask": mask}
    if not ON_GPU:  # its CPU kernel wants room in each list for every block
        room = (0, mask.kv_indices.shape[2])
        mask.kv_indices = F.pad(mask.kv_indices, room)
        mask.full_kv_indices = F.pad(mask.full_kv_indices, room)
    elif mask.BLOCK_SIZE[0] == 64:
        kernels = ("M", "N", "M1", "N1", "M2", "N2")
        options["kernel_options"] = {f"BLOCK_{name}": 64 for name in kernels}
    attend = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return one_pass(pass_, lambda: attend(*qkv, **options), qkv + [bias] * work.biased)


def sdpa(work, pass_):
    return _dense_tiles(work, pass_, F.scaled_dot_product_attention)


def xformers(work, pass_):
    require("xformers")
    from xformers.ops import memory_efficient_attention

    def attend(q, k, v, offsets):
        offsets = offsets.expand(-1, q.shape[1], -1, -1)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return memory_efficient_attention(q, k, v, offsets).transpose(1, 2)

    return _dense_tiles(work, pass_, attend)


def _dense_tiles(work, pass_, attend):
    size = work.head_dim + (-work.head_dim % 8 if ON_GPU else 0)
    return (_halos if work.box.sliding else _windows)(work, pass_, attend, size)


def _windows(work, pass_, attend, size):
    """Swin's attention with its roll, partition and bias look-up already paid for."""
    tokens = work.box.rows.window**2
    count = work.batch * work.size[0] * work.size[1] // tokens
    qkv = [leaf(count, tokens, work.heads, size).detach().transpose(1, 2) for _ in range(3)]
    bias, mask = leaf(1, work.heads, tokens, tokens), leaf(count, 1, tokens, tokens).detach()
    leaves = [x.requires_grad_() for x in (*qkv, bias)]
    return one_pass(pass_, lambda: attend(*qkv, bias + mask), leaves)


def _halos(work, pass_, attend, size):
    """Tiles of queries against their halos of keys, with the masks made beforehand."""
    tiling = HaloTiles(work.box, *work.size, DEVICE)
    seen = tiling.seen().flatten(0, 1).repeat(work.batch, 1, 1)[:, None]
    keys = seen.shape[3]
    # Rows are aligned in memory, or the kernels would copy the mask in every call.
    mask = torch.where(F.pad(seen, (0, -keys % 16)), 0.0, -torch.inf).to(DTYPE)
    q, k, v = (leaf(*work.shape[:4], size) for _ in range(3))
    bias = work.bias_table()

    def forward():
        offsets = mask
        if bias is not None:
            learned = tiling.bias(bias).to(DTYPE).flatten(1, 2).transpose(0, 1)
            offsets = mask + F.pad(learned, (0, -keys % 16)).repeat(work.batch, 1, 1, 1)
        tiled = (tiling.queries(q), tiling.keys(k), tiling.keys(v))
        sequences = (x.permute(0, 2, 3, 1, 4, 5).flatten(0, 2) for x in tiled)
        return attend(*sequences, offsets[..., :keys])

    return one_pass(pass_, forward, [q, k, v] + [bias] * work.biased)
