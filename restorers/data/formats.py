"""Kinds of image file, by name and by content."""

import re

FORMATS = {
    ".png": "PNG",
    **dict.fromkeys((".jpg", ".jpeg", ".jpe", ".jfif"), "JPEG"),
    ".bmp": "BMP",
    ".tif": "TIFF",
    ".tiff": "TIFF",
    ".webp": "WEBP",
}
"""What is both read and written."""
READ_ONLY_SUFFIXES = frozenset(
    {".apng", ".avif", ".gif", ".jp2", ".pbm", ".pgm", ".pnm", ".ppm", ".qoi", ".tga"}
)

_UNREAD = {
    rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)": "a HEIC image",
    rb"....ftyp(?!avi[fs]|crx)": "a video",
    rb"....ftypcrx|FUJIFILM|IIR[OS]|IIU\0": "a camera's raw image",
    rb"\xff\x0a|....JXL ": "a JPEG XL image",
    rb"v/1\x01": "an OpenEXR image",
    rb"#\?(RADIANCE|RGBE)": "a Radiance HDR image",
    rb"%PDF": "a PDF document",
    rb"\s*<(\?xml|svg|!(?i:doctype)|html)": "an SVG drawing or a web page",
}


class UnsupportedImage(Exception):
    """The file is sound, but can't be read faithfully. The message names its kind."""


def unread_kind(head: bytes) -> str | None:
    """What a file that no decoder took is, whatever its name says."""
    return next((kind for start, kind in _UNREAD.items() if re.match(start, head, re.S)), None)
