"""Each task's batches and scores, against its published recipe worked out with other tools."""

import csv
import json
import shutil
import sys
from functools import partial
from urllib.error import URLError

import cv2
import numpy as np
import pytest
import torch
from skimage import img_as_ubyte
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import restorers
from restorers.data.images import read_image
from restorers.data.toy_pairs import TOY_PAIRS, toy_pairs
from restorers.evaluation.scoring import score
from restorers.metrics import perceptual
from restorers.models.baselines import Identity
from restorers.models.opening import open_model
from restorers.restoring.inference import Inference
from restorers.training.config import TrainConfig
from restorers.training.data_module import read_data
from restorers.training.trainer import with_initial_task

CPU = torch.device("cpu")
UNET = {"dim": 8, "depths": [1, 0], "refinement_depth": 0, "num_heads": [1, 1]}
PLAIN = {"metrics": ["psnr", "ssim", "mae"]}


@pytest.fixture
def jobs(tiny, tmp_path, photo, write_image):
    """A tiny config for each task. The DPDD is in its own layout, but blurred here."""
    dpdd, dim = tmp_path / "DPDD", tmp_path / "dim"
    for n, split in enumerate(["train"] * 3 + ["test"] * 3):
        sharp = photo(n + 6).astype(np.uint16) * 256 + np.uint16(200)
        left, right = (cv2.blur(sharp, (3, 3), anchor=(x, 1)) for x in (0, 2))
        for place, image in {
            f"c/target/1P0A0{n}01": sharp,
            f"c/source/1P0A0{n}00": left // 2 + right // 2,
            f"l/source/1P0A0{n}00_L": left,
            f"r/source/1P0A0{n}00_R": right,
        }.items():
            write_image(dpdd / f"{split}_{place}.png", image)
        write_image(dim / split / f"low/{n}.png", photo(n + 6) // 2)
        write_image(dim / split / f"high/{n}.png", photo(n + 6))
    np.save(dpdd / "indoor_labels.npy", [2])
    np.save(dpdd / "outdoor_labels.npy", [1, 3])
    base = tiny | {"model": UNET, "tensorboard": False}
    defocus = base | PLAIN | {"data": dpdd, "test_data": dpdd}
    mixed = {key: [tiny[key], dim] for key in ("data", "test_data")}
    return {
        "super-resolution": tiny,
        "denoising": base | {"task": "denoising", "mixup": 1.2, "test_sigma": 30},
        "grey": base | {"task": "denoising", "model": UNET | {"in_channels": 1}},
        "defocus": defocus | {"task": "defocus"},
        "dual-pixel": defocus
        | {"task": "dual-pixel", "model": UNET | {"in_channels": 6, "dual_pixel": True}},
        "all-in-one": base | mixed | {"task": "all-in-one"},
        "pairs": base | {"task": "pairs", "data": dim, "test_data": dim},
    }


def data_of(job, **changes):
    model = job["model"]
    config = TrainConfig(**job | changes)
    return read_data(config, model.get("scale", 1), model.get("in_channels", 3))


def flat(batch):
    return batch.flatten(1).double()


TASKS = ["denoising", "grey", "defocus", "dual-pixel", "all-in-one", "pairs"]


@pytest.mark.parametrize("name", TASKS)
def test_a_run_scores_the_same_in_validation_and_in_eval_of_its_file(jobs, tmp_path, name):
    job = jobs[name]
    trained = restorers.train(job, tmp_path / "runs", val_data=job["test_data"], device="cpu")
    logged = json.loads((trained.folder / "log.jsonl").read_text().splitlines()[-1])
    copy = shutil.copy(trained.folder / "model.safetensors", tmp_path / "copy.safetensors")
    again = restorers.evaluate(copy, job["test_data"], metrics=job.get("metrics"), device="cpu")
    assert again == trained.scores
    assert logged["val_psnr"] == again.psnr
    assert trained.baseline_name == "identity"


@pytest.mark.parametrize("name", ["grey", "dual-pixel"])
def test_an_ablation_sets_its_rows_beside_the_input(jobs, tmp_path, brief_timing, name):
    job = jobs[name] | {
        "rows": ["window"],
        "seeds": [0],
        "latency_size": 16,
        "diagnostics": name == "grey",
    }
    results = restorers.ablate(job, tmp_path / "runs", device="cpu").results.set_index("attention")
    given = data_of(jobs[name])
    assert list(results.index) == ["identity", "window"]
    expected = score(given.baseline, given.test, CPU).psnr
    assert results.psnr["identity"] == pytest.approx(expected)


def test_a_denoiser_learns_and_its_noise_is_part_of_its_identity(jobs, tmp_path):
    options = {"steps": 60, "lr": 1e-2, "patch_size": 12, "test_sigma": 50, "ema": 0.5}
    trained = restorers.train(jobs["grey"], tmp_path / "runs", **options)
    assert trained.scores.psnr > trained.baseline.psnr + 3
    with pytest.raises(ValueError, match="train_sigma was"):
        restorers.train(jobs["grey"], tmp_path / "runs", **options, train_sigma=25)


@pytest.mark.parametrize("name", ["super-resolution", *TASKS])
def test_a_slice_of_a_batch_is_that_slice_of_the_whole(jobs, name):
    data = data_of(jobs[name], batch_size=7)
    kinds = set()
    for step in range(6):
        whole = data.batch(5, step)
        kinds |= {side.dtype for side in whole}
        for part in (slice(2, 5), slice(1, None, 3), slice(0, 0)):
            for ours, theirs in zip(data.batch(5, step, part), whole, strict=True):
                assert torch.equal(ours, theirs[part])
    assert kinds == {torch.float32 if name in ("denoising", "grey", "dual-pixel") else torch.uint8}


def test_training_noise_covers_its_range_and_is_not_clipped(jobs):
    noisy, clean = data_of(jobs["grey"], batch_size=400, patch_size=32).batch(0, 0)
    sigmas = 255 * flat(noisy - clean).std(1)
    expected = torch.tensor([1.0, 12.5, 25, 37.5, 49]).double()
    torch.testing.assert_close(sigmas.quantile(expected / 50), expected, atol=3, rtol=0)
    assert noisy.min() < 0 < 1 < noisy.max()


def test_mixup_blends_half_of_the_batches_and_both_sides_alike(jobs):
    plain, mixed = (data_of(jobs["denoising"], batch_size=5, mixup=x) for x in (None, 1.2))
    blended = 0
    for step in range(60):
        before, after = (torch.cat([*map(flat, x.batch(0, step))], 1) for x in (plain, mixed))
        weights = torch.linalg.lstsq(before.T, after.T).solution
        torch.testing.assert_close(weights.T @ before, after, atol=1e-6, rtol=0)
        for sums in (weights.sum(0), weights.sum(1)):  # the partners are a permutation
            assert sums.tolist() == pytest.approx([1] * 5, abs=1e-4)
        blended += not torch.equal(before, after)
    assert 20 <= blended <= 40


def test_all_in_one_shares_the_batch_among_degradations_whatever_their_sizes(jobs, tmp_path):
    for path in tmp_path.glob("dim/train/*/[12].png"):
        path.unlink()
    degraded, clean = data_of(jobs["all-in-one"], batch_size=400).batch(0, 0)
    dimmed = (degraded == clean // 2).flatten(1).all(1)
    assert 170 < dimmed.sum() < 230
    assert (degraded != clean).flatten(1).any(1).all()


def test_dual_pixel_patches_keep_16_bits_and_the_order_of_the_views(jobs, tmp_path, write_image):
    for path in tmp_path.glob("DPDD/train_[lr]/source/*"):
        write_image(path, np.full((48, 56, 3), 1001 if "_L" in path.name else 1002, np.uint16))
    views, sharp = data_of(jobs["dual-pixel"]).batch(0, 0)
    assert (views * 65535).round().mean((0, 2, 3)).tolist() == [1001] * 3 + [1002] * 3
    assert ((sharp * 65535).round() % 256 == 200).all()


def test_denoising_is_scored_as_restormers_script_does(tiny, tmp_path):
    image = read_image(tmp_path / "test/3.png")
    noisy = np.float32(image) / 255
    np.random.seed(0)
    noisy += np.random.normal(0, 50 / 255, noisy.shape)
    net, seen = torch.nn.Identity(), []
    net.register_forward_hook(lambda _, inputs, output: seen.append(output[0].permute(1, 2, 0)))
    scores = restorers.evaluate(net, tiny["test_data"], scale=1, sigma=[50, 15], device="cpu")
    assert [each.name for each in scores.sets] == ["test σ50", "test σ15"]
    assert np.array_equal(seen[0], noisy)
    expected = peak_signal_noise_ratio(image, img_as_ubyte(noisy.clip(0, 1)))
    assert scores.sets[0].images[0].psnr == pytest.approx(expected, abs=1e-6)


def test_noisy_set12_has_the_psnr_that_papers_print(public_data):
    data = read_data(TrainConfig(steps=1, task="denoising", test_data="Set12"), 1, 1)
    for cases, printed in zip(data.test.values(), (24.61, 20.17, 14.15), strict=True):
        pairs = [case.read() for case in cases]
        psnrs = [-10 * np.log10(np.square(x.degraded - x.ground_truth / 255).mean()) for x in pairs]
        assert np.mean(psnrs) == pytest.approx(printed, abs=0.05)


def floats_scored(image, reference):
    return pytest.approx(
        (
            peak_signal_noise_ratio(reference, image, data_range=1),
            structural_similarity(reference, image, data_range=1, channel_axis=2),
            np.abs(reference - image).mean(),
        ),
        abs=1e-5,
    )


def test_all_in_one_is_scored_as_promptirs_script_does(jobs, tmp_path, cli):
    clean = read_image(tmp_path / "test/3.png")
    np.random.seed(0)
    noisy = np.clip(clean + np.random.randn(*clean.shape) * 15, 0, 255).astype(np.uint8)
    scores = restorers.evaluate("identity", jobs["all-in-one"]["test_data"], task="all-in-one")
    first = scores.sets[0].images[0]
    assert (first.psnr, first.ssim, first.mae) == floats_scored(noisy / 255, clean / 255)
    table = cli("eval", "identity", "--task", "all-in-one", "--data", "test", "--data", "dim").out
    names = [" ".join(line.split()[1:-3]) for line in table.splitlines()[2:]]
    assert names == ["test σ15", "test σ25", "test σ50", "dim", "mean"]


@pytest.mark.parametrize("task", ["defocus", "dual-pixel"])
def test_dpdd_is_scored_as_restormers_script_does(jobs, tmp_path, task):
    def read(place):
        path = str(tmp_path / f"DPDD/test_{place}.png")
        return cv2.imread(path) / 255 if task == "defocus" else cv2.imread(path, -1) / 65535

    blurred = read("c/source/1P0A0400")
    if task == "dual-pixel":
        blurred = (read("l/source/1P0A0400_L") + read("r/source/1P0A0400_R")) / 2
    scores = restorers.evaluate("identity", tmp_path / "DPDD", task=task, **PLAIN)
    indoor, outdoor = scores.sets[0].parts
    assert (indoor.name, outdoor.name) == ("DPDD indoor", "DPDD outdoor")
    expected = floats_scored(blurred, read("c/target/1P0A0401"))
    assert (indoor.psnr, indoor.ssim, indoor.mae) == expected
    assert scores.psnr == pytest.approx((indoor.psnr + 2 * outdoor.psnr) / 3)


@pytest.mark.parametrize(("name", "first"), [("rain", "1.png"), ("haze", "0001_0.8_0.2.jpg")])
def test_real_pairs_score_as_scikit_image_has_them(public_data, name, first):
    if not (public_data / name).exists():
        pytest.skip(f"ATTNZOO_DATA does not hold {name}")
    paths = (min((public_data / name / side).iterdir()) for side in ("target", "input"))
    image = restorers.evaluate("identity", name, task="pairs").sets[0].images[0]
    assert image.name == first
    assert image.psnr == pytest.approx(peak_signal_noise_ratio(*map(read_image, paths)))


def test_set5s_own_inputs_score_as_the_ones_made_here(public_data):
    given, made = (restorers.evaluate("bicubic", "Set5", scale=3, task=x) for x in ("pairs", "sr"))
    assert (given.psnr, given.ssim) == (made.psnr, made.ssim)


def test_scores_are_the_same_however_the_images_are_shared_out(jobs):
    def backwards(function, items):
        return [function(item) for item in items[::-1]][::-1]

    sets = data_of(jobs["all-in-one"]).test
    assert score(Identity(), sets, CPU, spread=backwards) == score(Identity(), sets, CPU)


def test_eval_saves_each_images_score_as_text(jobs, tmp_path, cli):
    (tmp_path / "DPDD").rename(tmp_path / "=1+1")
    arguments = "eval identity --task defocus --metrics psnr,mae --data =1+1 --save a/b.csv --json"
    report = json.loads(cli(*arguments.split()).out)
    lines = list(csv.DictReader((tmp_path / "a/b.csv").read_text().splitlines()))
    assert [(x["set"], x["part"]) for x in lines[:2]] == [("'=1+1", "outdoor"), ("'=1+1", "indoor")]
    assert np.mean([float(x["psnr"]) for x in lines]) == pytest.approx(report["psnr"])


def test_the_self_ensemble_is_scored_and_named(tiny):
    net = restorers.build("swinir-light", **tiny["model"] | {"image_skip": False})
    plain, eight = (restorers.evaluate(net, tiny["test_data"], self_ensemble=x) for x in (0, 1))
    assert eight.psnr != plain.psnr
    assert "self-ensemble" in eight.protocol


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("identity --data test", "pass --task"),
        ("identity --data test --scale 2", "use bicubic"),
        ("identity --data test --task pairs", "input::target"),
        ("identity --data photos-test --task defocus", "needs pairs"),
        ("identity --data dim --task pairs --sigma 25", "is for denoising"),
        ("identity --data test --sigma much", "--sigma:"),
        ("identity --data test --sigma 25 --save test/3.png", "ends in .csv"),
        ("identity --data dim --task dual-pixel", "left::right::target"),
        ("bicubic --data test --scale 2 --task denoising", "scale is 1, not 2"),
        ("bicubic --data dim --scale 2 --task pairs", "calls for 28×24"),
    ],
)
def test_mistakes_in_eval_are_named(jobs, cli, arguments, message):
    result = cli("eval", *arguments.split())
    assert result.status == 1
    assert message in result.err


