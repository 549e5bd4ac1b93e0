"""Images as arrays, upright and at their stored depth, through Pillow."""

import io
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any

import numpy as np

from streambatch.core.arguments import import_extra, one_of, whole_number
from streambatch.core.columns import Array
from streambatch.core.errors import is_damage
from streambatch.media import image_depth

EXTENSIONS = (
    *("jpg", "jpeg", "jpe", "jfif", "png", "apng", "webp", "avif", "gif", "bmp"),
    *("tif", "tiff", "jp2", "j2k", "pbm", "pgm", "ppm", "pnm"),
)
MAGIC = rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|BM....\0{4}|II[*+]\0|MM\0[*+]|P[1-6]\s|....(ftypavi[fs]|jP  )"

MAX_PIXELS = 1 << 30
"""The most pixels in all frames of an image together. Pillow has its own limit for one frame."""

# A file's content picks the reader, whatever its name says, and some of Pillow's other readers start programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")
_READ_AT_ONCE = 1 << 20
_ORIENTATION, _SUBFILE_TYPE = 274, 254
_KEEP_PIXELS = "get the stored pixels with sb.Image(mode=None)"


class WouldLose(ValueError):
    """An image is sound, but its decoder would drop a part of it."""


@dataclass(frozen=True)
class Image:
    """Decodes an image to an array `[height, width, channels]`, or `[height, width]` for one channel, upright.

    Args:
        mode: "RGB", "RGBA" or "L" (gray) give uint8; without "A", what is transparent is laid on white. `None` gives
            the stored channels and depth, such as a mask's palette numbers, and several frames along a first axis.
        size: `(height, width)`, or one number for a square. The image is scaled until it covers that size, and the
            middle is cut out. With `mode=None` each pixel is the nearest stored one, so labels are never blended.
    """

    mode: str | None = "RGB"
    size: int | tuple[int, int] | None = None

    def __post_init__(self) -> None:
        one_of("mode", self.mode, ("RGB", "RGBA", "L", None))
        if self.size is not None:
            sides = self.size if isinstance(self.size, tuple | list) else (self.size, self.size)
            if len(sides) != 2:
                raise ValueError(f"size must be one number or (height, width), not {self.size!r}")
            object.__setattr__(self, "size", tuple(whole_number("size", side) for side in sides))
        _pillow()

    @property
    def sides(self) -> tuple[int, int] | None:
        """The height and width of every decoded image, if they are fixed."""
        return self.size if isinstance(self.size, tuple) else None

    def __call__(self, data: bytes) -> Array:
        with _open(io.BytesIO(data)) as image:
            orientation, sides = _orientation(image), self.sides
            if sides and orientation > 4:
                sides = sides[1], sides[0]
            if self.mode is None:
                frames = [_upright(_sampled(pixels, sides), orientation) for pixels in _stored_frames(image, data)]
                return frames[0] if len(frames) == 1 else np.stack(frames)
            _check_one_frame(image)
            # Eight bits are enough for a photograph, but deep gray images hold depths, heights or densities.
            if _is_deep_gray(image):
                raise WouldLose(f"its {image_depth.bits(image)}-bit values do not fit into uint8; {_KEEP_PIXELS}")
            if sides is None:
                return _upright(np.array(_in_mode(image, self.mode)), orientation)
            return _upright(_scaled(image, self.mode, sides), orientation)


def read_image(data: bytes) -> Array:
    """`[height, width, 3]` in RGB at the stored depth. An image that this would take something from is refused."""
    with _open(io.BytesIO(data)) as image:
        orientation = _orientation(image)
        _check_one_frame(image)
        if image_depth.bits(image) > 8:
            pixels = image_depth.stored_pixels(image, lambda: _open(io.BytesIO(data)))
            if image.mode == "CMYK":
                raise WouldLose(f"it has 16-bit CMYK; {_KEEP_PIXELS}, or 8-bit RGB with sb.Image()")
        else:
            pixels = np.array(_in_mode(image, "RGBA" if _has_alpha(image) else "RGB"))
    if pixels.ndim == 2:
        pixels = np.dstack([pixels] * 3)
    elif pixels.shape[2] == 4:
        if pixels[..., 3].min() < np.iinfo(pixels.dtype).max:
            raise WouldLose(
                'parts of it are transparent; keep that with sb.Image(mode="RGBA"), or lay it on white with sb.Image()'
            )
        pixels = pixels[..., :3]
    return _upright(pixels, orientation)


def measure(file: IO[bytes]) -> dict[str, Any]:
    with _open(file) as image:
        width, height = image.size[::-1] if _orientation(image) > 4 else image.size
        found = {"height": height, "width": width, "bits": image_depth.bits(image), "frames": len(_frames(image))}
        found["deep_gray"] = int(_is_deep_gray(image))
        return found | {"transparent": int(_has_alpha(image) and _shows_through(image))}


def _is_deep_gray(image: Any) -> bool:
    return bool(image.mode.startswith(("I", "F")))


def _shows_through(image: Any) -> bool:
    """Only the pixels tell, since many programs save an alpha channel that is opaque all over."""
    try:
        return bool(image.convert("RGBA").getchannel("A").getextrema()[0] < 255)
    except Exception as error:
        if not is_damage(error):
            raise
        return False  # It fails when it is read, where it can be skipped.


@lru_cache
def _pillow() -> Any:
    pillow = import_extra("PIL.Image", "images", "decoding images")
    pillow.init()
    return pillow


def _open(file: IO[bytes]) -> Any:
    pillow = _pillow()
    try:
        image = pillow.open(file, formats=[name for name in _FORMATS if name in pillow.OPEN])
    except pillow.UnidentifiedImageError:
        raise ValueError("it is no image of a kind that Pillow can read") from None
    image.decodermaxblock = _READ_AT_ONCE  # JPEG decodes faster when its data does not come in small parts.
    return image


