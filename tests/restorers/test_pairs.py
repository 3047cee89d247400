"""Sets of pairs, laid out as their publishers do."""

import numpy as np
import pytest

from restorers.data.datasets import find_datasets
from restorers.data.layouts import find_pairs, holds_pairs
from restorers.data.matching import pair_views


@pytest.fixture
def lay_out(tmp_path):
    def touch(names):
        for name in names.split():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        return str(tmp_path)

    return touch


def pairs(root, split="test", source=None, **options):
    found = find_pairs(source or root, split, **options)
    return [
        " ".join(path.relative_to(root).as_posix() for path in (*inputs, original))
        for inputs, original in zip(found.inputs, found.files, strict=True)
    ]


@pytest.mark.parametrize(
    ("expected", "others", "options"),
    [
        (["input/10.png target/10.png", "input/9.JPG target/9.png"], "input/.DS_Store", {}),
        (
            ["input/0001_0.8_0.2.jpg target/0001.png", "input/0001_1_0.1.jpg target/0001.png"],
            "",
            {},
        ),
        (["synthetic/a_b_1.jpg original/a_b.jpg", "synthetic/a_c.jpg original/a.jpg"], "", {}),
        (["rainy/rain-1.png gt/norain-1.png", "rainy/rain-10.png gt/norain-10.png"], "", {}),
        (["synthetic/part1/0025_0.8_0.04.jpg original/0025.jpg"], "", {}),
        (["1_S6/01_NOISY_SRGB_010.PNG 1_S6/01_GT_SRGB_010.PNG"], "", {}),
        (["NOISY_SRGB_010.png GT_SRGB_010.png", "NOISY_SRGB_011.png GT_SRGB_011.png"], "", {}),
        (["chair_5_real.JPG chair_5_mean.JPG"], "", {}),
        (["rain-001.png norain-001.png"], "rainstreak-001.png", {}),
        (["lq/Cafe\u0301.png GT/caf\xe9.png"], "", {}),
        (["lq/a/1.png gt/a/1.png", "lq/b/1.png gt/b/1.png"], "", {}),
        (["testset/lq/1.png testset/gt/1.png"], "TrainSet/lq/2.png TrainSet/gt/2.png", {}),
        (["eval15/low/1.png eval15/high/1.png"], "our485/low/2.png our485/high/2.png", {}),
        (
            ["test/a/blur/1.png test/a/sharp/1.png", "test/b/blur/1.png test/b/sharp/1.png"],
            "test/a/blur_gamma/1.png train/c/blur/1.png train/c/sharp/1.png",
            {},
        ),
        (["LR_bicubic/X4/babyx4.png HR/baby.png"], "LR_bicubic/X2/babyx2.png", {"scale": 4}),
        (["LRbicx2/a.png original/a.png"], "LRbicx4/a.png", {"scale": 2}),
        (["img_1_SRF_4_LR.png img_1_SRF_4_HR.png"], "", {"scale": 4}),
        (
            ["DIV2K_train_LR_bicubic/X2/0001x2.png DIV2K_train_HR/0001.png"],
            "DIV2K_valid_LR_bicubic/X2/0801x2.png DIV2K_valid_HR/0801.png",
            {"scale": 2, "split": "train"},
        ),
    ],
)
def test_pairs_are_matched_by_name(lay_out, expected, others, options):
    assert pairs(lay_out(" ".join([*expected, others])), **options) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("input/a.png input/b.png target/a.png target/c.png", r"name of .*input/b\.png"),
        ("input/a.png target/a.png target/c.png", r"name of .*target/c\.png"),
        ("input/a.png input/a_2.png target/a.png", r"name of .*a_2\.png"),
        ("input/10.png target/1.png", r"name of .*10\.png"),
        ("input/img0002.png target/img0001.png", r"name of .*img0002\.png"),
        ("input/a.png target/a.png target/a.jpg", r"a\.jpg or to .*a\.png"),
        ("before/a.png after/a.png", "input::target"),
        ("noisy/a.png blur/a.png target/a.png", "has several"),
        ("train/input/a.png train/target/a.png", "no test folder"),
        ("input/notes.txt target/a.png", "no images in .*input"),
    ],
)
def test_what_does_not_match_is_named(lay_out, names, message):
    with pytest.raises(ValueError, match=message):
        pairs(lay_out(names))


def test_training_leaves_out_an_original_without_an_input_and_says_so(lay_out, capsys):
    root = lay_out("input/a.png target/a.png target/c.png")
    assert pairs(root, "train") == ["input/a.png target/a.png"]
    assert "c.png" in capsys.readouterr().err


