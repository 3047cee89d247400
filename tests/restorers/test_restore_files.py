"""Files as people save them. At ×1, bicubic changes nothing, so a result must show its input."""

import io
import struct
import zlib
from itertools import product

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps

import restorers
from restorers.data.images import read_image, read_photo

SUFFIXES = [".png", ".tif", ".bmp", ".webp", ".jpg"]


@pytest.fixture
def restored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name, out=None, scale=1, **options):
        out = tmp_path / "out" / (out or name)
        restorers.restore(name, out, "bicubic", scale=scale, device="cpu", **options)
        return out

    return run


def noise(*shape, dtype=np.uint16):
    return np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype)


def shown(path):
    """What a viewer with colour management puts on an sRGB screen."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(path.read_bytes())))
    if profile := image.info.get("icc_profile"):
        srgb = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
    return np.array(image.convert("RGB")).astype(int)


def assert_looks_like(path, expected):
    error = np.abs(shown(path) - expected)
    assert error.mean() < 2.5 if path.suffix == ".jpg" else error.max() == 0


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def deep_png(samples, *chunks, size=None):
    height, width, channels = samples.shape
    kind = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    header = struct.pack(">2I5B", *(size or (width, height)), 16, kind, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    parts = [(b"IHDR", header), *chunks, (b"IDAT", rows), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*part) for part in parts)


def swapped_profile():
    """sRGB with red and blue exchanged: ignoring it can't pass unseen."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


def profile_of(space, connection, tag, data):
    header = struct.pack(
        ">I4xI4s4s4s12x4s", 144 + len(data), 0x2100000, b"scnr", space, connection, b"acsp"
    )
    white = struct.pack(">3I", 0xF6D6, 0x10000, 0xD32D)
    return (
        (header.ljust(68, b"\0") + white).ljust(128, b"\0")
        + struct.pack(">I4s2I", 1, tag, 144, len(data))
        + data
    )


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [*product(SUFFIXES[:4], ["RGB", "L", "P", "1"]), (".jpg", "RGB"), (".jpg", "L")],
)
def test_every_format_and_mode(restored, tmp_path, photo, suffix, mode):
    source = tmp_path / f"a{suffix}"
    Image.fromarray(photo(7)).convert(mode).save(source)
    out = restored(source, f"a{suffix}")
    assert Image.open(out).format == Image.registered_extensions()[suffix]
    assert (Image.open(out).mode == "L") == (mode in "L1" and suffix != ".webp")
    assert_looks_like(out, shown(source))


