"""With the same weights, our blocks give what spandrel's layers of the published models give."""

import math
from types import SimpleNamespace

import pytest
import torch

import attnzoo
from attnzoo.testing import perturb

pytestmark = pytest.mark.filterwarnings("ignore:torch.meshgrid")


@pytest.fixture(autouse=True)
def _in_float64():
    torch.set_default_dtype(torch.float64)
    with torch.no_grad():
        yield
    torch.set_default_dtype(torch.float32)


def arch(path, package="spandrel"):
    model, _, file = path.partition(".")
    return pytest.importorskip(f"{package}.architectures.{model}.__arch.{file}")


def copy(ours, theirs):
    ours.load_state_dict(theirs.state_dict())


def as_table(flat):
    """From Swin's (offsets, heads)."""
    side = math.isqrt(len(flat))
    return flat.T.reshape(-1, side, side)


def assert_same(block, x, wanted):
    torch.testing.assert_close(block(x), wanted.reshape(x.shape), atol=1e-10, rtol=0)


def test_overlapping_is_hats_ocab():
    hat, x = arch("HAT.HAT"), torch.randn(2, 16, 24, 12)
    theirs = perturb(hat.OCAB(12, (16, 24), 8, 0.5, 2))
    theirs.norm1, theirs.mlp.forward = torch.nn.Identity(), torch.zeros_like
    index = hat.HAT.calculate_rpi_oca(SimpleNamespace(window_size=8, overlap_ratio=0.5))
    block = attnzoo.build("hat", 12, num_heads=2, window_size=8)
    copy(block.qkv, theirs.qkv), copy(block.proj, theirs.proj)
    # HAT's index wraps round its table, so read each offset's entry through it.
    query, key = torch.arange(8)[:, None], torch.arange(-2, 10)
    place = query - key + 9
    entries = theirs.relative_position_bias_table[index].view(8, 8, 12, 12, 2).movedim(4, 0)
    block.bias[:, place[:, None, :, None], place[:, None]] = entries
    assert_same(block, x, theirs(x.flatten(1, 2), (16, 24), index) - x.flatten(1, 2))


@pytest.mark.parametrize("shifted", [False, True])
def test_rectangle_is_dats_spatial_attention(shifted):
    sizes = {"reso": 16, "split_size": [4, 8], "shift_size": [2, 4], "b_idx": 2 * shifted}
    theirs = arch("DAT.DAT").Adaptive_Spatial_Attention(128, 4, qkv_bias=True, **sizes)
    theirs = perturb(theirs).double().eval()
    # Without the convolution beside the attention, and with its gate open.
    theirs.dwconv.forward = torch.zeros_like
    theirs.channel_interaction.forward = lambda x: torch.full_like(x[:, :, :1, :1], torch.inf)
    block = attnzoo.build("dat", 128, num_heads=4, window_size=(4, 8), shifted=shifted)
    copy(block.qkv, theirs.qkv), copy(block.proj, theirs.proj)
    for ours, half in zip(block.shapes, theirs.attns, strict=True):
        weights = list(half.pos.parameters())[:-1]
        for target, weight in zip(ours.position.parameters(), weights, strict=True):
            target.copy_(weight)
    x = torch.randn(2, 16, 24, 128)
    assert_same(block, x, theirs(x.flatten(1, 2), 16, 24))


@pytest.mark.parametrize("shift", [0, 4])
def test_permuted_is_srformers_psa(shift):
    srformer, x = arch("SRFormer.SRFormer", "spandrel_extra_arches"), torch.randn(2, 16, 24, 24)
    theirs = perturb(srformer.PSA_Block(24, (16, 24), 3, window_size=8, shift_size=shift))
    theirs.norm1, theirs.mlp.forward = torch.nn.Identity(), lambda x, _: torch.zeros_like(x)
    block = attnzoo.build("srformer", 24, num_heads=3, window_size=8, shifted=shift > 0)
    for name in ("q", "kv", "proj"):
        copy(getattr(block, name), getattr(theirs.attn, name))
    block.coarse_bias.copy_(as_table(theirs.attn.relative_position_bias_table))
    assert_same(block, x, theirs(x.flatten(1, 2), (16, 24)) - x.flatten(1, 2))


