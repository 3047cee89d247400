"""Files as people save them. At ×1, bicubic changes nothing, so a result must show its input."""

import io
import struct
import zlib
from itertools import product

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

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


def raw_png(samples, *chunks, size=None, bits=16):
    height, width, channels = samples.shape
    kind = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    header = struct.pack(">2I5B", *(size or (width, height)), bits, kind, 0, 0, 0)
    digits = (samples[..., None] >> np.arange(bits)[::-1] & 1).reshape(height, -1)
    rows = zlib.compress(b"".join(b"\0" + np.packbits(row).tobytes() for row in digits))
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
    (tmp_path / "a.png").write_bytes(raw_png(samples))
    assert np.array_equal(np.atleast_3d(tifffile.imread(restored("a.png", "a.tif"))), samples)
    written = np.atleast_3d(cv2.imread(str(restored("a.png")), cv2.IMREAD_UNCHANGED))
    assert np.array_equal(written, cv2.imread("a.png", cv2.IMREAD_UNCHANGED).reshape(9, 7, -1))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(
    ("layout", "stored"),
    [
        ({}, lambda x: x),
        ({"byteorder": ">", "compression": "zlib", "tile": (16, 16)}, lambda x: x),
        ({"byteorder": ">", "bigtiff": True}, lambda x: x),
        ({"planarconfig": "separate"}, lambda x: x.transpose(2, 0, 1)),
        ({"planarconfig": "separate", "compression": "lzw"}, lambda x: x.transpose(2, 0, 1)),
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
    out = Image.open(restored("a.png", f"a{suffix}", scale=3)).convert("RGBA")
    expected = image.resize((168, 144), Image.BICUBIC).convert("RGBA")  # weighted by alpha
    assert np.abs(np.array(out.getchannel("A"), int) - expected.getchannel("A")).max() <= 1
    difference = np.array(out.convert("RGBa"), int) - expected.convert("RGBa")
    assert np.abs(difference[3:-3, 3:-3]).max() <= 3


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
    (tmp_path / "a.png").write_bytes(raw_png(samples, (b"eXIf", exif.tobytes()[6:])))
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
    (tmp_path / "a.png").write_bytes(raw_png(noise(1, 1, 3), size=(40_000, 25_000)))
    result = cli("restore", "a.png", "-o", "b.png", "--model", "bicubic", "--scale", 2)
    assert result.status == 1
    assert result.err == "error: a.png is larger than the limit of 178,956,970 pixels\n"


@pytest.mark.parametrize(
    ("samples", "layout", "cause"),
    [
        (np.full((5, 7), 255, np.float32), {}, "floating-point TIFF with values from 255"),
        (np.full((5, 7), np.nan, np.float32), {}, "floating-point TIFF with values from nan"),
        (np.zeros((5, 7), np.int16), {}, "signed"),
        (noise(5, 7, 4), {"photometric": "separated"}, "16-bit CMYK"),
        (noise(5, 7, 5, dtype=np.uint8), {"photometric": "separated", "extrasamples": [2]}, "CMYK"),
        (noise(5, 7, 6), {"photometric": "minisblack", "planarconfig": "contig"}, "many bands"),
        (noise(5, 7, 3), {"extratags": [(50706, "B", 4, (1, 4, 0, 0))]}, "camera's raw"),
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


@pytest.mark.parametrize("suffix", [".gif", ".png", ".webp", ".avif"])
def test_an_animation_gives_its_first_frame(restored, photo, capsys, suffix):
    frames = [Image.fromarray(photo(index)) for index in (7, 8)]
    frames[0].save(f"a{suffix}", save_all=True, append_images=frames[1:])
    first = np.array(Image.open(f"a{suffix}").convert("RGB"))
    assert_looks_like(restored(f"a{suffix}", "a.png"), first)
    assert "only the first" in capsys.readouterr().err


@pytest.mark.parametrize("bits", [1, 2, 4, 8, 16])
def test_a_transparent_shade_of_grey_at_any_depth(restored, tmp_path, bits):
    shades = np.array([0, 1, 2**bits - 1]).reshape(1, 3, 1)
    (tmp_path / "a.png").write_bytes(raw_png(shades, (b"tRNS", b"\0\1"), bits=bits))
    alpha = Image.open(restored("a.png")).getchannel("A")
    assert np.array_equal(alpha, 255 * (shades[..., 0] != 1))


def test_a_16_bit_transparent_colour_is_matched_in_every_bit(tmp_path):
    samples = np.array([[[513, 2, 3], [512, 2, 3]]])
    (tmp_path / "a.png").write_bytes(raw_png(samples, (b"tRNS", struct.pack(">3H", 513, 2, 3))))
    assert read_photo(tmp_path / "a.png").alpha.ravel().tolist() == [0, 65535]


@pytest.mark.parametrize(
    ("suffix", "clear", "alpha"), [(".png", b"\0\x80", [0, 128, 255]), (".gif", 1, [255, 0, 255])]
)
def test_a_palettes_transparency(restored, suffix, clear, alpha):
    image = Image.frombytes("P", (3, 1), bytes([0, 1, 2]))
    image.putpalette([255, 0, 0, 0, 255, 0, 0, 0, 255])
    image.save(f"a{suffix}", transparency=clear)
    out = np.array(Image.open(restored(f"a{suffix}", "a.png")))[0]
    assert out[:, 3].tolist() == alpha and out[2].tolist() == [0, 0, 255, 255]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("planes", ["contig", "separate"])
@pytest.mark.parametrize("alpha", ["unassalpha", "assocalpha"])
@pytest.mark.parametrize("colours", [[90], [30, 60, 90]])
def test_a_tiffs_alpha_in_any_layout(restored, dtype, planes, alpha, colours):
    wanted = np.full((3, 5, len(colours) + 1), [*colours, np.iinfo(dtype).max // 3], dtype)
    stored = wanted.copy()
    stored[..., :-1] //= 3 if alpha == "assocalpha" else 1
    tifffile.imwrite(
        "a.tif",
        stored if planes == "contig" else stored.transpose(2, 0, 1),
        photometric="rgb" if colours[1:] else "minisblack",
        planarconfig=planes,
        extrasamples=[alpha],
    )
    assert np.array_equal(tifffile.imread(restored("a.tif")), wanted)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_tiff_of_floats_stays_one(restored, dtype):
    values = (noise(9, 7, 3) / 65535).astype(dtype)
    tifffile.imwrite("a.tif", values, photometric="rgb")
    assert np.abs(tifffile.imread(restored("a.tif")) - values).max() < 1e-5


@pytest.mark.parametrize("compression", ["tiff_lzw", "jpeg", "packbits"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_compressed_tiff_has_libtiffs_pixels(tmp_path, photo, mode, compression):
    Image.fromarray(photo(7)).convert(mode).save(tmp_path / "a.tif", compression=compression)
    assert np.array_equal(read_image(tmp_path / "a.tif").squeeze(), Image.open(tmp_path / "a.tif"))


def test_a_folder_of_other_formats(cli, tmp_path, photo):
    names = {"a.jfif": "a.jfif", "b.JPE": "b.JPE"}
    names |= {f"{kind}.{kind}": f"{kind}.png" for kind in ("gif", "avif", "jp2", "ppm", "tga")}
    (tmp_path / "in").mkdir()
    for name in names:
        Image.fromarray(photo(7)).save(tmp_path / "in" / name)
    assert cli("restore", "in", "-o", "out", "--model", "identity").status == 0
    for name, written in names.items():
        error = np.abs(shown(tmp_path / "out" / written) - shown(tmp_path / "in" / name))
        assert error.mean() < 2.5 if name == written else error.max() == 0


def test_a_16_bit_pgm_keeps_every_bit(restored, tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 7 9 65535\n" + noise(9, 7).astype(">u2").tobytes())
    assert np.array_equal(Image.open(restored("a.pgm", "a.png")), noise(9, 7))


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "a HEIC image"),
        (b"\0\0\0\x18ftypisom\0\0\0\0isommp42", "a video"),
        (b"\0\0\0\x0cJXL \r\n\x87\n", "a JPEG XL image"),
        (b"%PDF-1.7", "a PDF document"),
        (b"<!DOCTYPE html>", "web page"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 5 5\n%%EndComments\n", "EPS"),
        (b"Pf 1 1 -1\n\0\0\0\0", "floating-point"),
    ],
)
def test_another_kind_is_named_whatever_the_files_name(cli, tmp_path, content, kind):
    (tmp_path / "a.jpg").write_bytes(content)
    error = cli("restore", "a.jpg", "-o", "b.png", "--model", "identity").err
    assert kind in error and "damaged" not in error and error.count("\n") == 1


def test_a_png_with_a_wrong_checksum_is_damaged(restored, tmp_path):
    data = bytearray(raw_png(noise(9, 7, 3), bits=8))
    data[-13] ^= 1
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(ValueError, match="is damaged"):
        restored("a.png")


def test_too_much_metadata_is_not_called_damage(restored, tmp_path):
    text = (b"zTXt", b"key\0\0" + zlib.compress(bytes(2 * PngImagePlugin.MAX_TEXT_CHUNK)))
    (tmp_path / "a.png").write_bytes(raw_png(noise(9, 7, 3), text))
    with pytest.raises(ValueError, match="more metadata than"):
        restored("a.png")


def test_a_tiff_has_the_same_limit_of_pixels(restored, monkeypatch):
    tifffile.imwrite("a.tif", noise(9, 7))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 30)
    with pytest.raises(ValueError, match="limit of 60 pixels"):
        restored("a.tif")


def resolution(x, y, unit=2, orientation=1):
    exif = Image.Exif()
    exif.update({282: x, 283: y, 296: unit, 274: orientation})
    return exif


def inches(path):
    image = Image.open(path)
    dpi = [image.getexif()[tag] for tag in (282, 283)] if path.suffix == ".webp" else None
    return np.divide(image.size, np.array(dpi or image.info["dpi"], float))


@pytest.mark.parametrize(
    ("source", "target"), [*product(SUFFIXES, [".png"]), *product([".png"], SUFFIXES[1:])]
)
@pytest.mark.parametrize("scale", [2, 1.5])
def test_the_printed_size_is_kept(restored, photo, source, target, scale):
    stated = {"exif": resolution(300, 150)} if source == ".webp" else {"dpi": (300, 150)}
    Image.fromarray(photo(7)).save(f"a{source}", **stated)
    out = restored(f"a{source}", f"a{target}", scale=scale)
    assert inches(out) == pytest.approx([56 / 300, 48 / 150], rel=1e-3)


@pytest.mark.parametrize("orientation", [3, 5, 6])
@pytest.mark.parametrize(
    ("suffix", "mode"), [(".jpg", "RGB"), (".png", "RGB"), (".tif", "RGB"), (".tif", "P")]
)
def test_the_resolution_turns_with_the_pixels(restored, photo, suffix, mode, orientation):
    exif = resolution(100, 50, unit=3, orientation=orientation)
    Image.fromarray(photo(7)).convert(mode).save(f"a{suffix}", exif=exif)
    centimetres = [0.56, 0.96] if orientation == 3 else [0.96, 0.56]
    out = restored(f"a{suffix}", "a.png", scale=2)
    assert 2.54 * inches(out) == pytest.approx(centimetres, rel=1e-3)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_pixels_that_arent_square_keep_their_shape(restored, tmp_path, suffix):
    shape = (b"pHYs", struct.pack(">2IB", 1, 4, 0))
    (tmp_path / "a.png").write_bytes(raw_png(noise(32, 8, 3), shape))
    width, height = inches(restored("a.png", f"a{suffix}", scale=2))
    assert width == pytest.approx(height, rel=1e-3)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("tags", [{274: 1}, {282: 0, 283: 0, 296: 2}, {282: 1, 283: 1, 296: 1}])
def test_no_resolution_is_made_up(restored, photo, suffix, tags):
    exif = Image.Exif()
    exif.update(tags)
    Image.fromarray(photo(7)).save(f"a{suffix}", exif=exif)
    assert "dpi" not in Image.open(restored(f"a{suffix}", "a.png", scale=2)).info


def gamma(value):
    return b"gAMA", struct.pack(">I", round(value * 1e5))


SWAPPED = (b"cHRM", struct.pack(">8I", 31270, 32900, 15000, 6000, 30000, 60000, 64000, 33000))
HDR = (b"cICP", bytes([9, 16, 0, 1]))


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("chunks", [[gamma(1), SWAPPED], [(b"sRGB", b"\1"), gamma(0.45455)], [HDR]])
def test_a_png_says_of_its_colours_what_its_input_did(restored, tmp_path, chunks, bits):
    (tmp_path / "a.png").write_bytes(raw_png(noise(9, 7, 3), *chunks, bits=bits))
    header = restored("a.png", scale=2).read_bytes().partition(b"IDAT")[0]
    assert all(png_chunk(*chunk) in header for chunk in chunks)


@pytest.mark.parametrize("suffix", SUFFIXES[1:])
@pytest.mark.parametrize(
    ("chunks", "stored", "seen"),
    [
        ([gamma(1)], [128], [188]),  # half of the light, in sRGB
        ([gamma(1)], [128, 0, 255], [188, 0, 255]),
        ([gamma(1), SWAPPED], [128, 0, 255], [255, 0, 188]),
        ([gamma(0.45455)], [9, 20, 200], [9, 20, 200]),
        ([gamma(1), (b"sRGB", b"\0")], [128], [128]),
        (
            [gamma(1), (b"iCCP", b"a\0\0" + zlib.compress(swapped_profile()))],
            [128, 0, 255],
            [255, 0, 128],
        ),
        ([gamma(0)], [128], [128]),
        ([gamma(1), (b"cHRM", bytes(32))], [128, 0, 255], [128, 0, 255]),
    ],
)
def test_a_pngs_colours_in_another_format(restored, tmp_path, suffix, chunks, stored, seen):
    samples = np.full((8, 8, len(stored)), stored)
    (tmp_path / "a.png").write_bytes(raw_png(samples, *chunks, bits=8))
    assert np.abs(shown(restored("a.png", f"a{suffix}")) - seen).max() <= 1 + (suffix == ".jpg")


def test_hdr_is_written_only_where_it_can_be_marked(restored, tmp_path, photo):
    Image.fromarray(photo(7)).save("plain.avif")
    assert b"cICP" not in restored("plain.avif", "plain.png").read_bytes()
    before, mark, after = (tmp_path / "plain.avif").read_bytes().partition(b"colrnclx")
    (tmp_path / "a.avif").write_bytes(before + mark + struct.pack(">2H", 9, 16) + after[4:])
    assert png_chunk(*HDR) in restored("a.avif", "a.png").read_bytes()
    with pytest.raises(ValueError, match=r"HDR .* write PNG"):
        restored("a.avif", "a.jpg")


@pytest.mark.parametrize("codes", [(1, 1), (6, 6), (5, 2)])
def test_a_frame_of_plain_video_is_no_hdr(restored, tmp_path, codes):
    frame = raw_png(noise(9, 7, 3), (b"cICP", bytes([*codes, 0, 1])), gamma(0.50994))
    (tmp_path / "a.png").write_bytes(frame)
    assert Image.open(restored("a.png", "a.jpg")).info["icc_profile"]


def test_a_premultiplied_tiff_has_pillows_values(tmp_path):
    samples = np.random.default_rng(0).integers(256, size=(9, 7, 4), dtype=np.uint8)
    samples[..., :3] = np.minimum(samples[..., :3], samples[..., 3:])
    tifffile.imwrite(tmp_path / "a.tif", samples, photometric="rgb", extrasamples=["assocalpha"])
    theirs = np.array(Image.open(tmp_path / "a.tif"))[..., :3]
    assert np.array_equal(read_photo(tmp_path / "a.tif").pixels, theirs)


def test_16_bit_grey_with_alpha_keeps_its_profile(restored):
    linear = profile_of(b"GRAY", b"XYZ ", b"kTRC", b"curv" + bytes(8))
    layout = {"photometric": "minisblack", "planarconfig": "contig", "extrasamples": [2]}
    tifffile.imwrite("a.tif", noise(9, 7, 2), iccprofile=linear, **layout)
    assert Image.open(restored("a.tif", "a.png")).info["icc_profile"] == linear
