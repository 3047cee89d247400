import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from skimage import data
from torch import nn

import restorers
from restorers import devices
from restorers.metrics.fidelity import psnr
from restorers.models.opening import open_model
from restorers.restoring.inference import Inference
from restorers.restoring.tiling import blended_bands, cut

CPU = torch.device("cpu")


class Hungry(nn.Module):
    """Enlarges by 2. It holds about 1 kB for each pixel, and may have room for only so many."""

    scale, in_channels = 2, 3

    def __init__(self, most_pixels=None):
        super().__init__()
        self.most_pixels = most_pixels

    def forward(self, image):
        if self.most_pixels and image[0, 0].numel() > self.most_pixels:
            raise torch.OutOfMemoryError("CUDA out of memory")
        self.largest = max(getattr(self, "largest", 0), image.new_empty(83, *image.shape).nbytes)
        return F.interpolate(image, scale_factor=2, mode="bilinear")


def perturbed(attention, **options):
    torch.manual_seed(0)
    sizes = {"dim": 12, "depths": [2], "num_heads": 1, "scale": 2, "image_skip": True}
    net = restorers.build("swinir-light", attention=attention, **sizes | options).eval()
    with torch.no_grad():
        for weight in net.parameters():
            weight += 0.02 * torch.randn_like(weight)
    return net


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    height=st.integers(1, 150),
    width=st.integers(1, 150),
    side=st.integers(16, 80),
    multiple=st.sampled_from([1, 7, 8, 64]),
    overlap=st.none() | st.integers(0, 30),
    scale=st.integers(1, 3),
)
def test_equal_aligned_tiles_cover_every_pixel(height, width, side, multiple, overlap, scale):
    image = np.random.default_rng(0).integers(256, size=(height, width, 2))
    rows, columns = (cut(length, side, multiple, overlap) for length in (height, width))
    shapes = set()

    def enlarge(tile):
        shapes.add(tile.shape)
        return tile.repeat(scale, 0).repeat(scale, 1).astype(np.float32)

    result = np.concatenate(list(blended_bands(enlarge, image, rows, columns, scale)))
    assert len(shapes) == 1
    assert np.array_equal(result, enlarge(image))
    assert not any(start % multiple for start in rows.starts + columns.starts)
    assert rows.size <= max(side, 2 * rows.overlap, 2 * multiple)


def test_tiles_that_disagree_fade_into_each_other():
    shades = iter([0, 1, 1, 0] * 4)

    def flat(tile):
        return np.full(tile.shape, next(shades), np.float32)

    cuts = cut(200, 100, 8, overlap=32)
    result = np.concatenate(list(blended_bands(flat, np.zeros((200, 200, 1)), cuts, cuts, 1)))
    assert np.ptp(result) == 1
    assert max(np.abs(np.diff(result, axis=axis)).max() for axis in (0, 1)) <= 1 / 16 + 1e-6


@pytest.mark.parametrize(
    "attention", [{"name": "sliding", "window_size": 5}, {"name": "window", "window_size": 4}]
)
def test_a_local_model_gives_the_whole_images_result(attention):
    net, image = perturbed(attention), data.astronaut()[:150, 100:237]
    whole, tiled = (
        Inference(open_model(net, 2), CPU)(image),
        Inference(open_model(net, 2), CPU, 96, overlap=48)(image),
    )
    assert (whole.tiles, tiled.tiles) == (1, 6)
    assert np.abs(tiled.pixels - whole.pixels).max() < 1e-5


def test_sliding_in_tiles_is_within_a_hundredth_of_a_decibel(tmp_path):
    clean, net = data.astronaut()[:320, :320], perturbed("sliding", depths=[4])
    Image.fromarray(clean).resize((160, 160)).save(tmp_path / "a.png")
    scores = {}
    for tile in (None, 64):
        out = tmp_path / f"{tile}.png"
        (done,) = restorers.restore(tmp_path / "a.png", out, net, tile=tile).restored
        scores[done.tiles] = psnr(np.array(Image.open(out)), clean)
    assert scores[9] == pytest.approx(scores[1], abs=0.01)


