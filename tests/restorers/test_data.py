import numpy as np
import pytest
import torch
from PIL import Image

from restorers.data.datasets import PHOTOS, find_datasets
from restorers.data.decoding import Decoding
from restorers.data.images import read_image, to_8_bits
from restorers.data.overlap import overlaps
from restorers.data.pairs import read_examples
from restorers.data.patches import Patches, made_ahead
from restorers.data.resize import downscale
from restorers.models.baselines import Bicubic
from restorers.tasks import TASKS


def pairs_of(source, scale=2, channels=3):
    return read_examples(find_datasets(source), Decoding(channels, scale=scale, shrunk=True))[0]


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_set5_shrinks_to_the_published_inputs_bit_for_bit(public_data, scale):
    pairs = pairs_of(public_data / "Set5", scale)
    assert len(pairs) == 5
    for pair in pairs:
        published = public_data / f"Set5/LR_bicubic/X{scale}/{pair.path.stem}x{scale}.png"
        assert np.array_equal(pair.views[0], read_image(published))


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_bicubic_agrees_with_pillow_away_from_the_border(scale):
    image = np.random.default_rng(scale).integers(64, 192, (24 * scale, 20 * scale, 1), np.uint8)
    source = Image.fromarray(image[..., 0].astype(np.float32))
    small = np.asarray(source.resize((20, 24), Image.Resampling.BICUBIC))
    assert np.abs(downscale(image, scale)[..., 0] - small)[2:-2, 2:-2].max() < 1.2  # two roundings

    large = Image.fromarray(small).resize(source.size, Image.Resampling.BICUBIC)
    ours = Bicubic(scale, 1)(torch.tensor(small)[None, None])[0, 0].numpy()
    inner = slice(2 * scale, -2 * scale)
    np.testing.assert_allclose(ours[inner, inner], np.asarray(large)[inner, inner], atol=1e-3)


def test_an_image_smaller_than_the_kernel_keeps_its_level():
    assert downscale(np.full((4, 8, 3), 77, np.uint8), 4).tolist() == [[[77] * 3] * 2]


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".tif", ".webp"])
def test_colour_files_read_as_rgb(tmp_path, photo, suffix):
    path = tmp_path / f"é a{suffix}"
    Image.fromarray(photo(7)).save(path, lossless=True)
    assert np.array_equal(read_image(path), photo(7))


@pytest.mark.parametrize("mode", ["RGBA", "P", "L", "LA"])
def test_alpha_palette_and_grey_give_what_a_viewer_shows(tmp_path, photo, mode):
    image = Image.fromarray(photo(7)).convert(mode)
    image.save(tmp_path / "a.png")
    assert np.array_equal(pairs_of(tmp_path)[0].ground_truth, np.asarray(image.convert("RGB")))


def test_16_bits_are_read_whole(tmp_path, photo, write_image):
    deep = photo(7).astype(np.uint16) * 257 ^ 1
    image = read_image(write_image(tmp_path / "a.png", deep))
    assert np.array_equal(image, deep)
    assert np.array_equal(to_8_bits(image), photo(7))


def test_exif_rotation_is_applied(tmp_path, photo):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(photo(7)).save(tmp_path / "a.jpg", exif=exif, quality=100, subsampling=0)
    assert np.abs(read_image(tmp_path / "a.jpg") - np.rot90(photo(7), -1).astype(int)).max() <= 4


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
@pytest.mark.parametrize("kept", [0, 0.6])
def test_a_damaged_file_is_named(tmp_path, photo, write_image, suffix, kept):
    path = write_image(tmp_path / f"cut{suffix}", photo(7))
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"cut{suffix} is .*damaged"):
        read_image(path)


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def listed(source, split="test"):
    (found,) = find_datasets(source, split)
    return found.name, [path.relative_to(found.folder).as_posix() for path in found.files]


