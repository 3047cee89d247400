"""A pixel counts as much as it shows."""

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import restorers
from restorers.data.images import Photo
from restorers.restoring.resizing import resized, visible_colours

DISC = np.hypot(*np.mgrid[-12:12, -16:16]) < 9


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def over(ground, name):
    image = Image.open(name).convert("RGBA")
    return np.array(Image.alpha_composite(Image.new("RGBA", image.size, ground), image))[..., :3]


@pytest.mark.parametrize(
    ("model", "scale", "darkest"),
    [("bicubic", 4, 255), ("bicubic", 1.5, 255), ("tea-tiny-x2", 2, 250)],
)
def test_a_white_disc_on_hidden_black_has_no_ring(model, scale, darkest):
    Image.fromarray(np.dstack([DISC * np.uint8(255)] * 4)).save("a.png")
    restorers.restore("a.png", "b.png", model, scale=scale, compare=True)
    assert over("white", "b.png").min() >= darkest
    assert over("white", "b.compare.png").min() >= darkest
    assert over("black", "b.png").mean() == pytest.approx(255 * DISC.mean(), rel=0.03)


@pytest.mark.parametrize(("model", "margin"), [("bicubic", 3), ("tea-tiny-x2", 8)])
@pytest.mark.parametrize("shadow", [1, 25])
def test_a_faint_shadow_darkens_no_edge(model, margin, shadow):
    Image.fromarray(np.where(DISC[..., None], 255, [0, 0, 0, shadow]).astype("u1")).save("a.png")
    restorers.restore("a.png", "b.png", model, scale=2)
    assert over("white", "b.png").min() >= 255 - shadow - margin


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(
    "options", [{}, {"tile": 16}, {"self_ensemble": True}, {"scale": 1.5, "compare": True}]
)
def test_hidden_colours_change_no_byte(tmp_path, photo, dtype, options):
    torch.manual_seed(0)
    net = restorers.build("swinir-light", scale=2, dim=6, depths=[1], image_skip=True)
    peak = np.iinfo(dtype).max
    for seed in (0, 1):
        hidden = np.random.default_rng(seed).integers(peak, size=(*DISC.shape, 3))
        pixels = np.where(DISC[..., None], photo(7, *DISC.shape) * dtype(peak // 255), hidden)
        tifffile.imwrite("a.tif", np.dstack([pixels, DISC * peak]).astype(dtype), extrasamples=[2])
        restorers.restore("a.tif", f"{seed}/", net, device="cpu", **options)
    for path in (tmp_path / "0").iterdir():
        assert path.read_bytes() == (tmp_path / "1" / path.name).read_bytes()


@pytest.mark.parametrize("alpha", [255, 100])
def test_an_even_alpha_leaves_the_colours_of_an_opaque_photo(photo, alpha):
    image = Image.fromarray(photo(7))
    image.save("opaque.png")
    image.putalpha(alpha)
    image.save("even.png")
    restorers.restore(["opaque.png", "even.png"], "out", "bicubic", scale=3)
    even = np.array(Image.open("out/even.png"))
    assert np.array_equal(even[..., :3], Image.open("out/opaque.png"))
    assert (even[..., 3] == alpha).all()


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 12), min_size=4, max_size=4), st.floats(0, 1), st.integers(0, 99))
def test_one_visible_colour_is_the_only_one_in_the_result(sides, share, seed):
    random = np.random.default_rng(seed)
    shape, size = (*sides[:2], 1), tuple(sides[2:])
    alpha = random.integers(256, size=shape, dtype=np.uint8) * (random.random(shape) < share)
    pixels = np.where(alpha > 0, 200, random.integers(256, size=shape, dtype=np.uint8))
    photo = Photo(pixels, alpha)
    result = resized(photo, *[visible_colours(photo)] * 2, size)
    assert result.pixels.shape == result.alpha.shape == (*size, 1)
    assert (result.pixels[result.alpha > 0] == 200).all()