def test_overlap_is_refused_unless_allowed(jobs, tmp_path, capsys):
    copy = shutil.copytree(tmp_path / "dim/train", tmp_path / "copy")
    with pytest.raises(ValueError, match=r"in the training data too.*3 in all.*allow_overlap"):
        data_of(jobs["pairs"], test_data=copy)
    data_of(jobs["pairs"], test_data=copy, allow_overlap=True)
    assert "Overlap allowed, for 3" in capsys.readouterr().err


def test_a_set_without_splits_is_never_both_trained_and_tested_on(jobs, tmp_path):
    unsplit = tmp_path / "dim/test"  # as Rain100L's test pairs are published
    with pytest.raises(ValueError, match="split a dataset of pairs into train and test"):
        data_of(jobs["all-in-one"], data=unsplit, test_data=unsplit, allow_overlap=True)


def test_denoising_never_takes_noisy_files_for_ground_truth(jobs, tmp_path):
    (tmp_path / "dim/train/low").rename(tmp_path / "dim/train/noisy")
    (tmp_path / "dim/train/high").rename(tmp_path / "dim/train/clean")
    with pytest.raises(ValueError, match=r"noisy looks like degraded inputs.*`pairs`"):
        data_of(jobs["denoising"], data=tmp_path / "dim/train")
    assert len(data_of(jobs["denoising"], data=tmp_path / "dim/train/clean").files) == 3