def test_4000_by_3000_needs_no_flag_and_has_no_seam(tmp_path):
    class Blur(nn.Module):
        scale = in_channels = 1

        def forward(self, image):  # dark at a tile's edge
            assert image.numel() <= 768**2
            return F.avg_pool2d(image, 3, stride=1, padding=1)

    Image.new("L", (4000, 3000), 200).save(tmp_path / "a.bmp")
    restorers.restore(tmp_path / "a.bmp", tmp_path / "b.bmp", Blur())
    result = np.array(Image.open(tmp_path / "b.bmp"))
    assert result.shape == (3000, 4000)
    assert (result[1:-1, 1:-1] == 200).all()


@pytest.mark.parametrize("free", [10e6, 40e6, 80e6])
def test_tiles_fit_the_free_memory(monkeypatch, free):
    monkeypatch.setattr("restorers.restoring.inference.free_memory", lambda: free)
    net = Hungry()
    assert Inference(open_model(net, 2), CPU)(data.astronaut()).tiles > 1
    assert free / 5 < net.largest <= free / 2


def test_tiles_do_not_depend_on_the_thread_count():
    net, threads, sides = restorers.build("swinir-light", depths=[1]), torch.get_num_threads(), []
    for count in (1, 32):
        torch.set_num_threads(count)
        sides.append(Inference(open_model(net, 4), CPU, budget=1e8)._first_side(3000, 4000))
        assert torch.get_num_threads() == count
    torch.set_num_threads(threads)
    assert sides[0] == sides[1]


def test_what_a_first_call_sets_up_does_not_shrink_the_tiles():
    cold, warm = Hungry(), Hungry()

    def set_up(*_):
        torch.empty(10**7)
        hook.remove()

    hook = cold.register_forward_pre_hook(set_up)
    sides = {
        Inference(open_model(net, 2), CPU, budget=1e8)._first_side(900, 900) for net in (cold, warm)
    }
    assert len(sides) == 1


def test_running_out_of_memory_makes_the_tiles_smaller():
    image = data.astronaut()[:300, :300]
    tiled, whole = (Inference(open_model(Hungry(most), 2), CPU)(image) for most in (100**2, None))
    assert tiled.tiles > 9
    assert np.abs(tiled.pixels - whole.pixels).max() < 1e-6
    with pytest.raises(torch.OutOfMemoryError):
        Inference(open_model(Hungry(10), 2), CPU)(image)


@pytest.mark.parametrize(
    ("group", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/docker/1", "memory/memory.limit_in_bytes")],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, group, file):
    (tmp_path / file).parent.mkdir()
    (tmp_path / "own").write_text(f"2:cpu:/\n{group}\n")
    monkeypatch.setattr(devices, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(devices, "_ALL_GROUPS", tmp_path)
    (tmp_path / file).write_text("max\n")
    assert devices.free_memory() > 0
    (tmp_path / file).write_text("1000\n")
    assert devices.free_memory() == 0


def test_a_score_says_that_it_was_tiled(cli, tmp_path, write_image, monkeypatch):
    write_image(tmp_path / "set/large.png", data.astronaut()[:300, :300])
    write_image(tmp_path / "set/small.png", data.astronaut()[:40, :40])
    restorers.save(perturbed("sliding"), "net.safetensors")
    command = ("eval", "net.safetensors", "--data", "set", "--device", "cpu")
    whole = json.loads(cli(*command, "--json").out)
    assert whole["tiled"] == 0 and "tiled" not in whole["protocol"]

    monkeypatch.setattr("restorers.restoring.inference.free_memory", lambda: 4e6)
    tiled = json.loads(cli(*command, "--json").out)
    assert tiled["tiled"] == 1
    assert [image["tiles"] for image in tiled["sets"][0]["images"]] == [9, 1]
    assert tiled["psnr"] == pytest.approx(whole["psnr"], abs=0.01)
    said = cli(*command).err
    assert "large.png was cut into 9 tiles" in said and "images tiled to fit in memory: 1" in said


def test_an_ablation_says_that_it_was_tiled(tiny, tmp_path, write_image, monkeypatch, brief_timing):
    write_image(tmp_path / "test/large.png", data.coffee()[:200, :200])
    monkeypatch.setattr("restorers.restoring.inference.free_memory", lambda: 0)
    study = tiny | {"rows": ["channel"], "seeds": [0], "steps": 1, "latency_size": 8}
    ablation = restorers.ablate(study, tmp_path / "runs", device="cpu")
    assert ablation.runs["tiled"].tolist() == [1, 1]
    assert "tiled to fit in memory" in (tmp_path / "runs/results.md").read_text("utf-8")
