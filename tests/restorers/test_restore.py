"""The command: folders, names, refusals, and what reaches the model."""

import errno
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms
from torch import nn

import restorers
from restorers.data.images import read_image
from restorers.restoring.runner import IncompleteRestoration

BICUBIC = ("--model", "bicubic", "--scale", 2)


class Applies(nn.Module):
    scale = 1

    def __init__(self, function, in_channels=3):
        super().__init__()
        self.function, self.in_channels = function, in_channels

    def forward(self, image):
        assert image.shape[1] == self.in_channels
        return self.function(image)


@pytest.fixture
def images(tmp_path, monkeypatch, photo, write_image):
    monkeypatch.chdir(tmp_path)
    return lambda *names: [write_image(tmp_path / name, photo(7, 12, 20)) for name in names]


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def test_a_checkpoint_gives_its_own_rounded_output(cli, images, tmp_path):
    (source,) = images("a.png")
    net = restorers.build("teaformer-light", scale=3, dim=8, depths=[1], image_skip=True)
    restorers.save(net, "net.safetensors")
    result = cli("restore", "a.png", "-o", "b.png", "--model", "net.safetensors", "--float32")
    with torch.no_grad():
        expected = net(torch.from_numpy(read_image(source)).permute(2, 0, 1)[None] / 255)
    expected = expected[0].permute(1, 2, 0).clamp(0, 1).numpy() * 255
    assert np.abs(np.array(Image.open("b.png")) - expected).max() < 0.501
    assert result.out.splitlines()[2].split() == ["a.png", "b.png", "60×36", "1"]


def test_a_module_is_left_as_it_was(images):
    images("a.png")
    net = restorers.build("swinir-light", scale=2, dim=12, depths=[1]).train()
    restorers.restore("a.png", "b.png", net)
    assert net.training and "forward" not in vars(net)
    assert {weight.device.type for weight in net.parameters()} == {"cpu"}


def test_grey_through_a_colour_model_is_grey(images, photo):
    Image.fromarray(photo(7)[..., 0]).save("a.png")
    restorers.restore("a.png", "b.png", Applies(lambda x: 1 - x))
    assert np.array_equal(Image.open("b.png"), 255 - photo(7)[..., 0])


def test_colour_through_a_grey_model_stays_in_colour(images):
    (source,) = images("a.png")
    restorers.restore("a.png", "b.png", Applies(lambda x: 1 - x, in_channels=1))
    assert np.array_equal(Image.open("b.png"), 255 - read_image(source))


@pytest.mark.parametrize(
    ("dtype", "float32", "mixed"),
    [(np.uint8, False, True), (np.uint8, True, False), (np.uint16, False, False)],
)
def test_bfloat16_is_only_for_8_bit_files(
    tmp_path, write_image, monkeypatch, dtype, float32, mixed
):
    monkeypatch.setattr("restorers.acceleration.mixed_precision", lambda _: torch.autocast("cpu"))
    seen = set()
    net = Applies(lambda x: seen.add(torch.is_autocast_enabled("cpu")) or x)
    source = write_image(tmp_path / "a.png", np.ones((40, 40, 3), dtype))
    restorers.restore(source, tmp_path / "b.png", net, tile=16, float32=float32)
    assert seen == {mixed}


def test_a_folder_as_people_keep_it(cli, images, tmp_path):
    good = ["IMG 01.JPG", "a.jpg", "a.png", "été [red]/naïve.tiff", "LR/z.webp"]
    images(*(f"in/{name}" for name in good))
    for name in (".DS_Store", "._a.jpg", "notes.txt", "broken.png"):
        (tmp_path / "in" / name).write_bytes(b"\0\1")
    (tmp_path / "in/gone.jpg").symlink_to("nowhere")
    result = cli("restore", "in", "-o", "out", *BICUBIC)
    assert result.status == 1
    assert files(tmp_path / "out").keys() == set(good)
    assert {Image.open(tmp_path / "out" / name).size for name in good} == {(40, 24)}
    assert "été [red]" in result.out
    assert "gone.jpg: No such file" in result.err and "passed over: 1 (.txt)" in result.err
    assert result.err.splitlines()[-1].startswith("error: in/broken.png is damaged")