@pytest.mark.parametrize(("layer", "stride"), [(0, 2), (1, 4), (2, 4), (3, 2)])
def test_anchored_is_grls_stripe_attention(layer, stride, monkeypatch):
    grl, helpers = arch("GRL.mixed_attn_block_efficient"), arch("GRL.ops")
    x, size, stripe = torch.randn(2, 16, 32, 12), (16, 32), [16, 8] if layer % 2 else [8, 16]
    theirs = grl.AnchorStripeAttention(
        *(size, stripe, [None, None], layer >= 2, 2),
        anchor_window_down_factor=stride,
        args=SimpleNamespace(euclidean_dist=False),
    )
    anchor = perturb(arch("GRL.mixed_attn_block").AnchorLinear(12, 12, stride, "avgpool", True))
    options = {"window_size": (8, 16), "anchor_stride": stride, "layer_index": layer}
    block = perturb(attnzoo.build("grl", 12, num_heads=2, **options))
    copy(block.anchor, anchor.reduction)
    steps = theirs.attn_transform1, theirs.attn_transform2
    for ours, step in zip((block.gather, block.scatter), steps, strict=True):
        copy(step.cpb_mlp, ours.position)
        step.logit_scale.copy_(ours.logit_scale.view(2, 1, 1))
    with monkeypatch.context() as patch:
        patch.setattr(torch, "float32", torch.float64)  # which its coordinates ask for by name
        table = helpers.get_relative_coords_table_all(stripe, [0, 0], stride)
    ways, shift = (False, True), [side // 2 for side in stripe]
    indices = [helpers.get_relative_position_index_simple(stripe, stride, way) for way in ways]
    masks = [
        helpers.calculate_mask_all(size, stripe, shift, stride, way) if layer >= 2 else None
        for way in ways
    ]
    tokens = x.flatten(1, 2)
    mixed = theirs(block.qkv(tokens), anchor(tokens, size), size, table, *indices, *masks)
    assert_same(block, x, block.proj(mixed))


@pytest.mark.parametrize("dilation", [None, 3])
def test_grid_is_omni_srs_grid_attention(dilation):
    theirs = perturb(arch("OmniSR.OSA").Attention(12, dim_head=4, window_size=4))
    block = attnzoo.build(
        "omni-sr", 12, num_heads=3, window_size=4, dilation=dilation, qkv_bias=False
    )
    copy(block.qkv, theirs.to_qkv)
    block.proj.weight.copy_(theirs.to_out[0].weight)
    block.grid_bias.copy_(as_table(theirs.rel_pos_bias.weight))
    x = torch.randn(2, 12, 12 if dilation else 20, 12)
    grids = x.view(2, 4, 3, 4, -1, 12).permute(0, 2, 4, 1, 3, 5)
    assert_same(block, x, theirs(grids).permute(0, 3, 1, 4, 2, 5))


@pytest.mark.parametrize("size", [(8, 12), (9, 13)])
def test_category_is_atds_two_attentions(size, monkeypatch):
    atd, x = arch("ATD.atd_arch"), torch.randn(2, *size, 12)
    cross, among = atd.ATD_CA(12, size, 5, 4), atd.AC_MSA(12, size, 5, 2, 32)
    options = {"category_size": 32, "num_tokens": 5, "reduced_dim": 4}
    block = perturb(attnzoo.build("atd", 12, num_heads=2, **options))
    dictionary, sort = block.dictionary, torch.sort
    copy(cross.wq, dictionary.query), copy(cross.wk, dictionary.key)
    copy(cross.wv, dictionary.value), copy(among.proj, block.proj)
    cross.scale.copy_(dictionary.sharpness), among.logit_scale.copy_(block.logit_scale)
    monkeypatch.setattr(torch, "sort", lambda x, dim, stable: sort(x, dim=dim, stable=True))
    tokens = x.flatten(1, 2)
    looked_up, similarity = cross(tokens, dictionary.tokens.expand(2, -1, -1), size)
    assert_same(block, x, looked_up + among(block.qkv(tokens), similarity, size))


@pytest.mark.parametrize(("name", "multiple"), [("permuted", 2), ("anchored", 2), ("grid", 8)])
def test_a_side_that_doesnt_fit_is_mirrored(name, multiple):
    block, x = perturb(attnzoo.build(name, 6)), torch.randn(2, 9, 13, 6)
    larger = torch.cat([x, x.flip(1)[:, : -9 % multiple]], 1)
    larger = torch.cat([larger, larger.flip(2)[:, :, : -13 % multiple]], 2)
    assert_same(block, x, block(larger)[:, :9, :13])
