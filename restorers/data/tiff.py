"""Grey and RGB TIFFs through tifffile, which reads more depths and layouts than Pillow."""

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffPage

from restorers.data.formats import UnsupportedImage

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_COLOURS = {PHOTOMETRIC.MINISWHITE: 1, PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.RGB: 3}


def is_plain(page: TiffPage) -> bool:
    """Palettes, inks and JPEG are left to Pillow, which knows their colours up to 8 bits."""
    if page.is_dng or (page.is_reduced and page.subifds) or _is_canon_raw(page):
        raise UnsupportedImage("a camera's raw image, or a TIFF that starts with a preview")
    bits = np.max(page.bitspersample)
    planes = page.planarconfig == 2 and page.extrasamples
    if bits == 8 and not planes and page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG):
        return False
    if page.photometric in _COLOURS and (bits >= 8 or planes):
        return True
    if bits > 8 or planes:
        raise UnsupportedImage(kind(page))
    return False


def _is_canon_raw(page: TiffPage) -> bool:
    page.parent.filehandle.seek(8)
    return page.offset == 16 and page.parent.filehandle.read(3) == b"CR\2"


def kind(page: TiffPage) -> str:
    name = getattr(page.photometric, "name", "unknown").replace("SEPARATED", "CMYK")
    return f"a {page.bitspersample}-bit {name} TIFF of {page.samplesperpixel} channels"


def plain_samples(page: TiffPage) -> np.ndarray:
    """(H, W, C) as uint8 or uint16, with any alpha last and not multiplied in."""
    if page.compression not in TIFF.DECOMPRESSORS:
        name = getattr(page.compression, "name", page.compression)
        raise UnsupportedImage(f"a TIFF with the compression {name}")
    colours = _COLOURS[PHOTOMETRIC(page.photometric)]
    extras = page.extrasamples or [EXTRASAMPLE.UNASSALPHA] * (page.samplesperpixel - colours)
    if page.imagedepth > 1 or (colours == 1 and len(extras) > 1):
        raise UnsupportedImage("a TIFF of a volume or of many bands")
    if not all(page.databytecounts):
        raise ValueError("missing strips")  # tifffile would fill them with black
    try:
        planes = page.asarray(squeeze=False)[:, 0]
    except NotImplementedError:
        raise UnsupportedImage(kind(page)) from None
    samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)
    alpha = extras[0] if extras else EXTRASAMPLE.UNSPECIFIED
    samples = samples[..., : colours + bool(alpha)]
    if samples.dtype.kind not in "buf":
        raise UnsupportedImage("a TIFF of signed or complex values")
    if samples.dtype.kind == "f" and not 0 <= samples.min() <= samples.max() <= 1:
        span = f"{samples.min():.6g} to {samples.max():.6g}"
        raise UnsupportedImage(f"a floating-point TIFF with values from {span}, outside 0 to 1")
    bits = int(np.max(page.bitspersample))
    white = 1 if samples.dtype.kind == "f" else 2**bits - 1
    dtype, peak = (np.uint8, 255) if bits <= 8 else (np.uint16, 65535)
    if white != peak:
        samples = np.rint(samples * np.float32(peak / white)).astype(dtype)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        samples[..., 0] = peak - samples[..., 0]
    if alpha == EXTRASAMPLE.ASSOCALPHA:
        values, opacity = samples[..., :colours], samples[..., colours:].clip(1)
        if dtype is np.uint8:  # Pillow's values, since a run is known by its images' digests
            values[:] = (values * np.uint16(peak) // opacity).clip(0, peak)
        else:
            values[:] = np.rint(values * (np.float32(peak) / opacity)).clip(0, peak)
    return samples
