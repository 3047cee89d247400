"""From a `Photo` to a file that a viewer shows the same way."""

import io
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import tifffile
from PIL import Image
from PIL.PngImagePlugin import putchunk

from restorers.data.images import FORMATS, Photo, in_srgb, to_8_bits, with_channels
from restorers.files import write_atomically


class _Format(NamedTuple):
    largest_side: int = 2**31 - 1
    deep: bool = False
    alpha: bool = True
    profiles: tuple[int, ...] = (1, 3)  # the channel counts whose ICC profile it can hold


_FORMATS = {
    "PNG": _Format(deep=True),
    "TIFF": _Format(deep=True),
    "JPEG": _Format(65500, alpha=False),
    "WEBP": _Format(16383, profiles=(3,)),
    "BMP": _Format(profiles=()),
}
_PILLOW_OPTIONS: dict[str, dict[str, Any]] = {
    "PNG": {"compress_level": 3},
    "JPEG": {"quality": 95, "subsampling": 0},
    "WEBP": {"lossless": True, "exact": True, "method": 1, "quality": 25},  # quality is effort
}
_PNG_HEADER = 33  # bytes of the signature and the IHDR chunk


def holds_16_bits(path: Path) -> bool:
    return _FORMATS[FORMATS[path.suffix.lower()]].deep


def check_writable(path: Path, photo: Photo, scale: int) -> None:
    """Refuses a format that can't hold this photo at `scale` times its size."""
    name = FORMATS[path.suffix.lower()]
    limits = _FORMATS[name]
    if (side := scale * max(photo.pixels.shape[:2])) > limits.largest_side:
        raise ValueError(
            f"{path} would have a side of {side} pixels, and the limit of {name} is "
            f"{limits.largest_side}: write PNG or TIFF"
        )
    alpha = photo.alpha
    if not limits.alpha and alpha is not None and alpha.min() < np.iinfo(alpha.dtype).max:
        raise ValueError(f"{path} can't hold transparency: write PNG, TIFF or WebP")


def write_photo(path: Path, photo: Photo) -> None:
    check_writable(path, photo, 1)
    name = FORMATS[path.suffix.lower()]
    photo = _within(_FORMATS[name], photo)
    samples = photo.pixels if photo.alpha is None else np.dstack([photo.pixels, photo.alpha])
    file = io.BytesIO()
    if name == "TIFF":
        tifffile.imwrite(
            file,
            _squeezed(samples),
            photometric="rgb" if photo.pixels.shape[2] == 3 else "minisblack",
            extrasamples=None if photo.alpha is None else ["unassalpha"],
            iccprofile=photo.profile,
            compression="zlib",
            compressionargs={"level": 3},
            predictor=True,
            metadata=None,
        )
    elif name == "BMP" or samples.dtype == np.uint16:  # Pillow would lose alpha, or 8 of the bits
        _write_with_opencv(file, path.suffix.lower(), samples, photo.profile)
    else:
        image = Image.fromarray(_squeezed(samples))
        image.save(file, name, icc_profile=photo.profile, **_PILLOW_OPTIONS[name])
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, file.getvalue())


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


def _write_with_opencv(
    file: io.BytesIO, suffix: str, samples: np.ndarray, profile: bytes | None
) -> None:
    # OpenCV wants blue first, and has no grey with alpha.
    order = {1: [0], 2: [0, 0, 0, 1], 3: [2, 1, 0], 4: [2, 1, 0, 3]}[samples.shape[2]]
    done, encoded = cv2.imencode(suffix, samples.take(order, axis=2))
    if not done:
        raise ValueError(f"the image is too large for a {suffix} file: write TIFF")
    file.write(encoded.data[:_PNG_HEADER])
    if profile and samples.shape[2] != 2:
        putchunk(file, b"iCCP", b"ICC profile\0\0" + zlib.compress(profile))
    file.write(encoded.data[_PNG_HEADER:])
