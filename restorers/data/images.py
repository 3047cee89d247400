"""Image files as (H, W, C) arrays, grey or RGB, the way a viewer shows them."""

import io
import logging
import re
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import cv2
import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageCms, ImageFile

from restorers.data import png, tiff
from restorers.data.formats import FORMATS, UnsupportedImage, unread_kind

SUFFIXES = frozenset(FORMATS)

_TAG = ExifTags.Base
_TAGS = (_TAG.Orientation, _TAG.ResolutionUnit, _TAG.XResolution, _TAG.YResolution)
_PNG_BITS = 24  # its place in the file
_SCREEN_DPI = 72
_LARGEST_DPI = 1e8  # enlarged, it still fits TIFF's 32 bits
# For each EXIF orientation: whether to mirror, then the quarter turns anticlockwise.
_EXIF_ROTATIONS = {2: (1, 0), 3: (0, 2), 4: (1, 2), 5: (1, 1), 6: (0, 3), 7: (1, 3), 8: (0, 1)}

for _decoder in ("imagecodecs", "tifffile"):  # a damaged file gets our message alone
    logging.getLogger(_decoder).addHandler(logging.NullHandler())


@dataclass(frozen=True)
class Photo:
    pixels: np.ndarray
    """(H, W, 1) or (H, W, 3), as uint8 or uint16, the right way up."""
    alpha: np.ndarray | None = None
    """(H, W, 1) of the same type. The pixels are not multiplied by it."""
    profile: bytes | None = None
    """The ICC profile that the pixels are in."""
    animated: bool = False
    """Whether the file has further frames or pages."""
    dpi: tuple[float, float] | None = None
    """Across, then down."""
    colour_chunks: png.Chunks = field(default_factory=dict)
    """What a PNG says of its colours besides a profile, such as `gAMA`."""
    floating: bool = False
    """Whether the file held floats, which some viewers take for linear light."""

    @property
    def is_transparent(self) -> bool:
        return self.alpha is not None and self.alpha.min() < np.iinfo(self.alpha.dtype).max


def read_image(path: Path) -> np.ndarray:
    """The pixels alone."""
    return read_photo(path).pixels


def read_photo(path: Path) -> Photo:
    with path.open("rb") as file:
        head = file.peek()[:64]
        try:
            return _read_tiff(file) if head.startswith(tiff.SIGNATURES) else _read(file, head)
        except Image.DecompressionBombError as error:
            raise ValueError(f"{path} is larger than the limit of {_limit():,} pixels") from error
        except UnsupportedImage as error:
            raise ValueError(f"{path} is {error}, which can't be read") from error
        except MemoryError:
            raise
        except Exception as error:  # decoders meet damage with errors of every type
            cause = "is damaged"
            if "MAX_TEXT" in str(error):
                cause = f"has more metadata than Pillow allows: {error}"
            elif isinstance(error, Image.UnidentifiedImageError):
                cause = "is damaged, or is not an image of a kind that can be read"
                if kind := unread_kind(head):
                    cause = f"is {kind}, which can't be read"
            raise ValueError(f"{path} {cause}") from error


def _limit() -> int:
    return 2 * (Image.MAX_IMAGE_PIXELS or 0)


def _read(file: io.BufferedReader, head: bytes) -> Photo:
    image: Any = Image.open(file)
    # Pillow draws none of these itself, and would start Ghostscript for the first.
    if image.format in ("EPS", "MPEG") or isinstance(image, ImageFile.StubImageFile):
        raise UnsupportedImage(f"in the format {image.format}")
    data = b""
    if image.format == "PNG" or (image.format == "AVIF" and "icc_profile" not in image.info):
        file.seek(0)
        data = file.read()
    chunks = png.colour_chunks(data) if image.format == "PNG" else _avif_colours(data)
    if image.format == "PNG" and image.mode != "P" and head[_PNG_BITS] != 8:
        # Pillow cuts colour to 8 bits, and misses a transparent shade of fewer.
        samples, profile = imagecodecs.png_decode(data), image.info.get("icc_profile")
    else:
        samples, profile = _in_grey_or_rgb(image)
    tags: dict[int, Any] = {}
    with suppress(SyntaxError, struct.error):  # damaged EXIF data beside sound pixels
        exif = image.getexif()
        tags = {code: exif[code] for code in _TAGS if code in exif}
    photo = _photo(samples, tags | _resolution_tags(image), profile)
    # A phone's JPEG counts its depth map as a frame, and Photoshop its layers.
    animated = image.format not in ("MPO", "PSD") and getattr(image, "is_animated", False)
    return replace(photo, animated=animated, colour_chunks=chunks)


