"""Copies of held-out images in the training data, and pictures that only look alike."""

import cv2
import numpy as np
import pytest
from PIL import Image

from restorers.data import overlap
from restorers.data.datasets import find_datasets
from restorers.data.decoding import Decoding
from restorers.data.images import read_image
from restorers.data.overlap import overlaps
from restorers.data.pairs import read_examples
from restorers.tasks import TASKS

TURNS = Image.Transpose
X4 = TASKS["super-resolution"](scale=4, channels=3).decoding


def examples(source, decoding=X4):
    return read_examples(find_datasets(source), decoding)[0]


def resized(image, factor, how=Image.Resampling.BICUBIC):
    return image.resize([round(side * factor) for side in image.size], how)


COPIES = {
    "same.bmp": lambda image: image,
    "compressed.jpg": lambda image: image,
    "grey.png": lambda image: image.convert("L"),
    "half.png": lambda image: resized(image, 0.5),
    "aliased.png": lambda image: resized(image, 0.47, Image.Resampling.NEAREST),
    "larger.png": lambda image: resized(image, 1.3),
    "squashed.png": lambda image: image.resize((128, 128)),
    "all at once.jpg": lambda image: resized(image, 0.4).transpose(TURNS.TRANSVERSE),
    **{f"{turn.name}.png": lambda image, turn=turn: image.transpose(turn) for turn in TURNS},
}


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """A cat whose sides are multiples of no scale, and each of its copies."""
    folder = tmp_path_factory.mktemp("copies")
    cat = Image.open(find_datasets("photos-test")[0].files[1]).resize((311, 215))
    cat.save(folder / "cat.png", compress_level=0)
    for name, copy in COPIES.items():
        copy(cat).save(folder / name, quality=40, compress_level=0)
    return folder


@pytest.mark.parametrize(
    ("task", "scale", "channels"),
    [
        *(("super-resolution", scale, 3) for scale in (2, 3, 4, 8)),
        ("denoising", 1, 1),
        ("pairs", 4, 3),
        ("dual-pixel", 1, 6),
    ],
)
def test_each_copy_is_found_on_either_side(copies, task, scale, channels):
    decoding = TASKS[task](scale=scale, channels=channels).decoding
    made = {each.name: each for each in examples(copies, decoding)}
    cat = made.pop("cat.png")
    assert len(list(overlaps([cat], list(made.values())))) == len(COPIES)
    for copy in made.values():
        (found,) = overlaps([copy], [cat])
        assert found.endswith(f"cat.png is in the training data too, as {copy.path}")


def test_training_stops_at_a_mirrored_copy(cli, tmp_path, copies):
    data = ("--data", "photos-train", "--data", copies / "FLIP_LEFT_RIGHT.png")
    done = cli("train", *data, "--set", "model.scale=4")
    assert done.status == 1 and "chelsea.png is in the training data too" in done.err


def page(n, photo):
    image, random = np.full((300, 220, 3), 255, np.uint8), np.random.default_rng(n)
    for y in range(20, 290, 12):
        cv2.putText(image, "".join(random.choice(list("abcdefgh  "), 36)), (15, y), 0, 0.3, 0)
    return image


def watermarked(n, photo):
    image = cv2.putText(np.full((256, 256, 3), 250, np.uint8), "ACME", (10, 240), 0, 0.6, 0, 2)
    return cv2.putText(image, "aX"[n], (100, 120), 0, 0.6, 0)


def framed(n, photo):
    return np.pad(photo(7 + n), ((90, 90), (90, 90), (0, 0)))


def vignette(n, photo):
    y, x = np.mgrid[-99:100, -99:100]
    light = np.random.default_rng(n).normal(220 - (x**2 + y**2) / 200, 2)
    return light.astype(np.uint8)[..., None]


def blank(n, photo):
    return np.full((64, 64, 3), 255, np.uint8)


@pytest.mark.parametrize("draw", [page, watermarked, framed, vignette, blank])
@pytest.mark.parametrize("decoding", [X4, Decoding(1)], ids=["x4", "grey"])
def test_pictures_that_share_only_a_layout_are_not_copies(
    tmp_path, write_image, photo, draw, decoding
):
    for n in range(2):
        write_image(tmp_path / f"{n}.png", draw(n, photo))
    first, second = examples(tmp_path, decoding)
    assert not list(overlaps([first], [second]))


@pytest.mark.parametrize("draw", [page, watermarked, framed])
def test_a_copy_is_found_among_such_pictures(tmp_path, write_image, photo, draw):
    for n, image in enumerate([draw(0, photo), draw(1, photo), draw(1, photo)[::-1]]):
        write_image(tmp_path / f"{n}.png", image)
    *training, test = examples(tmp_path)
    (found,) = overlaps(training, [test])
    assert found.endswith("1.png")


def test_two_views_of_one_scene_are_not_copies():
    left, right = (each for each in examples("photos-train") if "motorcycle" in each.name)
    assert not list(overlaps([left], [right]))


def test_few_images_are_compared_in_their_pixels(copies, monkeypatch):
    compared, (cat,) = [], examples(copies / "cat.png")
    monkeypatch.setattr(overlap, "_are_alike", lambda *images: compared.append(images))
    assert not list(
        overlaps([each for each in examples(copies) if each.digests != cat.digests], [cat])
    )
    assert len(compared) == overlap._SUSPECTS < len(COPIES)


def test_public_datasets_share_only_the_pictures_that_they_are_known_to(public_data):
    set5, set12, set14 = (examples(public_data / name) for name in ("Set5", "Set12", "Set14"))
    found = "\n".join(overlaps(set14, set5 + set12))
    shared = {each.name for each in set14 if f"as {each.path}" in found}
    assert shared == {"face.bmp", "lenna.bmp", "man.bmp", "pepper.bmp"} and found.count("\n") == 3


def test_a_test_sets_published_inputs_are_copies_of_it(public_data, tmp_path, write_image):
    for path in (public_data / "Set5/LR_bicubic/X4").iterdir():
        write_image(tmp_path / f"{path.stem[:-2]}.png", read_image(path))
    assert len(list(overlaps(examples(tmp_path), examples(public_data / "Set5")))) == 5
