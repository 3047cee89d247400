"""`attention_map` against explicit softmax weights, and the guide's block."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import attnzoo
from attnzoo.testing import check_block, perturb

AT, SIZE = (5, 9), (8, 12)
ROW, COLUMN = torch.arange(8)[:, None], torch.arange(12)


def softmax_weights(q, k, seen, scale):
    logits = torch.einsum("bhd,byxhd->bhyx", q[:, AT[0], AT[1]], k) * scale
    return logits.masked_fill(~seen, -torch.inf).flatten(2).softmax(2).view_as(logits)


@pytest.mark.parametrize(
    ("name", "options", "seen"),
    [
        (
            "window",
            {"window_size": 4, "shift": 2},
            (ROW >= 2) & (ROW < 6) & ((COLUMN + 2) // 4 == 2),
        ),
        ("sliding", {"window_size": 3}, ((ROW - 5).abs() < 2) & ((COLUMN - 9).abs() < 2)),
        ("grid", {"window_size": 4}, (ROW % 2 == 1) & (COLUMN % 3 == 0)),
    ],
)
def test_the_map_is_the_softmax(name, options, seen):
    block = perturb(attnzoo.build(name, 12, num_heads=3, rel_pos_bias=False, **options), 3)
    x = torch.randn(2, *SIZE, 12)
    q, k, _ = block.qkv(x).unflatten(3, (3, 3, 4)).unbind(3)
    torch.testing.assert_close(
        attnzoo.attention_map(block, x, AT), softmax_weights(q, k, seen, 0.5)
    )


@pytest.mark.parametrize("name", attnzoo.names())
def test_every_block_has_a_map_that_accounts_for_its_output(name):
    block = perturb(attnzoo.build_at(name, 8, num_heads=2)).requires_grad_(False)
    with torch.inference_mode():
        x = torch.randn(2, 11, 13, 8)
        weights = attnzoo.attention_map(block, x, AT)
    assert weights.shape == (2, getattr(block, "num_heads", 1), 11, 13) and weights.any()
    assert block.training and not any(map(attnzoo.fusion.has_hooks, block.modules()))
    if name == "permuted":
        torch.testing.assert_close(weights.sum((2, 3)), torch.ones(2, 2))
    elif name not in ("global", "adaptive", "tea", "channel", "group", "conv"):
        values = next(block.children())(x)[..., -8:].unflatten(3, (weights.shape[1], -1))
        found = block.proj(torch.einsum("bhyx,byxhd->bhd", weights, values).flatten(1))
        if name == "category":
            (
                nn.init.zeros_(block.dictionary.value.weight),
                nn.init.zeros_(block.dictionary.value.bias),
            )
        torch.testing.assert_close(found, block(x)[:, AT[0], AT[1]], atol=1e-5, rtol=1e-4)


class Rows(nn.Module):
    """Someone's own block, on torch alone: each pixel attends to its row."""

    num_heads = 2

    def __init__(self, before=lambda x: x):
        super().__init__()
        self.before, self.to_qkv, self.to_out = before, nn.Linear(6, 18), nn.Linear(6, 6)

    def forward(self, x):
        rows = self.before(x).flatten(0, 1)
        q, k, v = self.to_qkv(rows).unflatten(2, (3, 2, 3)).permute(2, 0, 3, 1, 4)
        out = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return self.to_out(out).view(x.shape).add_(x)