def test_a_failure_comes_with_what_was_done(cli, images, tmp_path):
    images("in/b.png")
    (tmp_path / "in/a.png").touch()
    with pytest.raises(IncompleteRestoration, match=r"a\.png is damaged") as raised:
        restorers.restore("in", "out", "bicubic", scale=2)
    result = pickle.loads(pickle.dumps(raised.value)).result
    assert [each.output.name for each in result.restored] == ["b.png"]
    report = json.loads(cli("restore", "in", "-o", "again", "--json", *BICUBIC).out)
    assert [each["input"] for each in report["restored"] + report["failed"]] == [
        "in/b.png",
        "in/a.png",
    ]


@pytest.mark.parametrize(
    ("arguments", "written"),
    [
        (["in", "--format", "PNG"], {"a.png", "a.jpg.png", "B.png"}),
        (["in/a.png"], {"a.png"}),
        (["in/a.png", "in/a.png", "more/a.png.bmp"], {"a.png", "a.png.bmp"}),
        (["in", "more"], {"in/a.png", "in/a.jpg", "in/B.bmp", "more/a.png.bmp"}),
    ],
)
def test_each_input_gets_a_name_of_its_own(cli, images, tmp_path, arguments, written):
    images("in/a.png", "in/a.jpg", "in/B.bmp", "more/a.png.bmp")
    assert cli("restore", *arguments, "-o", "out", *BICUBIC).status == 0
    assert files(tmp_path / "out").keys() == written


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("in/a.png -o in/a.png --overwrite", "is the input"),
        ("in/a.png -o link.png --overwrite", "is the input"),
        ("in/a.png -o in --overwrite", "is the input"),
        ("in -o in/../in --overwrite", "is the input"),
        ("in/a.png -o old/a.png", "exists already"),
        ("in -o old", "exists already"),
        ("in/a.png old/a.png -o out", "would both be written"),
        ("in -o out.png", "must be a folder"),
        ("in/a.png -o a.gif", "must end in"),
        ("in/a.png -o a.png --format jpg", "must end in .jpg"),
        ("in -o out --format pgn", "png"),
        ("in/c.png -o out", "no such image"),
        ("empty -o out", "no images in empty"),
        ("in -o out --tile 0", "at least 16"),
        ("in -o out --tile 64 --overlap 33", "half of the tile"),
        ("in -o out --scale 0", "above 0"),
        ("in -o out --scale nan", "above 0"),
        ("in -o out --scale inf", "at most"),
        ("in -o old --overwrite --skip-existing", "not both"),
        ("in/a.png -o a.webp --scale 820", "limit of WEBP is 16383"),
        ("in/a.png -o a.png --scale 100000", "GB of memory"),
    ],
)
def test_a_refusal_is_one_line_and_changes_nothing(cli, images, tmp_path, arguments, cause):
    images("in/a.png", "in/b.png", "old/a.png")
    (tmp_path / "empty").mkdir()
    os.link("in/a.png", "link.png")
    before = files(tmp_path)
    result = cli("restore", *BICUBIC, *arguments.split())
    assert result.status == 1
    assert cause in result.err and result.err.count("\n") == 1
    assert files(tmp_path) == before


def test_earlier_results_are_kept_or_replaced_as_asked(cli, images, tmp_path):
    images("in/a.png", "in/b.png", "in/out/a.png")
    for flag, size in (("--skip-existing", (20, 12)), ("--overwrite", (40, 24))):
        assert cli("restore", "in", "-o", "in/out", flag, *BICUBIC).status == 0
        assert files(tmp_path / "in/out").keys() == {"a.png", "b.png"}
        assert Image.open("in/out/a.png").size == size


