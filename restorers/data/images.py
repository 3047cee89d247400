"""Image files as (H, W, C) arrays, grey or RGB."""

from pathlib import Path

import cv2
import numpy as np

SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp"})


def read_image(path: Path) -> np.ndarray:
    """The pixels as uint8 or uint16, turned as the EXIF tag says, without alpha."""
    encoded = np.fromfile(path, np.uint8)  # imread can't open every path on Windows
    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR
    try:
        image = cv2.imdecode(encoded, flags)
    except cv2.error as error:
        raise ValueError(f"{path} is empty, damaged or too large to decode") from error
    if image is None:
        raise ValueError(f"{path} is damaged, or is not an image")
    if image.dtype not in (np.uint8, np.uint16):
        raise ValueError(f"{path} holds {image.dtype} pixels; only 8 and 16 bits are supported")
    return image[..., None] if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_BGR2RGB)


def to_8_bits(image: np.ndarray) -> np.ndarray:
    return image if image.dtype == np.uint8 else np.rint(image / 257).astype(np.uint8)


def with_channels(image: np.ndarray, channels: int) -> np.ndarray:
    """Grey becomes three equal channels; colour becomes BT.601 grey."""
    if image.shape[2] == channels:
        return image
    if channels == 3:
        return image.repeat(3, axis=2)
    if channels == 1:
        return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None]
    raise ValueError(f"images have 1 or 3 channels, but the model takes {channels}")