class Convolutional(nn.Module):
    """With a norm before its projections and a gate after them, and no word of its heads."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.proj = nn.LayerNorm(6), nn.Conv2d(6, 18, 1), nn.Conv2d(6, 6, 1)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x).permute(0, 3, 1, 2)).flatten(2).chunk(3, 1)
        out = v @ (q.mT @ k).softmax(-1).mT
        return self.proj(out.unflatten(2, SIZE)).permute(0, 2, 3, 1) * x.sigmoid()


class Around(nn.Module):
    """Global attention, with any steps before and after each of its layers."""

    def __init__(self, before=None, split=None, after=None):
        super().__init__()
        self.qkv, self.proj = nn.Linear(6, 18), nn.Sequential(nn.Linear(6, 6), nn.Dropout())
        self.steps = [step or nn.Identity() for step in (before, split, after)]

    def forward(self, x):
        before, split, after = self.steps
        q, k, v = split(self.qkv(before(x))).flatten(1, 2).chunk(3, -1)
        return after(self.proj(F.scaled_dot_product_attention(q, k, v).view(x.shape)))


@pytest.mark.parametrize(
    "steps", [{"before": F.relu}, {"after": F.relu}, {"after": nn.LayerNorm(6)}]
)
def test_a_step_on_each_pixel_is_not_taken_for_a_move(steps):
    block, x = Around(**steps), torch.randn(8, *SIZE, 6)
    q, k, _ = block.qkv(block.steps[0](x))[:, :, :, None].chunk(3, 4)
    wanted = softmax_weights(q, k, ROW >= 0, 6**-0.5)
    torch.testing.assert_close(attnzoo.attention_map(block, x, AT), wanted)


def shift_half(x):
    return torch.cat([x[..., :3], x[..., 3:].roll(1, 1)], 3)


def test_other_peoples_blocks():
    block, x = Rows(), torch.randn(2, *SIZE, 6)
    q, k, _ = block.to_qkv(x).unflatten(3, (3, 2, 3)).unbind(3)
    wanted = softmax_weights(q, k, AT[0] == ROW, 3**-0.5)
    torch.testing.assert_close(attnzoo.attention_map(block, x, AT), wanted)
    block = Convolutional()
    qkv = block.qkv(block.norm(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    wanted = softmax_weights(*qkv[:, :, :, None].chunk(3, 4)[:2], ROW >= 0, 1)
    torch.testing.assert_close(attnzoo.attention_map(block, x, AT), wanted)


@pytest.mark.parametrize(
    ("block", "at", "message"),
    [
        (Rows(), (8, 0), r"within 8×12, not \(8, 0\)"),
        (Rows(), (1.5, 0), r"within 8×12, not \(1.5, 0\)"),
        (Rows(nn.LayerNorm(6)), AT, "both changed and moved"),
        (Around(before=lambda x: F.layer_norm(x, [6]).roll(2, 1)), AT, "both changed and moved"),
        (Around(after=lambda y: y.flip(2) / 2), AT, "both changed and moved"),
        (Around(before=shift_half), AT, "both changed and moved"),
        (Around(split=lambda x: x.flip(3)), AT, "not linear in the last outputs of `qkv`"),
        (Around(split=lambda x: x.unflatten(3, (6, 3)).mT.flatten(3)), AT, "not linear"),
        (Around(split=lambda x: x[..., :6].tile(3)), AT, "no value of Around reaches"),
        (nn.Sequential(nn.Linear(6, 6)), AT, "a layer named one of qkv.*Sequential has 0"),
    ],
)
def test_what_cant_be_mapped_is_named(block, at, message):
    with pytest.raises(ValueError, match=message):
        attnzoo.attention_map(block, torch.randn(1, *SIZE, 6), at)


@pytest.mark.usefixtures("own_registry")
def test_the_guides_block_is_short_and_keeps_the_contract(monkeypatch):
    guide = (Path(__file__).parents[2] / "docs/guides/new-attention.md").read_text("utf-8")
    (code,) = (x for x in re.findall(r"```python\n(.*?)```", guide, re.DOTALL) if "crossed" in x)
    assert len(code.splitlines()) < 30
    monkeypatch.setitem(sys.modules, "guide", ModuleType("guide"))  # where the compiler looks
    exec(code, vars(sys.modules["guide"]))
    check_block("crossed")
    block = attnzoo.build("crossed", 12, num_heads=2)
    wide, tall = attnzoo.attention_map(block, torch.randn(1, 40, 40, 12), (17, 17))[0] > 0
    assert wide[14:22, 14:34].all() and wide.sum() == 8 * 20 and torch.equal(tall, wide.T)