@pytest.mark.parametrize("name", ["denoising", "all-in-one"])
def test_a_colour_model_is_warned_of_a_grey_test_set(
    jobs, tmp_path, photo, write_image, capsys, name
):
    data_of(jobs[name], test_data=write_image(tmp_path / "grey.png", photo(20)[..., :1]))
    assert "grey.png is grey" in capsys.readouterr().err


def test_fine_tuning_keeps_the_files_noise_unless_given_another(jobs, tmp_path):
    trained = restorers.train(jobs["grey"], tmp_path / "a", train_sigma=10, test_data=[], steps=1)
    for keys, sigmas in (({}, [10]), ({"train_sigma": 70}, [70])):
        config = TrainConfig(**with_initial_task({"init": trained.folder, "steps": 1} | keys))
        task = config.task_for(1, 1)
        assert task.training_sigmas == task.scored_sigmas == sigmas


def test_two_views_go_through_tiles():
    views = np.random.default_rng(0).random((70, 90, 6), np.float32)
    output = Inference(open_model(Identity(6), 1), CPU, side=64)(views)
    assert output.tiles > 1
    np.testing.assert_allclose(output.pixels, (views[..., :3] + views[..., 3:]) / 2, atol=1e-6)


@pytest.mark.parametrize("name", [TOY_PAIRS[0], TOY_PAIRS[-1]])
def test_toy_pairs_make_themselves(name, monkeypatch, tmp_path):
    monkeypatch.setenv("ATTNZOO_CACHE", str(tmp_path))
    photos = {"photos-train": ("coins.png",), "photos-test": ("chelsea.png",)}
    monkeypatch.setattr("restorers.data.datasets.PHOTOS", photos)
    task = "dual-pixel" if name == "photos-defocus" else "all-in-one"
    (scores,) = restorers.evaluate("identity", name, task=task, **PLAIN).sets
    assert scores.name == name == toy_pairs(name).name
    assert 20 < scores.psnr < 35


