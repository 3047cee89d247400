"""The chunks that say how a PNG's values are shown, which no decoder of pixels passes on."""

import io
import struct
import zlib
from collections.abc import Mapping
from contextlib import suppress

import imagecodecs
import numpy as np
from PIL.PngImagePlugin import putchunk

Chunks = Mapping[bytes, bytes]

_COLOUR_CHUNKS = (b"cICP", b"mDCV", b"cLLI", b"sRGB", b"gAMA", b"cHRM")
_SIGNATURE, _HEADER = 8, 33  # where each ends
_UNIT = 100_000  # of gAMA and cHRM
_SRGB_GAMMA = 1 / 2.2
_SRGB_CHROMATICITIES = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_SRGB_CICP = bytes([1, 13, 0, 1])
# Codes of ITU-T H.273: unspecified, sRGB's, and those of SD and HD video.
_USUAL_PRIMARIES, _USUAL_TRANSFERS = bytes([1, 2, 5, 6, 7]), bytes([1, 2, 4, 5, 6, 7, 13, 14, 15])


def colour_chunks(data: bytes) -> Chunks:
    """Also checks the pixels' checksums, which Pillow skips."""
    chunks: dict[bytes, bytes] = {}
    view, start, before_pixels = memoryview(data), _SIGNATURE, True
    while start + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        end = start + 8 + length
        if kind == b"IDAT":
            before_pixels = False
            if zlib.crc32(view[start + 4 : end]).to_bytes(4) != data[end : end + 4]:
                raise ValueError("wrong checksum")
        elif not before_pixels:
            break
        elif kind in _COLOUR_CHUNKS:
            chunks.setdefault(kind, data[start + 8 : end])
        start = end + 4
    return chunks


def with_chunks(data: bytes, chunks: Chunks) -> bytes:
    added = io.BytesIO()
    for kind, content in chunks.items():
        putchunk(added, kind, content)
    return b"".join([data[:_HEADER], added.getvalue(), memoryview(data)[_HEADER:]])


def needs_cicp(chunks: Chunks) -> bool:
    """Whether the codes mark HDR or a wide gamut. FFmpeg gives plain video's frames some too."""
    codes = chunks.get(b"cICP", _SRGB_CICP)
    return codes[:1] not in _USUAL_PRIMARIES or codes[1:2] not in _USUAL_TRANSFERS


def as_profile(chunks: Chunks, channels: int) -> bytes | None:
    """`gAMA` and `cHRM` as an ICC profile. None if they mean sRGB, are overruled or are damaged."""
    if b"sRGB" in chunks or chunks.get(b"cICP") == _SRGB_CICP or b"gAMA" not in chunks:
        return None
    with suppress(ValueError, ZeroDivisionError, imagecodecs.CmsError):
        gamma = int.from_bytes(chunks[b"gAMA"]) / _UNIT
        xy = np.frombuffer(chunks.get(b"cHRM", b""), ">u4") / _UNIT
        xy = xy if xy.size else np.array(_SRGB_CHROMATICITIES)
        if not np.allclose([gamma, *xy], [_SRGB_GAMMA, *_SRGB_CHROMATICITIES], atol=0.005):
            return imagecodecs.cms_profile(
                "rgb" if channels == 3 else "gray",
                whitepoint=xy[:2].tolist(),
                primaries=xy[2:].tolist(),
                gamma=1 / gamma,
            )
    return None
