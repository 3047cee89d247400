"""The trained models inside the package."""

import json
import re

import pytest

import restorers
from restorers.configs.reading import checked, read_values
from restorers.data.images import read_image
from restorers.shipped import MODELS
from restorers.training.config import TrainConfig


def test_there_are_three_and_they_stay_small():
    assert list(MODELS) == ["tea-tiny-denoise", "tea-tiny-x2", "tea-tiny-x4"]
    assert sum(path.stat().st_size for path in MODELS.values()) < 5e6


@pytest.mark.parametrize("name", MODELS)
def test_each_is_the_model_of_its_recipe(name):
    recipe = checked(TrainConfig, read_values(name)[1])
    net = restorers.load(name)
    assert json.dumps(net.config) == json.dumps(restorers.build(**recipe.model).config)
    assert net.trained_for["task"] == recipe.task


@pytest.mark.parametrize("name", MODELS)
def test_the_cards_scores_are_the_models(name, public_data):
    card = MODELS[name].with_suffix(".md").read_text(encoding="utf-8")
    (scores,) = restorers.evaluate(name, "Set5", sigma=25 if "denoise" in name else None).sets
    stated = re.search(rf"^\| {scores.name} \| ([\d.]+) / ([\d.]+) ", card, re.MULTILINE)
    assert float(stated[1]) == pytest.approx(scores.psnr, abs=0.006)
    assert float(stated[2]) == pytest.approx(scores.ssim, abs=0.0001)


@pytest.mark.parametrize(
    ("options", "scale", "model"),
    [((), 2, "x2"), (("--scale", 4), 4, "x4"), (("--scale", 3), 3, "x4")],
)
def test_restore_needs_no_model(cli, tmp_path, photo, write_image, options, scale, model):
    write_image(tmp_path / "photo.jpg", photo(0))
    done = cli("restore", "photo.jpg", "-o", "big.png", *options)
    assert done.status == 0 and f"tea-tiny-{model}" in done.err
    assert read_image(tmp_path / "big.png").shape == (48 * scale, 56 * scale, 3)


def test_a_scale_without_a_model_is_explained(cli, tmp_path, photo, write_image):
    write_image(tmp_path / "photo.jpg", photo(0))
    assert "--scale above 1" in cli("restore", "photo.jpg", "-o", "big.png", "--scale", 1).err


def test_other_commands_take_their_names(cli):
    assert cli("profile", "tea-tiny-x4", "--size", 8).status == 0
    assert [each["name"] for each in json.loads(cli("list", "--json").out)["models"]] == [*MODELS]