@pytest.fixture
def lpips(monkeypatch):
    """The package, with a random trunk in place of the AlexNet that it would download."""
    package = pytest.importorskip("lpips")
    monkeypatch.setattr(package, "LPIPS", partial(package.LPIPS, pnet_rand=True))
    perceptual.network.cache_clear()
    yield package
    perceptual.network.cache_clear()


def test_lpips_is_the_packages_and_its_network_is_named(jobs, tmp_path, lpips):
    scores = restorers.evaluate("identity", tmp_path / "DPDD", task="defocus", device="cpu")
    images = (tmp_path / f"DPDD/test_c/{x}.png" for x in ("source/1P0A0300", "target/1P0A0301"))
    expected = perceptual.network()(*(lpips.im2tensor(lpips.load_image(str(x))) for x in images))
    assert scores.sets[0].images[0].lpips == pytest.approx(expected.item(), rel=1e-3)
    assert scores.lpips > 0
    assert "AlexNet" in scores.protocol


@pytest.mark.parametrize("missing", ["pip install", "AlexNet's weights"])
def test_lpips_that_cannot_run_is_known_before_the_first_step(
    jobs, lpips, monkeypatch, capsys, missing
):
    def offline(**_):
        raise URLError("no route")

    monkeypatch.setattr(lpips, "LPIPS", offline)
    if missing == "pip install":
        monkeypatch.setitem(sys.modules, "lpips", None)
    with pytest.raises(ValueError, match=missing):
        data_of(jobs["defocus"], metrics="lpips")
    data = data_of(jobs["defocus"], metrics=[])
    assert missing in capsys.readouterr().err
    scores = score(data.baseline, data.test, CPU)
    assert (scores.metrics, scores.lpips) == (("psnr", "ssim", "mae"), None)
