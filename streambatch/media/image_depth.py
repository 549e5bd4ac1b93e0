"""Getting every stored bit of an image. Pillow alone cuts colour images down to 8 bits without a word."""

import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from streambatch.core.columns import Array

_BITS_PER_SAMPLE, _PLANES, _SAMPLE_FORMAT = 258, 284, 339
_UNSIGNED, _SIGNED = 1, 2
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_HEAD = 1 << 16


def bits(image: Any) -> int:
    """The bits per channel in the file of a Pillow image that has not been loaded yet."""
    if image.format == "TIFF":
        return int(max(image.tag_v2.get(_BITS_PER_SAMPLE, (1,))))
    if image.format == "PNG":
        return 16 if image.tile and ";16" in _layout(image.tile[0]) else 8
    if image.format == "PPM":
        return 32 if image.mode == "F" else 16 if image.mode == "I" or (_ppm_largest(image) or 0) > 255 else 8
    if image.format == "JPEG2000" and (found := re.search(rb"(?s)\xff\x4f\xff\x51.{38}(.)", _head(image))):
        return (found[1][0] & 0x7F) + 1
    if image.format == "AVIF" and (found := re.search(rb"(?s)av1C..(.)", _head(image))):
        return {0x40: 10, 0x60: 12}.get(found[1][0] & 0x60, 8)
    return 8


def stored_pixels(image: Any, reopen: Callable[[], Any]) -> Array:
    """The current frame's values as they are stored. `reopen` opens the same file once more."""
    depth = bits(image)
    if depth > 8 and not image.mode.startswith(("I", "F")):
        return _deep_colour(image, reopen, depth)
    largest = _ppm_largest(image) if image.format == "PPM" else None
    pixels = np.array(image)
    if largest:  # Pillow has stretched the values to the whole range.
        pixels = np.rint(pixels * (largest / (65535 if image.mode == "I" else 255))).astype(pixels.dtype)
    pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
    if depth > 8 * pixels.itemsize:
        raise _too_deep(depth)
    if image.format == "TIFF":
        # Pillow has only unsigned integers of 8 bits, and only signed ones of 32.
        kind = {(_SIGNED, 8): np.int8, (_UNSIGNED, 32): np.uint32}
        return pixels.view(kind.get((image.tag_v2.get(_SAMPLE_FORMAT, (_UNSIGNED,))[0], depth), pixels.dtype))
    return pixels.astype(np.uint16) if image.mode == "I" else pixels


def _deep_colour(image: Any, reopen: Callable[[], Any], depth: int) -> Array:
    """Pillow keeps each value's high byte. Told the opposite byte order, it keeps the low one."""
    layouts = {_layout(tile) for tile in image.tile}
    layout = layouts.pop()
    in_planes = image.format == "TIFF" and image.tag_v2.get(_PLANES, 1) != 1
    if layouts or in_planes or not re.fullmatch(r"(RGB[AX]?|CMYK);16[BLN]", layout):
        raise _too_deep(depth)
    swapped = layout[:-1] + _OTHER_BYTE_ORDER[layout[-1]]
    with reopen() as again:
        again.seek(image.tell())
        again.tile = [_with_layout(tile, swapped) for tile in again.tile]
        pixels: Array = np.array(image).astype(np.uint16) << 8 | np.array(again)
    return pixels


def _ppm_largest(image: Any) -> int | None:
    """The largest value that the header allows, unless Pillow can take the bytes as they are."""
    decoder, _, _, arguments = image.tile[0]
    return None if decoder == "raw" or isinstance(arguments, str) else int(arguments[-1])


def _layout(tile: Any) -> str:
    """Pillow's "raw mode": how a part of the file holds its pixels, such as "RGB;16B"."""
    return str(tile[3] if isinstance(tile[3], str) else tile[3][0])


def _with_layout(tile: Any, layout: str) -> Any:
    arguments = layout if isinstance(tile[3], str) else (layout, *tile[3][1:])
    return tile._replace(args=arguments)


def _head(image: Any) -> bytes:
    position = image.fp.tell()
    image.fp.seek(0)
    head: bytes = image.fp.read(_HEAD)
    image.fp.seek(position)
    return head


def _too_deep(depth: int) -> ValueError:
    return ValueError(
        f"Pillow cannot read all {depth} bits of this kind of image; give a function of bytes that can, "
        "or take 8 bits of a colour image with sb.Image()"
    )
