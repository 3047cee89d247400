import pytest
import torch
import torch.nn.functional as F

import attnzoo
from attnzoo.registry import SYMMETRIES
from attnzoo.symmetry import FLIPS, TURNS, Transform, declared, equivariance_error, shifts
from attnzoo.testing import perturb


def _errors(name, margin, **options):
    """For every shift up to 8, on noise, with every weight and offset at random."""
    block = perturb(attnzoo.build(name, dim=8, **options), 3).double()
    x = torch.randn(1, 2 * margin + 16, 2 * margin + 16, 8, dtype=torch.float64)
    return {move.shift: equivariance_error(block, x, move, margin=margin) for move in shifts(8)}


@pytest.mark.parametrize(
    ("name", "margin", "options"),
    [
        ("sliding", 7, {}),
        ("sliding", 6, {"window_size": 5, "dilation": 3}),
        ("adaptive", 7, {"window_size": 7}),  # 3 for the window, 4 for offsets of up to 3
    ],
)
def test_every_shift_commutes_away_from_the_border(name, margin, options):
    assert max(_errors(name, margin, **options).values()) < 1e-12


def test_the_offsets_of_that_test_move_the_keys():
    block, x = perturb(attnzoo.build("adaptive", dim=8, window_size=7), 3), torch.randn(1, 9, 9, 8)
    moved = block(x)
    for weight in block.offsets.parameters():
        torch.nn.init.zeros_(weight)
    assert attnzoo.symmetry.relative_error(moved, block(x)) > 0.1


def test_window_commutes_only_with_multiples_of_its_size():
    errors = _errors("window", 8)
    exact = {shift for shift, error in errors.items() if error < 1e-12}
    assert exact == {(0, 8), (8, 0), (8, 8)}
    assert all(error > 0.1 for shift, error in errors.items() if shift not in exact)


OPTIONS = [
    *((name, {}) for name in attnzoo.names()),
    ("global", {"position": "none"}),
    ("window", {"rel_pos_bias": False}),
    ("sliding", {"rel_pos_bias": False, "window_size": 3, "dilation": 2}),
    ("topk", {"rel_pos_bias": False, "window_size": 5, "top_k": 7}),
    ("adaptive", {"rel_pos_bias": False}),
    ("group", {"group": "c4", "window_size": 3}),
    ("group", {"encoding": "gsa", "window_size": 3}),
    *(("downsampled", {"pool": pool}) for pool in ("polyphase", "slots")),
    *(("tea", {"pool": pool}) for pool in ("polyphase", "slots")),
    ("tea", {"pool": "slots", "rel_pos_bias": False}),
    *(
        ("tea", {"pool": pool, "adaptive": False, "rel_pos_bias": False})
        for pool in ("avg", "polyphase", "slots")
    ),
]


@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
def test_a_block_has_the_symmetries_that_it_declares_and_no_other(name, options):
    block = perturb(attnzoo.build(name, dim=8, **options), 3).double()
    noise = torch.randn(1, 11, 18, 8, dtype=torch.float64)
    on_ground = F.pad(noise, (0, 0, 16, 16, 16, 16)) + torch.randn(8)
    errors = {
        "translation": [equivariance_error(block, on_ground, Transform((3, 2)), margin=14)],
        "rotation": [equivariance_error(block, noise, move) for move in TURNS],
        "flip": [equivariance_error(block, noise, move) for move in FLIPS],
    }
    for symmetry in SYMMETRIES:
        worst = max(errors[symmetry])
        assert worst < 1e-10 if symmetry in declared(block) else worst > 1e-4, symmetry
    if not options:
        assert declared(block) == attnzoo.info(name).symmetries


def test_the_error_is_relative():
    x = torch.tensor([3.0, 4.0]).view(1, 1, 2, 1)
    keep_left = torch.tensor([1.0, 0.0]).view(1, 1, 2, 1).mul
    assert equivariance_error(keep_left, x, Transform(flip=True)) == pytest.approx(5 / 3)


@pytest.mark.parametrize("move", [*TURNS, *FLIPS, Transform((2, -3))], ids=str)
def test_an_enlarged_image_moves_by_its_scale(move):
    def enlarge(image):
        return F.interpolate(image, scale_factor=3, mode="bilinear")

    image = torch.rand(1, 3, 9, 12, dtype=torch.float64)
    assert not torch.equal(move(image, (2, 3)), image)
    assert equivariance_error(enlarge, image, move, margin=1, axes=(2, 3)) < 1e-12


def test_a_margin_that_leaves_nothing_is_refused():
    with pytest.raises(ValueError, match="leave none"):
        equivariance_error(torch.neg, torch.ones(1, 8, 8, 1), Transform((2, 0)), margin=3)