def test_a_grey_palette_is_grey(restored, photo):
    Image.fromarray(photo(7)[..., 0]).convert("P").save("a.png")
    assert np.array_equal(Image.open(restored("a.png")), photo(7)[..., 0])


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_16_bit_png_keeps_every_bit(restored, tmp_path, channels):
    samples = noise(9, 7, channels)
    (tmp_path / "a.png").write_bytes(deep_png(samples))
    assert np.array_equal(np.atleast_3d(tifffile.imread(restored("a.png", "a.tif"))), samples)
    written = np.atleast_3d(cv2.imread(str(restored("a.png")), cv2.IMREAD_UNCHANGED))
    assert np.array_equal(written, cv2.imread("a.png", cv2.IMREAD_UNCHANGED).reshape(9, 7, -1))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(
    ("layout", "stored"),
    [
        ({}, lambda x: x),
        ({"byteorder": ">", "compression": "zlib", "tile": (16, 16)}, lambda x: x),
        ({"planarconfig": "separate"}, lambda x: x.transpose(2, 0, 1)),
        ({"extratags": [(274, "H", 1, 6)]}, np.rot90),
        (
            {"extratags": [(274, "H", 1, 6)], "planarconfig": "separate"},
            lambda x: np.rot90(x).transpose(2, 0, 1),
        ),
        ({"extrasamples": ["unspecified"]}, lambda x: np.dstack([x, x[..., 0]])),
    ],
)
def test_a_tiff_in_any_layout_keeps_every_bit(restored, dtype, layout, stored):
    samples = noise(9, 7, 3, dtype=dtype)
    tifffile.imwrite("a.tif", stored(samples), photometric="rgb", **layout)
    assert np.array_equal(tifffile.imread(restored("a.tif")), samples)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_tiff_with_white_as_zero_or_multiplied_by_alpha(restored, dtype):
    grey, peak = noise(9, 7, dtype=dtype), np.iinfo(dtype).max
    tifffile.imwrite("a.tif", grey, photometric="miniswhite")
    assert np.array_equal(tifffile.imread(restored("a.tif")), peak - grey)
    tifffile.imwrite("b.tif", np.full((3, 5, 4), [10, 20, 30, peak // 3], dtype), extrasamples=[1])
    assert (tifffile.imread(restored("b.tif")) == [30, 60, 90, peak // 3]).all()


def test_16_bits_into_a_format_of_8_is_said(restored, photo, capsys):
    tifffile.imwrite("a.tif", photo(7).astype(np.uint16) * 257)
    assert_looks_like(restored("a.tif", "a.bmp"), photo(7))
    assert "can hold only 8" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", SUFFIXES[:4])
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_alpha_is_kept_at_the_new_size(restored, photo, suffix, mode):
    image = Image.fromarray(photo(7)).convert(mode)
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    image.save("a.png")
    image.convert(mode[:-1]).save("opaque.png")
    out = np.array(Image.open(restored("a.png", f"a{suffix}", scale=3)).convert("RGBA"))
    expected = image.getchannel("A").resize((168, 144), Image.BICUBIC)
    assert np.abs(out[..., 3].astype(int) - expected).max() <= 2
    assert np.array_equal(out[..., :3], shown(restored("opaque.png", scale=3)))


@pytest.mark.parametrize(("mode", "clear"), [("P", 7), ("L", 7), ("RGB", (7, 7, 7)), ("I;16", 7)])
def test_a_transparent_colour_becomes_alpha(tmp_path, mode, clear):
    values = np.array([[7, 200]], np.uint8)
    Image.fromarray(values).convert(mode).save(tmp_path / "a.png", transparency=clear)
    alpha = read_photo(tmp_path / "a.png").alpha
    assert alpha.ravel().tolist() == [0, np.iinfo(alpha.dtype).max]


def test_transparency_is_never_dropped_for_a_jpeg(restored):
    Image.new("RGBA", (5, 3), (9, 9, 9, 254)).save("clear.png")
    Image.new("RGBA", (5, 3), (9, 9, 9, 255)).save("solid.png")
    with pytest.raises(ValueError, match="can't hold transparency"):
        restored("clear.png", "clear.jpg")
    assert_looks_like(restored("solid.png", "solid.jpg"), 9)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_the_way_up_is_a_viewers(restored, tmp_path, photo, orientation, suffix):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(photo(7)).save(f"a{suffix}", exif=exif)
    assert_looks_like(restored(f"a{suffix}"), shown(tmp_path / f"a{suffix}"))


def test_a_16_bit_png_is_turned_too(tmp_path):
    exif, samples = Image.Exif(), noise(9, 7, 3)
    exif[274] = 6
    (tmp_path / "a.png").write_bytes(deep_png(samples, (b"eXIf", exif.tobytes()[6:])))
    assert np.array_equal(read_image(tmp_path / "a.png"), np.rot90(samples, -1))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_damaged_metadata_spoils_no_sound_pixels(restored, tmp_path, photo, suffix):
    Image.fromarray(photo(7)).save(f"a{suffix}", exif=b"Exif\0\0junk", icc_profile=b"junk")
    assert_looks_like(restored(f"a{suffix}", "a.bmp"), np.array(Image.open(f"a{suffix}")))


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_the_colours_are_a_viewers(restored, tmp_path, photo, suffix, mode):
    linear = profile_of(b"GRAY", b"XYZ ", b"kTRC", b"curv" + bytes(8))
    profile = swapped_profile() if mode == "RGB" else linear
    Image.fromarray(photo(7)).convert(mode).save("a.jpg", icc_profile=profile)
    expected = shown(tmp_path / "a.jpg")
    assert np.abs(expected - Image.open("a.jpg").convert("RGB")).mean() > 10
    assert_looks_like(restored("a.jpg", f"a{suffix}"), expected)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_16_bits_keep_their_profile(restored, suffix):
    profile = swapped_profile()
    tifffile.imwrite("a.tif", noise(9, 7, 3), iccprofile=profile)
    out = restored("a.tif", f"a{suffix}")
    assert Image.open(out).info["icc_profile"] == profile
    assert np.array_equal(cv2.imread(str(out), cv2.IMREAD_UNCHANGED)[..., ::-1], noise(9, 7, 3))


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
def test_cmyk_becomes_rgb_through_its_profile(restored, tmp_path, photo, suffix):
    inks = Image.fromarray(photo(7)).convert("CMYK")
    inks.save(f"plain{suffix}", quality=100) if suffix == ".jpg" else inks.save("plain.tif")
    assert np.abs(shown(restored(f"plain{suffix}", "plain.png")) - photo(7)).mean() < 1

    # A press on which every ink prints grey.
    corners = b"".join(bytes([255 - 60 * n.bit_count(), 128, 128]) for n in range(16))
    matrix, curve = struct.pack(">9I", *(np.eye(3, dtype=int) << 16).flat), bytes(range(256))
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + matrix + curve * 4 + corners + curve * 3
    inks.save(f"a{suffix}", icc_profile=profile_of(b"CMYK", b"Lab ", b"A2B0", table))
    out = restored(f"a{suffix}", "a.png")
    assert_looks_like(out, shown(tmp_path / f"a{suffix}"))
    assert np.ptp(shown(out), axis=2).max() <= 2


def test_a_header_that_claims_a_billion_pixels(cli, tmp_path):
    (tmp_path / "a.png").write_bytes(deep_png(noise(1, 1, 3), size=(40_000, 25_000)))
    result = cli("restore", "a.png", "-o", "b.png", "--model", "bicubic", "--scale", 2)
    assert result.status == 1
    assert result.err == "error: a.png is larger than the limit of 178,956,970 pixels\n"


@pytest.mark.parametrize(
    ("samples", "layout", "cause"),
    [
        (np.zeros((5, 7), np.float32), {}, "floating-point"),
        (noise(5, 7, 4), {"photometric": "separated"}, "16-bit CMYK"),
        (noise(5, 7, 2), {"extrasamples": [2], "planarconfig": "contig"}, "a kind that can be"),
    ],
)
def test_what_cant_be_read_faithfully_is_refused(restored, samples, layout, cause):
    tifffile.imwrite("a.tif", samples, **layout)
    with pytest.raises(ValueError, match=rf"a\.tif .*{cause}"):
        restored("a.tif")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("deep", [False, True])
def test_a_file_cut_short_is_named(restored, tmp_path, write_image, suffix, deep):
    dtype = np.uint16 if deep and suffix in (".png", ".tif") else np.uint8
    path = write_image(tmp_path / f"a{suffix}", noise(40, 50, 3, dtype=dtype))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(ValueError, match=f"a{suffix} is damaged"):
        restored(path.name)


def test_further_pages_are_mentioned(restored, photo, capsys):
    Image.fromarray(photo(7)).save("a.tif", save_all=True, append_images=[Image.new("L", (4, 4))])
    assert_looks_like(restored("a.tif"), photo(7))
    assert "only the first" in capsys.readouterr().err