def test_a_full_disk_stops_the_job_and_spares_the_old_result(cli, images, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    images("in/a.png", "in/b.png", "out/a.png")
    before = files(tmp_path)
    monkeypatch.setattr(os, "fsync", full)
    result = cli("restore", "in", "-o", "out", "--overwrite", *BICUBIC)
    assert result.err == "error: out/a.png: No space left on device\n"
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    ("net", "cause"),
    [
        (Applies(lambda x: x, in_channels=6), "the model takes 6"),
        (Applies(lambda x: x * torch.nan), r"a\.png: the model's output is not finite"),
        (Applies(lambda x: x[..., 1:]), r"but it gave \(12, 19, 3\)"),
    ],
)
def test_an_unfit_model_writes_nothing(images, tmp_path, net, cause):
    images("a.png")
    with pytest.raises(ValueError, match=cause):
        restorers.restore("a.png", "b.png", net)
    assert files(tmp_path).keys() == {"a.png"}


def test_before_and_after_show_the_same_middle(images, monkeypatch):
    (source,) = images("a.png")
    monkeypatch.setattr("restorers.restoring.photos.COMPARED_SIDE", 14)
    restorers.restore("a.png", "b.png", Applies(lambda x: 1 - x), compare=True)
    picture, middle = np.array(Image.open("b.compare.png")), read_image(source)[:, 3:17]
    assert np.array_equal(picture[:, :14], middle)
    assert np.array_equal(picture[:, -14:], 255 - middle)


@pytest.mark.parametrize("float32", [False, True])
def test_a_hook_on_the_model_runs_at_either_precision(images, float32):
    images("a.png")
    net = Applies(torch.clone)
    net.register_forward_hook(lambda module, inputs, output: 1 - output)
    restorers.restore("a.png", "b.png", net, float32=float32)
    assert (read_image(Path("b.png")) == 255 - read_image(Path("a.png"))).all()


def test_a_model_that_is_no_module_is_named(images):
    images("a.png")
    with pytest.raises(TypeError, match="Module or a path, not a dict"):
        restorers.restore("a.png", "b.png", {})


def test_a_leftover_comparison_is_kept_and_its_remedy_named(images):
    images("in/a.png", "out/a.compare.png")
    with pytest.raises(ValueError, match=r"compare.png exists already: remove it"):
        restorers.restore("in", "out", "bicubic", scale=2, compare=True, skip_existing=True)


def test_a_palette_of_greys_stays_in_the_channels_of_its_profile(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.linear_gradient("L").convert("P").save(tmp_path / "a.png", icc_profile=profile)
    restorers.restore(tmp_path / "a.png", tmp_path / "b.png", "bicubic", scale=1)
    with Image.open(tmp_path / "b.png") as result:
        assert (result.mode, result.info["icc_profile"]) == ("RGB", profile)


@pytest.mark.parametrize("name", ["x" * 246 + ".png", "é" * 125 + "x.png"], ids=["250", "255"])
def test_a_name_as_long_as_the_file_system_takes(cli, images, tmp_path, name):
    images(f"in/{name}")
    assert cli("restore", "in", "-o", "out", *BICUBIC).status == 0
    assert files(tmp_path / "out").keys() == {name}


def test_a_result_whose_name_would_be_too_long_fails_alone_and_before_the_work(images, tmp_path):
    images("in/a.png", f"in/{'x' * 246}.png")
    calls = []
    net = Applies(lambda x: calls.append(x.shape[2:]) or x)
    with pytest.raises(IncompleteRestoration, match=r"x\.compare\.png: File name too long"):
        restorers.restore("in", "out", net, compare=True, device="cpu")
    assert calls.count((12, 20)) == 1
    assert files(tmp_path / "out").keys() == {"a.png", "a.compare.png"}


@pytest.mark.parametrize(
    ("scale", "size"), [(3, (168, 144)), (1.5, (84, 72)), (0.3, (17, 14)), (5, (280, 240))]
)
def test_another_scale_is_resized_from_the_models_result(cli, tmp_path, photo, scale, size):
    Image.fromarray(photo(7)).save("a.png")
    model = ("restore", "a.png", "--model", "tea-tiny-x4", "--float32")
    cli(*model, "-o", "own.png")
    result = cli(*model, "-o", "b.png", "--scale", scale, "--compare")
    assert f"resized to {scale}" in result.err
    expected = Image.open("own.png").resize(size, Image.BICUBIC)
    assert np.abs(np.array(Image.open("b.png"), int) - expected).max() <= 1
    assert np.array_equal(np.array(Image.open("b.compare.png"))[:, -size[0] :], Image.open("b.png"))