def _orientation(image: Any) -> int:
    """EXIF's number for how the pixels lie: 1 is upright, and from 5 on the height and width are swapped."""
    if image.format != "TIFF":  # Pillow turns these itself.
        with suppress(Exception):  # Damaged EXIF data is common, and viewers show such a picture as it lies.
            # The method of PNG images would decode all pixels first.
            orientation = _pillow().Image.getexif(image).get(_ORIENTATION)
            return int(orientation) if orientation in range(1, 9) else 1
    return 1


def _upright(pixels: Array, orientation: int) -> Array:
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    down, across = (-1 if orientation in flipped else 1 for flipped in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return np.ascontiguousarray(pixels[::down, ::across])


def _frames(image: Any) -> list[int]:
    """The numbers of the frames or pages, without the previews that cameras and scanners add."""
    if image.format == "MPO":
        entries = image.mpinfo[0xB002]
        return [n for n, entry in enumerate(entries) if not n or "Multi-Frame" in entry["Attribute"]["MPType"]]
    numbers = list(range(getattr(image, "n_frames", 1)))
    if image.format == "TIFF" and len(numbers) > 1:
        numbers = [n for n in numbers if image.seek(n) or not n or not image.tag_v2.get(_SUBFILE_TYPE, 0) & 1]
        image.seek(0)
    return numbers


def _check_one_frame(image: Any) -> None:
    if (count := len(_frames(image))) > 1:
        raise WouldLose(
            f"it has {count:,} frames or pages; get them all with sb.Image(mode=None), or the first with "
            'webdataset.imagehandler("rgb8")'
        )


def _stored_frames(image: Any, data: bytes) -> Iterator[Array]:
    numbers = _frames(image)
    if len(numbers) * image.width * image.height > MAX_PIXELS:
        raise ValueError(f"its {len(numbers):,} frames have more than the limit of {MAX_PIXELS:,} pixels")
    first = image.mode, image.size
    for number in numbers:
        image.seek(number)
        if len(numbers) > 1 and image.format == "GIF":  # Each frame may have a palette of its own.
            yield np.array(image.convert("RGBA"))
        elif (image.mode, image.size) != first:
            raise ValueError("its pages differ in size or mode, so they make no one array; give a function of bytes")
        else:
            yield image_depth.stored_pixels(image, lambda: _open(io.BytesIO(data)))


def _has_alpha(image: Any) -> bool:
    return image.mode in ("RGBA", "RGBa", "LA", "PA") or "transparency" in image.info


def _in_mode(image: Any, mode: str) -> Any:
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        image = _cmyk_to_rgb(profile)(image)
    if image.mode == "LAB":  # Pillow converts it to nothing else.
        image = image.convert("RGB")
    if mode != "RGBA" and _has_alpha(image):
        image = _pillow().alpha_composite(_pillow().new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


@lru_cache(8)
def _cmyk_to_rgb(profile: bytes) -> Any:
    """Inks have no colours without their profile, so Pillow's plain formula is only for images that lack one."""
    cms = import_extra("PIL.ImageCms", "images", "decoding images")
    try:
        return cms.buildTransform(io.BytesIO(profile), cms.createProfile("sRGB"), "CMYK", "RGB").apply
    except cms.PyCMSError:  # Converters often leave the profile of the RGB original in place.
        return lambda image: image.convert("RGB")


def _scaled(image: Any, mode: str, sides: tuple[int, int]) -> Array:
    stored, scale = image.size, min(image.height / sides[0], image.width / sides[1])
    # Only JPEG can decode at a smaller scale. It says how much of the result the picture covers.
    reduced = image.draft(None, (math.ceil(image.width / scale), math.ceil(image.height / scale)))
    width, height = reduced[1][2:] if reduced else stored
    image, box = _in_mode(image, mode), _middle(height, width, sides)
    # Torch cuts only at whole pixels, which would show if they were enlarged, and it does not weigh colours by alpha.
    if mode == "RGB" and scale > 1 and image.size == stored:
        return _shrunk(np.array(image.crop([int(edge + 0.5) for edge in box])), sides)
    return np.array(image.resize(sides[::-1], _pillow().BILINEAR, box))


def _shrunk(pixels: Array, sides: tuple[int, int]) -> Array:
    """Torch has Pillow's antialiased bilinear filter, and runs it on RGB in a third of the time."""
    import torch

    batch = torch.from_numpy(pixels).unsqueeze(0).permute(0, 3, 1, 2)
    batch = torch.nn.functional.interpolate(batch, sides, mode="bilinear", antialias=True)
    return batch[0].permute(1, 2, 0).numpy()


def _middle(height: float, width: float, sides: tuple[int, int]) -> tuple[float, float, float, float]:
    """The left, top, right and bottom of the largest centred box with the proportions of `sides`."""
    scale = min(height / sides[0], width / sides[1])
    left, top = max(width - scale * sides[1], 0) / 2, max(height - scale * sides[0], 0) / 2
    return left, top, width - left, height - top


def _sampled(pixels: Array, sides: tuple[int, int] | None) -> Array:
    if sides is None:
        return pixels
    left, top, right, bottom = _middle(pixels.shape[0], pixels.shape[1], sides)
    rows = top + (np.arange(sides[0]) + 0.5) * (bottom - top) / sides[0]
    columns = left + (np.arange(sides[1]) + 0.5) * (right - left) / sides[1]
    sampled: Array = pixels[np.ix_(rows.astype(int), columns.astype(int))]
    return sampled
