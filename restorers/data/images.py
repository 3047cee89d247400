"""Image files as (H, W, C) arrays, grey or RGB, the way a viewer shows them."""

import io
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageCms

FORMATS = {
    ".png": "PNG",
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".bmp": "BMP",
    ".tif": "TIFF",
    ".tiff": "TIFF",
    ".webp": "WEBP",
}
SUFFIXES = frozenset(FORMATS)

_TAG = ExifTags.Base
_PNG_BITS, _PNG_COLOUR_TYPE = 24, 25  # places in the file
# For each EXIF orientation: whether to mirror, then the quarter turns anticlockwise.
_EXIF_ROTATIONS = {2: (1, 0), 3: (0, 2), 4: (1, 2), 5: (1, 1), 6: (0, 3), 7: (1, 3), 8: (0, 1)}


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


class _Unsupported(Exception):
    """The file is sound, but of a kind that can't be read faithfully."""


def read_image(path: Path) -> np.ndarray:
    """The pixels alone."""
    return read_photo(path).pixels


def read_photo(path: Path) -> Photo:
    with path.open("rb") as file:
        try:
            return _decode(file)
        except Image.DecompressionBombError as error:
            limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
            raise ValueError(f"{path} is larger than the limit of {limit:,} pixels") from error
        except _Unsupported as error:
            raise ValueError(f"{path} holds {error}, which can't be read") from error
        except MemoryError:
            raise
        except Exception as error:  # decoders meet damage with errors of every type
            raise ValueError(
                f"{path} is damaged, or is not a PNG, JPEG, TIFF, BMP or WebP image "
                "of a kind that can be read"
            ) from error


def _decode(file: BinaryIO) -> Photo:
    head = file.read(_PNG_COLOUR_TYPE + 1)
    image: Any = Image.open(file, formats=sorted(set(FORMATS.values())))
    profile = image.info.get("icc_profile")
    # A phone's JPEG counts its depth map as a frame.
    animated = image.format != "MPO" and getattr(image, "is_animated", False)
    if image.format == "PNG" and head[_PNG_BITS] == 16:
        samples = _deep_png(file, image, grey=not head[_PNG_COLOUR_TYPE] & 2)
    elif image.format == "TIFF" and max(image.tag_v2.get(_TAG.BitsPerSample, (1,))) > 8:
        samples = _deep_tiff(file, image)
    else:
        image.load()  # this turns a TIFF, and removes its tag
        orientation = _orientation(image)
        if image.mode in ("CMYK", "LAB"):
            image, profile = in_srgb(image, profile), None
        samples = _upright(_samples(image), orientation)
    colours = 1 if samples.shape[2] < 3 else 3
    alpha = np.ascontiguousarray(samples[..., colours:]) if samples.shape[2] > colours else None
    return Photo(np.ascontiguousarray(samples[..., :colours]), alpha, profile or None, animated)


def _samples(image: Image.Image) -> np.ndarray:
    mode = Image.getmodebase(image.mode)
    if image.mode in ("P", "PA"):
        palette = np.reshape(image.getpalette() or [], (-1, 3))
        # A palette's profile is for RGB, and viewers ignore that on a grey file.
        grey = (palette == palette[:, :1]).all() and not image.info.get("icc_profile")
        mode = "L" if grey else "RGB"
    mode += "A" * image.has_transparency_data
    return np.atleast_3d(np.array(image if image.mode == mode else image.convert(mode)))


def _deep_samples(file: BinaryIO) -> np.ndarray:
    """Through OpenCV, since Pillow cuts colour to 8 bits."""
    file.seek(0)
    samples: Any = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if samples.ndim == 2:
        return samples[..., None]
    return cv2.cvtColor(
        samples, cv2.COLOR_BGR2RGB if samples.shape[2] == 3 else cv2.COLOR_BGRA2RGBA
    )


def _deep_png(file: BinaryIO, image: Image.Image, grey: bool) -> np.ndarray:
    orientation = _orientation(image)
    samples = _deep_samples(file)
    if grey and samples.shape[2] == 4:
        samples = samples[..., 2:]
    elif samples.shape[2] == 1 and "transparency" in image.info:
        samples = np.dstack([samples, (samples != image.info["transparency"]) * np.uint16(65535)])
    return _upright(samples, orientation)


def _deep_tiff(file: BinaryIO, image: Any) -> np.ndarray:
    tags = image.tag_v2
    if image.mode in ("F", "I"):
        raise _Unsupported("floating-point, signed or 32-bit pixels")
    if image.mode == "CMYK":
        raise _Unsupported("16-bit CMYK")
    if tags.get(_TAG.PlanarConfiguration) == 2 and len(image.getbands()) > 1:
        file.seek(0)  # OpenCV scrambles separate planes
        with tifffile.TiffFile(file) as tiff:
            page = tiff.pages.first
            if page.compression not in tifffile.TIFF.DECOMPRESSORS:
                raise _Unsupported("compressed 16-bit channels in separate planes")
            samples = _upright(np.moveaxis(page.asarray(), 0, 2), _orientation(image))
    else:
        samples = _deep_samples(file)  # already turned
    samples = samples[..., : len(image.getbands())]  # an extra channel need not be alpha
    if tags.get(_TAG.PhotometricInterpretation) == 0:  # white is zero
        samples = ~samples
    if tags.get(_TAG.ExtraSamples) == (1,):  # multiplied by alpha
        gain = np.float32(65535) / samples[..., 3:].clip(1)
        samples[..., :3] = np.rint(samples[..., :3] * gain).clip(0, 65535)
    return samples


def _orientation(image: Image.Image) -> Any:
    try:
        return image.getexif().get(_TAG.Orientation)
    except (SyntaxError, struct.error):  # damaged EXIF data beside sound pixels
        return None


def _upright(samples: np.ndarray, orientation: Any) -> np.ndarray:
    mirror, turns = _EXIF_ROTATIONS.get(orientation, (0, 0))
    return np.rot90(samples[:, ::-1] if mirror else samples, turns)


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