def _read_tiff(file: io.BufferedReader) -> Photo:
    with tifffile.TiffFile(file) as document:
        page = document.pages.first
        if 0 < _limit() < page.imagewidth * page.imagelength:
            raise Image.DecompressionBombError
        tags = {tag.code: tag.value for tag in page.tags if tag.code in _TAGS}
        for code in (_TAG.XResolution, _TAG.YResolution):
            with suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
                dots, length = tags[code]
                tags[code] = dots / length
        if tiff.is_plain(page):
            photo = _photo(tiff.plain_samples(page), tags, page.iccprofile)
        else:
            try:
                image = Image.open(file, formats=["TIFF"])
            except Image.UnidentifiedImageError:
                raise UnsupportedImage(tiff.kind(page)) from None
            samples, profile = _in_grey_or_rgb(image)
            photo = _photo(samples, tags, profile, upright=True)
        floating = page.sampleformat == tifffile.SAMPLEFORMAT.IEEEFP
        return replace(photo, animated=document.pages.is_multipage, floating=floating)


def _photo(
    samples: np.ndarray, tags: Mapping[int, Any], profile: bytes | None, upright: bool = False
) -> Photo:
    """`tags` are TIFF's, which EXIF shares."""
    mirror, turns = _EXIF_ROTATIONS.get(tags.get(_TAG.Orientation, 1), (0, 0))
    samples, dpi = np.atleast_3d(samples), _dpi(tags)
    if not upright:
        samples = np.rot90(samples[:, ::-1] if mirror else samples, turns)
    colours = 1 if samples.shape[2] < 3 else 3
    alpha = np.ascontiguousarray(samples[..., colours:]) if samples.shape[2] > colours else None
    pixels = np.ascontiguousarray(samples[..., :colours])
    return Photo(pixels, alpha, profile or None, dpi=dpi[::-1] if dpi and turns % 2 else dpi)


def _resolution_tags(image: Image.Image) -> dict[int, Any]:
    """What the format's own header says, which counts for more than EXIF."""
    info = image.info
    if image.format in ("JPEG", "MPO"):  # Pillow's dpi may be one that it made up
        unit, (x, y) = info.get("jfif_unit", 0) + 1, info.get("jfif_density", (1, 1))
    else:
        unit, (x, y) = (2, info["dpi"]) if "dpi" in info else (1, info.get("aspect", (1, 1)))
    tags: dict[int, Any] = {_TAG.ResolutionUnit: unit, _TAG.XResolution: x, _TAG.YResolution: y}
    return tags if _dpi(tags) else {}


def _dpi(tags: Mapping[int, Any]) -> tuple[float, float] | None:
    """With no unit, only the shape of a pixel is known."""
    with suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
        x, y = float(tags[_TAG.XResolution]), float(tags[_TAG.YResolution])
        unit = int(tags.get(_TAG.ResolutionUnit, 2))
        factor = {1: _SCREEN_DPI / min(x, y), 2: 1, 3: 2.54}[unit]
        if (unit != 1 or x != y) and all(0 < each * factor < _LARGEST_DPI for each in (x, y)):
            return x * factor, y * factor
    return None


def _avif_colours(data: bytes) -> png.Chunks:
    """Pillow passes over the codes that mark a wide gamut or HDR. PNG has the same ones."""
    found = re.search(rb"colrnclx\0(.)\0(.)", data, re.S)
    chunks = {b"cICP": found[1] + found[2] + b"\0\1"} if found else {}
    return chunks if png.needs_cicp(chunks) else {}


def _in_grey_or_rgb(image: Image.Image) -> tuple[np.ndarray, bytes | None]:
    """The samples, and the profile that they are in."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return np.array(image).astype(np.uint16), profile
    if image.mode in ("I", "F"):
        raise UnsupportedImage(f"a {image.format} image of floating-point or signed values")
    if image.mode in ("CMYK", "LAB"):
        return np.array(in_srgb(image, profile)), None
    image.load()  # some formats settle their mode only now
    mode = Image.getmodebase(image.mode)
    if image.mode in ("P", "PA"):
        palette = np.reshape(image.getpalette() or [], (-1, 3))
        # A palette's profile is for RGB, and viewers ignore that on a grey file.
        mode = "L" if (palette == palette[:, :1]).all() and not profile else "RGB"
    mode += "A" * image.has_transparency_data
    return np.array(image if image.mode == mode else image.convert(mode)), profile


def in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """As in a viewer, a profile that is damaged or is for other channels is ignored."""
    if profile:
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), srgb, outputMode="RGB"
            )
            return converted or image
    return image.convert("RGB")


def to_8_bits(image: np.ndarray) -> np.ndarray:
    if image.dtype == np.uint8:
        return image
    return cv2.convertScaleAbs(image, alpha=1 / 257).reshape(image.shape)


def as_floats(image: np.ndarray) -> np.ndarray:
    """float32, with 1 for white. An image that is floats already keeps its values."""
    if image.dtype.kind == "f":
        return image.astype(np.float32, copy=False)
    return np.divide(image, np.iinfo(image.dtype).max, dtype=np.float32)


def with_channels(image: np.ndarray, channels: int) -> np.ndarray:
    """Grey becomes three equal channels; colour becomes BT.601 grey."""
    if image.shape[2] == channels:
        return image
    if channels == 3:
        return image.repeat(3, axis=2)
    if channels == 1:
        return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None]
    raise ValueError(f"images have 1 or 3 channels, but the model takes {channels}")