def test_folders_as_data_sets_lay_them_out(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNZOO_DATA", str(tmp_path))
    touch(tmp_path / "Set5", "HR/a.png", "LR_bicubic/X2/ax2.png")
    touch(tmp_path / "DIV2K", "DIV2K_train_HR/1.png", "DIV2K_valid_HR/801.png")
    touch(tmp_path / "mine", "b.JPG", "trip/a.png", ".DS_Store", "._b.JPG", "notes.txt")
    touch(tmp_path / "flat", "img_1_HR.png", "img_1_LR.png")
    assert listed("Set5") == listed(tmp_path / "Set5/HR") == ("Set5", ["a.png"])
    assert listed("DIV2K", "train") == ("DIV2K", ["1.png"])
    assert listed("DIV2K") == ("DIV2K", ["801.png"])
    assert listed("mine") == ("mine", ["b.JPG", "trip/a.png"])
    assert listed("flat") == ("flat", ["img_1_HR.png"])
    with pytest.raises(ValueError, match="did you mean 'Set5'"):
        find_datasets("Sett5")


def test_unclear_or_empty_folders_are_refused(tmp_path):
    touch(tmp_path, "mixed/sharp/a.png", "mixed/LR/a.png", "empty/notes.txt")
    with pytest.raises(ValueError, match="LR looks like degraded inputs"):
        find_datasets(tmp_path / "mixed")
    with pytest.raises(ValueError, match="no images in"):
        find_datasets(tmp_path / "empty")


@pytest.mark.parametrize(
    ("names", "source", "named"),
    [
        ("NOISY_SRGB_010.png GT_SRGB_010.png", "", "NOISY_SRGB_010.png"),
        ("1_S6/01_NOISY_SRGB_010.PNG 1_S6/01_GT_SRGB_010.PNG", "", "1_S6/01_NOISY_SRGB_010.PNG"),
        ("NOISY_1.png GT_2.png", "", "NOISY_1.png"),
        ("a_noisy25.png a.png", "", "a_noisy25.png"),
        ("a.png a_gt.png", "", "a.png"),
        ("a.png a_clean.png", "", "a.png"),
        ("chair_real.JPG chair_mean.JPG", "", "chair_real.JPG"),
        ("rain-1.png norain-1.png", "", "rain-1.png"),
        ("1_blur.png 1_sharp.png", "", "1_blur.png"),
        ("baby.png babyx4.png", "", "babyx4.png"),
        ("1_HR.png 1_LR4.png", "", "1_LR4.png"),
        ("1_HR.png 1_LR.png 1_bicubic.png", "", "1_bicubic.png"),
        ("1_LR.png 2_LR.png", "", "1_LR.png"),
        ("a_noisy.png", "a_noisy.png", "a_noisy.png"),
        ("noisy/a.png clean/a.png", "", "noisy"),
        ("noisy25/a.png original_png/a.png", "", "noisy25"),
        ("NoisyImages/a.png GroundTruth/a.png", "", "NoisyImages"),
        ("a/blur/1.png a/sharp/1.png", "", "a/blur"),
        ("c/source/17.png c/target/16.png", "", "c/source"),
        ("train/data/1.png train/gt/1.png", "", "train/data"),
        ("Low/low01.png Normal/normal01.png", "", "Low"),
        ("1.png clean/1.png", "", "1.png"),
        ("a/X2/1.png", "", "a/X2"),
        ("noisy/a.png", "noisy", "noisy"),
        ("input/a.png target/a.png", "input", "input"),
        ("LR_bicubic/X4/a.png", "LR_bicubic/X4", "LR_bicubic"),
        ("baby_HR.png baby_bicubic.png baby_SRCNN.png", "", "baby_SRCNN.png"),
        ("a.png a_gt.png b.png", "", "a.png"),
        ("a_low.png a_high.png b_low.png b_high.png c.png", "", "a_low.png"),
        ("a/data/1_0.8.png a/gt/1.png", "", "a/data"),
        ("a/my_in/1.png a/my_in/2.png a/my_in/3.png a/my_gt/1.png a/my_gt/2.png", "", "a/my_in"),
    ],
)
def test_inputs_are_never_taken_for_ground_truth(tmp_path, names, source, named):
    touch(tmp_path, *names.split())
    for task in ("super-resolution", "denoising"):
        with pytest.raises(ValueError, match="`pairs`") as refusal:
            TASKS[task]().find(str(tmp_path / source), "test")
        assert str(refusal.value).startswith(f"{tmp_path / named} looks like degraded inputs")


@pytest.mark.parametrize(
    ("names", "source"),
    [
        ("rain.jpg low-tide.jpg high_street.jpg clear_sky.jpg rainbow.jpg", ""),
        ("box1.png box2.png a_L.png a_R.png 3gt5lr.png", ""),
        ("noisy_street.jpg porsche_gt.jpg " + " ".join(f"{n}.jpg" for n in range(20)), ""),
        ("rain/1.jpg rain/2.jpg snow/2.jpg snow/3.jpg", ""),
        ("GT_SRGB_010.png GT_SRGB_011.png low_tide_GT.png", ""),
        ("a/HR/1.png b/HR/1.png", ""),
        ("input/a.png", "input"),
        ("HR/x4/a.png", "HR/x4"),
        ("low_tide.png high_tide.png beach.jpg", ""),
        ("rainy_day.jpg day.jpg night.jpg", ""),
        ("porsche_gt.jpg beach.jpg", ""),
        ("DIV2K_train_HR_sub/0001_s001.png Flickr2K_sub/000001_s001.png", ""),
        ("a/DF2K_HR/0001.png a/OST/sky_1.png", ""),
        ("blur_study/a.png blur_study/b.png", "blur_study"),
    ],
)
def test_a_word_in_an_honest_name_is_no_mark(tmp_path, names, source):
    touch(tmp_path, *names.split())
    assert len(listed(tmp_path / source)[1]) == len(names.split())


def test_a_refusal_says_how_to_vouch_for_misleading_names(tmp_path):
    touch(tmp_path, "clear/1.png", "rain/1.png")
    with pytest.raises(ValueError, match="give the dataset as ::") as refusal:
        find_datasets(tmp_path)
    vouched = str(refusal.value).rpartition(" as ")[2]
    assert listed(vouched) == (tmp_path.name, ["clear/1.png", "rain/1.png"])
    found = TASKS["all-in-one"]().find(vouched, "train")
    assert len(found.files) == 2 and not found.inputs


def test_realsr_is_read_as_pairs(tmp_path):
    touch(tmp_path, *(f"Canon_00{n}_{mark}.png" for n in "12" for mark in ("HR", "LR4")))
    found = TASKS["pairs"](scale=4).find(str(tmp_path), "test")
    assert [path.stem for path in found.files] == ["Canon_001_HR", "Canon_002_HR"]
    assert [path.stem for (path,) in found.inputs] == ["Canon_001_LR4", "Canon_002_LR4"]


def test_original_is_the_ground_truth_only_if_nothing_else_is(tmp_path):
    touch(tmp_path, "original/a.png", "LRbicx2/a.png", "GTmod12/a.png")
    assert find_datasets(tmp_path)[0].files == (tmp_path / "original/a.png",)
    touch(tmp_path, "clean/a.png")
    with pytest.raises(ValueError, match=r"\(clean, original\): name one"):
        find_datasets(tmp_path)


def test_sets_of_one_name_stay_apart(tmp_path):
    touch(tmp_path, "a/test/1.png", "b/test/1.png")
    assert (
        len({found.name for found in find_datasets([tmp_path / "a/test", tmp_path / "b/test"])})
        == 2
    )


def test_the_default_photos_are_in_the_wheel_and_share_no_picture():
    from importlib.metadata import files

    shipped = {file.name for file in files("scikit-image") if file.parent.name == "data"}
    assert {name for names in PHOTOS.values() for name in names} <= shipped
    assert not list(overlaps(pairs_of("photos-train"), pairs_of("photos-test")))


def test_patches_are_aligned_and_come_in_all_eight_orientations(tmp_path, write_image):
    image = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    pairs = pairs_of(write_image(tmp_path / "a.png", image))
    degraded, clean = (x.permute(0, 2, 3, 1).numpy() for x in Patches([pairs], 8, 64).batch(0, 0))
    turns = [
        tuple(np.rot90(x[::flip], k).tobytes() for x in (pairs[0].views[0], image))
        for k in range(4)
        for flip in (1, -1)
    ]
    assert {(x.tobytes(), y.tobytes()) for x, y in zip(degraded, clean, strict=True)} == set(turns)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_patch_is_its_target_shrunk(channels):
    patches = Patches([pairs_of("photos-test", 3, channels)], 12, 16)
    for small, large in zip(*(x.permute(0, 2, 3, 1) for x in patches.batch(1, 2)), strict=True):
        difference = downscale(large.numpy(), 3).astype(int) - small.numpy()
        assert np.abs(difference[2:-2, 2:-2]).max() <= 1  # a turn swaps the order of rounding


def test_a_batch_depends_on_the_seed_and_step_alone():
    patches = Patches([pairs_of("photos-test")], 8, 4)
    ahead = list(made_ahead(lambda step: patches.batch(3, step), range(40)))
    assert len(ahead) == 40
    for step in reversed(range(40)):
        assert torch.equal(ahead[step][1], patches.batch(3, step)[1])
    assert not torch.equal(ahead[0][1], ahead[1][1])
    assert not torch.equal(ahead[0][1], patches.batch(4, 0)[1])
