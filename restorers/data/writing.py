"""From a `Photo` to a file that a viewer shows the same way."""

import io
import struct
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image

from restorers.data import png
from restorers.data.formats import FORMATS
from restorers.data.images import Photo, as_floats, in_srgb, to_8_bits, with_channels
from restorers.files import write_atomically


class _Format(NamedTuple):
    largest_side: int = 2**31 - 1
    deep: bool = False
    alpha: bool = True
    profiles: tuple[int, ...] = (1, 3)  # the channel counts whose ICC profile it can hold


_FORMATS = {
    "PNG": _Format(1_000_000, deep=True),  # libpng's limit, and so most viewers'
    "TIFF": _Format(deep=True),
    "JPEG": _Format(65500, alpha=False),
    "WEBP": _Format(16383, profiles=(3,)),
    "BMP": _Format(profiles=()),
}
_BMP_RESOLUTION = 38  # its place in the file
_METRES_PER_INCH = 0.0254


def holds_16_bits(path: Path) -> bool:
    return _FORMATS[FORMATS[path.suffix.lower()]].deep


def check_writable(path: Path, photo: Photo, size: tuple[int, ...]) -> None:
    """Refuses a format that can't hold this photo at a height and width of `size`."""
    name = FORMATS[path.suffix.lower()]
    limits = _FORMATS[name]
    if max(size) > limits.largest_side:
        raise ValueError(
            f"{path} would have a side of {max(size)} pixels, and the limit of {name} is "
            f"{limits.largest_side}: write {'TIFF' if name == 'PNG' else 'PNG or TIFF'}"
        )
    if not limits.alpha and photo.is_transparent:
        raise ValueError(f"{path} can't hold transparency: write PNG, TIFF or WebP")
    if name != "PNG" and not photo.profile and png.needs_cicp(photo.colour_chunks):
        raise ValueError(f"{path} can't hold the input's HDR or wide-gamut coding: write PNG")


def write_photo(path: Path, photo: Photo) -> None:
    check_writable(path, photo, photo.pixels.shape[:2])
    name = FORMATS[path.suffix.lower()]
    if name != "PNG" and not photo.profile:
        photo = replace(photo, profile=png.as_profile(photo.colour_chunks, photo.pixels.shape[2]))
    photo = _within(_FORMATS[name], photo)
    samples = photo.pixels if photo.alpha is None else np.dstack([photo.pixels, photo.alpha])
    encode = {"PNG": _png, "TIFF": _tiff, "BMP": _bmp, "JPEG": _jpeg, "WEBP": _webp}[name]
    content = encode(_squeezed(samples), photo)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)


def _within(limits: _Format, photo: Photo) -> Photo:
    if not limits.alpha:
        photo = replace(photo, alpha=None)
    if not limits.deep:
        alpha = None if photo.alpha is None else to_8_bits(photo.alpha)
        photo = replace(photo, pixels=to_8_bits(photo.pixels), alpha=alpha)
    channels = photo.pixels.shape[2]
    if photo.profile and channels not in limits.profiles:
        shown = np.array(in_srgb(Image.fromarray(_squeezed(photo.pixels)), photo.profile))
        photo = replace(photo, pixels=with_channels(shown, channels), profile=None)
    return photo


def _squeezed(samples: np.ndarray) -> np.ndarray:
    return samples[..., 0] if samples.shape[2] == 1 else samples


def _png(samples: np.ndarray, photo: Photo) -> bytes:
    chunks = dict(photo.colour_chunks)
    if photo.profile:
        chunks[b"iCCP"] = b"ICC profile\0\0" + zlib.compress(photo.profile)
        chunks.pop(b"sRGB", None)  # a file may have only one of the two
    if photo.dpi:
        chunks[b"pHYs"] = struct.pack(">2IB", *_dots_per_metre(photo.dpi), 1)
    if samples.dtype == np.uint8:
        return png.with_chunks(_with_pillow(samples, "PNG", compress_level=3), chunks)
    # The low bytes are noise, on which a deeper search gains nothing.
    fast = {"filter": imagecodecs.PNG.FILTER.SUB, "strategy": imagecodecs.PNG.STRATEGY.RLE}
    return png.with_chunks(bytes(imagecodecs.png_encode(samples, 1, **fast)), chunks)


def _tiff(samples: np.ndarray, photo: Photo) -> bytes:
    file = io.BytesIO()
    tifffile.imwrite(
        file,
        as_floats(samples) if photo.floating else samples,
        photometric="rgb" if photo.pixels.shape[2] == 3 else "minisblack",
        extrasamples=None if photo.alpha is None else ["unassalpha"],
        iccprofile=photo.profile,
        resolution=photo.dpi,
        compression="zlib",
        compressionargs={"level": 3},
        predictor=True,
        metadata=None,
    )
    return file.getvalue()


def _bmp(samples: np.ndarray, photo: Photo) -> bytes:
    """Through OpenCV, since Pillow would lose alpha."""
    samples = np.atleast_3d(samples)
    # OpenCV wants blue first, and has no grey with alpha.
    order = {1: [0], 2: [0, 0, 0, 1], 3: [2, 1, 0], 4: [2, 1, 0, 3]}[samples.shape[2]]
    done, encoded = cv2.imencode(".bmp", samples.take(order, axis=2))
    if not done:
        raise ValueError("the image is too large for a .bmp file: write TIFF")
    if photo.dpi:
        struct.pack_into("<2i", encoded.data, _BMP_RESOLUTION, *_dots_per_metre(photo.dpi))
    return encoded.tobytes()


def _jpeg(samples: np.ndarray, photo: Photo) -> bytes:
    dpi = photo.dpi if photo.dpi and max(photo.dpi) <= 65535 else (0, 0)
    return _with_pillow(samples, "JPEG", **_tagged(photo), dpi=dpi, quality=95, subsampling=0)


def _webp(samples: np.ndarray, photo: Photo) -> bytes:
    effort = {"method": 1, "quality": 25}
    return _with_pillow(samples, "WEBP", **_tagged(photo), lossless=True, exact=True, **effort)


def _with_pillow(samples: np.ndarray, name: str, **options: Any) -> bytes:
    file = io.BytesIO()
    Image.fromarray(samples).save(file, name, **options)
    return file.getvalue()


def _tagged(photo: Photo) -> dict[str, Any]:
    """WebP has its resolution in EXIF alone, and a JPEG's own header holds only whole numbers."""
    exif, tag = Image.Exif(), ExifTags.Base
    if photo.dpi:
        exif[tag.XResolution], exif[tag.YResolution], exif[tag.ResolutionUnit] = *photo.dpi, 2
    return {"icc_profile": photo.profile, "exif": exif.tobytes() if exif else b""}


def _dots_per_metre(dpi: tuple[float, float]) -> list[int]:
    return [min(round(each / _METRES_PER_INCH), 2**31 - 1) for each in dpi]