def test_folders_of_any_name_are_given_outright(lay_out):
    root = lay_out("wet/rain-1.png norain-1.png")
    assert pairs(root, source=f"{root}/wet::{root}") == ["wet/rain-1.png norain-1.png"]
    with pytest.raises(ValueError, match="one folder twice"):
        find_pairs(f"{root}::{root}", "test")
    with pytest.raises(ValueError, match="makes its own inputs"):
        find_datasets(f"{root}/wet::{root}")


def test_ground_truth_that_is_given_first_is_refused(lay_out):
    root = lay_out("noisy/a.png clean/a.png")
    with pytest.raises(ValueError, match="ground truth first: write input::target"):
        find_pairs(f"{root}/clean::{root}/noisy", "test")


def test_inputs_for_super_resolution_make_no_pairs_at_full_size(lay_out):
    root = lay_out("HR/a.png LR_bicubic/X2/ax2.png")
    assert holds_pairs(root, 2)
    assert not holds_pairs(root, 1)


# Numbers from DPDD's own lists: an original is the frame before, the next, or the one after that.
FRAMES = {"0890": "0891", "0892": "0893", "0917": "0916", "1810": "1809", "1811": "1813"}
RELEASE = ("{}_c/source/", "{}_l/source/", "{}_r/source/", "{}_c/target/")
RESTORMER = ("{}/inputC/", "{}/inputL/", "{}/inputR/", "{}/target/")
NESTED = tuple(folder.replace("/", "/DPDD/", 1) for folder in RESTORMER)


def dpdd(folders, split):
    centre, left, right, target = (folder.format(split) + "1P0A" for folder in folders)
    single = [f"{centre}{a}.png {target}{b}.png" for a, b in FRAMES.items()]
    return single, [f"{left}{a}_L.png {right}{a}_R.png {target}{b}.png" for a, b in FRAMES.items()]


@pytest.mark.parametrize("folders", [RELEASE, RESTORMER, NESTED])
def test_dpdd_in_each_of_its_layouts(lay_out, folders):
    splits = {split: dpdd(folders, split) for split in ("train", "val", "test")}
    root = lay_out(" ".join(line for single, dual in splits.values() for line in single + dual))
    for split, (single, dual) in splits.items():
        assert pairs(root, split, defocus=True) == single
        assert pairs(root, split, defocus=True, dual=True) == dual


@pytest.mark.parametrize(
    "missing", ["c/source/1P0A0890.png", "c/target/1P0A0891.png", "c/target/1P0A1813.png"]
)
def test_a_missing_frame_never_shifts_the_others(lay_out, tmp_path, missing):
    root = lay_out(" ".join(dpdd(RELEASE, "train")[0]))
    (tmp_path / f"train_{missing}").unlink()
    with pytest.raises(ValueError, match=r"1P0A\d+\.png has no partner"):
        pairs(root, "train", defocus=True)


def test_indoor_and_outdoor_labels_count_the_test_originals_from_one(lay_out, tmp_path):
    root = lay_out(" ".join(dpdd(RELEASE, "test")[0] + dpdd(RELEASE, "val")[0]))
    np.save(tmp_path / "indoor_labels.npy", [1, 5])
    np.save(tmp_path / "outdoor_labels.npy", [2, 3, 4])
    parts = find_pairs(root, "test", defocus=True).parts
    assert parts == ("indoor", "outdoor", "outdoor", "outdoor", "indoor")
    assert find_pairs(root, "val", defocus=True).parts == ()
    np.save(tmp_path / "outdoor_labels.npy", [2, 3])
    with pytest.raises(ValueError, match="each of the 5 images"):
        find_pairs(root, "test", defocus=True)


def test_views_in_one_folder_pair_up(tmp_path):
    a_left, b_left, a_right, b_right = (tmp_path / f"{n}_{s}.png" for s in "LR" for n in "ab")
    found = pair_views([a_left, b_left], [b_right, a_right], (tmp_path, tmp_path))
    assert found == [(a_left, a_right), (b_left, b_right)]
    with pytest.raises(ValueError, match=r"b_R\.png"):
        pair_views([a_left], [a_right, b_right], (tmp_path, tmp_path))


def test_a_missing_public_set_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNZOO_DATA", str(tmp_path))
    with pytest.raises(ValueError, match="attnzoo data Set5"):
        find_datasets("Set5")
    with pytest.raises(ValueError, match="defocus-deblurring-dual-pixel"):
        find_pairs("DPDD", "test")


def test_a_public_sets_name_may_be_in_any_letter_case(lay_out, monkeypatch):
    monkeypatch.setenv("ATTNZOO_DATA", lay_out("McMaster/1.tif"))
    assert [file.name for file in find_datasets("mcmaster")[0].files] == ["1.tif"]
