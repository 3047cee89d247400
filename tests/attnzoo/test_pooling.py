"""The two poolings that commute with shifts."""

import pytest
import torch

import attnzoo
from attnzoo.blocks.downsampled import Polyphase, Slots
from attnzoo.fusion.padding import Padding
from attnzoo.ops import average_pool
from attnzoo.ops.exact_pooling import anchor, polyphase_pool, slot_pool
from attnzoo.symmetry import Transform, equivariance_error, relative_error
from attnzoo.testing import check_block, perturb

EXACT = ["polyphase", "slots"]
MOVES = [Transform(shift) for shift in ((1, 0), (0, 1), (3, 2), (-2, 3))]


def _on_ground(patch, size, ground):
    x = ground.expand(len(patch), *size, -1).clone()
    top, left = ((side - inner) // 2 for side, inner in zip(size, patch.shape[1:3], strict=True))
    x[:, top : top + patch.shape[1], left : left + patch.shape[2]] = patch
    return x.double()


def _worst(block, x):
    return max(equivariance_error(block, x, move) for move in MOVES)


@pytest.mark.parametrize("pool", EXACT)
@pytest.mark.parametrize(("name", "options"), [("downsampled", {"grid": 3}), ("tea", {})])
def test_the_contract(name, options, pool, device):
    check_block(name, dim=12, device=device, compiled=name != "tea", pool=pool, **options)


@pytest.mark.parametrize("pool", EXACT)
@pytest.mark.parametrize("size", [(32, 32), (31, 37)])
def test_tea_commutes_with_shifts_of_a_patch_on_any_flat_ground(pool, size):
    block = perturb(attnzoo.build("tea", dim=8, window_size=5, pool=pool), 3).double()
    loud = 20 * torch.randn(8)  # with one of its signs, the ground scores above the whole patch
    for ground in (torch.zeros(8), loud, -loud):
        noise, square, dot = (
            torch.randn(1, 5, 6, 8),
            torch.randn(1, 1, 1, 8),
            torch.ones(1, 1, 1, 8),
        )
        for patch in (noise, square.expand(1, 6, 6, 8), dot):
            assert _worst(block, _on_ground(patch, size, ground)) < 1e-10


def test_tea_with_averages_does_not():
    block = perturb(attnzoo.build("tea", dim=8, window_size=5), 3).double()
    assert _worst(block, _on_ground(torch.randn(1, 5, 6, 8), (32, 32), torch.zeros(8))) > 1e-4


@pytest.mark.parametrize("pool", EXACT)
@pytest.mark.parametrize("size", [(1, 7), (3, 2), (9, 14)])
def test_downsampled_commutes_with_shifts_that_wrap_round(pool, size):
    block = perturb(attnzoo.build("downsampled", dim=8, pool=pool), 3).double()
    x = torch.randn(3, *size, 8, dtype=torch.float64)
    assert max(relative_error(block(move(x)), move(block(x))) for move in MOVES) < 1e-12


def test_a_tie_that_rounding_has_parted_goes_to_the_first():
    scores = torch.zeros(1, 4, 5)
    scores[0, 1, 2], scores[0, 2, 3] = 1, 1 + 2e-7
    assert anchor(scores).tolist() == [7]


@pytest.mark.parametrize("size", [(1, 1), (3, 2), (8, 12), (7, 13)])
def test_polyphase_is_average_pooling_of_the_map_rolled_to_its_anchor(size):
    (k, v), weight = torch.randn(2, 3, *size, 2, 3), torch.randn(1, 6, requires_grad=True)
    found = polyphase_pool(k, v, weight, 4)
    for image, scores in enumerate(k.flatten(3) @ weight[0]):
        shift = [-step for step in divmod(int(scores.argmax()), size[1])]
        for pooled, x in zip(found, (k, v), strict=True):
            torch.testing.assert_close(pooled[image], average_pool(x.roll(shift, (1, 2)), 4)[image])


def test_the_scores_gradient_favours_the_anchor_that_lowers_the_loss():
    k, weight = torch.eye(6).view(1, 1, 6, 1, 6), torch.zeros(1, 6, requires_grad=True)
    v = torch.tensor([0.0, 0, 0, 1, 1, 0]).view(1, 1, 6, 1, 1).expand_as(k)
    first_cell = polyphase_pool(k, v, weight, 3)[1][0, 0, 0]
    (-first_cell.sum()).backward()
    assert weight.grad.argmin() == 3


def test_slots_are_attention_from_learned_queries():
    (k, v), weight = torch.randn(2, 2, 5, 7, 2, 3), torch.randn(9, 6)
    keys = k.flatten(3).flatten(1, 2)
    for pooled, x in zip(slot_pool(k, v, weight, 3), (k, v), strict=True):
        wanted = torch.nn.functional.scaled_dot_product_attention(
            weight.expand(2, -1, -1), keys, x.flatten(3).flatten(1, 2), scale=1
        )
        torch.testing.assert_close(pooled.flatten(3).flatten(1, 2), wanted)


@pytest.mark.parametrize("kind", [Polyphase, Slots])
def test_padded_heads_and_true_gradients(kind):
    k, v = (x.requires_grad_() for x in torch.randn(2, 1, 3, 5, 2, 3, dtype=torch.float64))
    pool, padding = kind(6, 2).double(), Padding(3, 4)
    padded = pool(padding.pad(k), padding.pad(v))
    torch.testing.assert_close(padded, tuple(map(padding.pad, pool(k, v))))
    assert torch.autograd.gradcheck(pool, (k, v), fast_mode=True)


@pytest.mark.parametrize("pool", EXACT)
def test_the_fast_path_gives_the_definition(pool, device, fast_path_error):
    block = perturb(attnzoo.build("tea", dim=20, num_heads=2, pool=pool)).to(device)
    x = torch.randn(2, 11, 18, 20, device=device)
    assert fast_path_error(block, x) < 1e-3


@pytest.mark.parametrize("pool", EXACT)
def test_no_value_is_read_on_the_host(pool):
    """So a CUDA graph can hold it. The meta device has no values to read."""
    block = attnzoo.build("downsampled", dim=8, pool=pool).to("meta")
    block(torch.empty(2, 9, 7, 8, device="meta")).sum().backward()
    assert all(weight.grad is not None for weight in block.parameters())


@pytest.mark.parametrize("pool", EXACT)
def test_a_pool_adds_one_weight_and_changes_no_other(pool):
    states = []
    for each in ("avg", pool):
        torch.manual_seed(0)
        states.append(attnzoo.build("tea", dim=8, pool=each).state_dict())
    assert len(states[1]) == len(states[0]) + 1
    assert all(torch.equal(value, states[1][name]) for name, value in states[0].items())
