import io

import numpy as np
import pytest
from PIL import Image as Pillow
from PIL import ImageOps
from support.media import by_ffmpeg, deep_png, noise, picture

from streambatch import DataError
from streambatch.formats import codecs
from streambatch.media.images import Image

decode = codecs.decoder("png")
stored = Image(mode=None)


def measure(data):
    return codecs.measure("png", io.BytesIO(data))


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)
    assert found.flags.writeable and found.flags.c_contiguous


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pictures_are_upright_and_measured_so(format, orientation):
    data = picture(noise(8, 16, 3), format, orientation)
    expected = np.array(ImageOps.exif_transpose(Pillow.open(io.BytesIO(data))))
    assert expected.shape == ((8, 16, 3) if orientation < 5 else (16, 8, 3))
    for decoder in (decode, stored, Image(), Image(size=expected.shape[:2])):
        assert_same(decoder(data), expected)
    assert (measure(data)["height"], measure(data)["width"]) == expected.shape[:2]


@pytest.mark.parametrize(
    ("format", "pixels"),
    [
        ("PNG", noise(3, 5)),
        ("PNG", noise(3, 5, dtype=np.uint16)),
        ("TIFF", noise(3, 5, dtype=np.uint16)),
        ("PPM", noise(3, 5, dtype=np.uint16)),
        ("JPEG2000", noise(3, 5, dtype=np.uint16)),
        ("TIFF", -noise(3, 5, dtype=np.int32)),
        ("TIFF", noise(3, 5).astype(np.float32) / -7),
    ],
    ids=range(7),
)
def test_gray_values_are_kept_at_any_depth(format, pixels):
    data = picture(pixels, format)
    assert_same(stored(data), pixels)
    assert_same(decode(data), np.dstack([pixels] * 3))
    assert measure(data)["bits"] == 8 * pixels.itemsize
    if pixels.dtype != np.uint8:
        with pytest.raises(ValueError, match="mode=None"):
            Image()(data)


@pytest.mark.parametrize(
    ("codec", "options"),
    [("png", {"pred": "paeth"}), ("tiff", {"compression_algo": "raw"}), ("tiff", {"compression_algo": "deflate"})],
)
def test_colour_keeps_16_bits(codec, options):
    pixels = noise(6, 8, 3, dtype=np.uint16)
    data = by_ffmpeg(pixels, codec, **options)
    assert_same(decode(data), pixels)
    assert_same(stored(data), pixels)
    assert_same(Image()(data), (pixels >> 8).astype(np.uint8))


def test_a_pgm_keeps_its_values_whatever_its_range():
    assert_same(decode(b"P5 2 1 4095\n\x00\xc8\x0f\xff"), np.uint16([[[200] * 3, [4095] * 3]]))
    assert_same(stored(b"P5 2 1 10\n\x03\x07"), np.uint8([[3, 7]]))


def test_depth_that_cannot_be_read_is_refused():
    pixels = noise(32, 32, 3, dtype=np.uint16)
    for data in (by_ffmpeg(pixels, "ppm"), by_ffmpeg(pixels, "jpeg2000"), deep_png(pixels[..., :2])):
        with pytest.raises(DataError, match=r"all 16 bits.*sb.Image\(\)"):
            decode(data)
        assert Image()(data).shape == (32, 32, 3)


def test_transparency_is_kept_or_laid_on_white_but_never_dropped():
    pixels = np.uint8([[[10, 20, 30, 255], [10, 20, 30, 0]]])
    for data in (
        picture(pixels),
        deep_png(pixels.astype(np.uint16) * 257),
        picture(Pillow.fromarray(pixels).quantize()),
    ):
        with pytest.raises(DataError, match=r"transparent.*RGBA"):
            decode(data)
        assert_same(Image("RGBA")(data), pixels)
        assert_same(Image()(data), np.uint8([[[10, 20, 30], [255, 255, 255]]]))
    assert_same(decode(picture(pixels[:, :1])), pixels[:, :1, :3])


def test_cmyk_becomes_its_colours():
    data = picture(Pillow.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG")
    assert decode(data)[0, 0].tolist() == [255, 0, 0] and stored(data)[0, 0].tolist() == [0, 255, 255, 0]


@pytest.mark.parametrize("format", ["TIFF", "GIF", "PNG", "WEBP"])
def test_further_frames_are_never_dropped(format):
    first, *others = (Pillow.new("RGB", (4, 2), (level,) * 3) for level in (0, 100, 200))
    data = picture(first, format, save_all=True, append_images=others, lossless=True)
    for decoder in (decode, Image()):
        with pytest.raises(ValueError, match=r"3 frames.*mode=None"):
            decoder(data)
    assert stored(data)[:, 1, 3, 0].tolist() == [0, 100, 200] and measure(data)["frames"] == 3


def test_a_preview_is_no_further_frame():
    data = picture(noise(16, 16, 3), "MPO", save_all=True, append_images=[Pillow.new("RGB", (4, 4))])
    assert decode(data).shape == (16, 16, 3)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF", "GIF", "BMP", "WEBP"])
def test_a_picture_that_is_cut_short_is_refused(format):
    data = picture(noise(64, 64, 3), format)
    with pytest.raises(DataError):
        decode(data[: len(data) * 3 // 4])


@pytest.mark.parametrize("size", [24, (20, 36), 160, (140, 190), (300, 200)])
@pytest.mark.parametrize("orientation", [1, 6])
def test_a_size_gives_the_middle_of_the_picture_in_its_proportions(size, orientation):
    smooth = Pillow.fromarray(noise(4, 6, 3)).resize((403, 251), Pillow.BICUBIC)
    data = picture(smooth, "JPEG", orientation, quality=95)
    decoder = Image(size=size)
    expected = np.array(ImageOps.fit(Pillow.fromarray(decode(data)), decoder.sides[::-1], Pillow.BILINEAR))
    assert np.abs(decoder(data).astype(int) - expected).mean() < 2
    assert Image("L", size)(data).shape == decoder.sides


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
def test_fine_detail_is_blended_and_not_sampled(mode):
    stripes = np.tile(np.uint8([0, 255]), (70, 45))
    pixels = Image(mode, 20)(picture(stripes))
    assert pixels.flags.writeable and pixels.flags.c_contiguous
    assert np.abs(np.atleast_3d(pixels)[..., :3] - 127.5).max() < 16


def test_a_mask_keeps_its_labels_when_it_is_scaled():
    mask = Pillow.fromarray(np.uint8([[0, 0, 7, 7, 3, 3, 0, 0]] * 4))
    mask.putpalette(noise(768).tolist())
    assert_same(Image(None, 2)(picture(mask)), np.uint8([[7, 3], [7, 3]]))


@pytest.mark.parametrize("options", [{"mode": "rgb8"}, {"size": 0}, {"size": (1, 2, 3)}, {"size": 2.5}])
def test_unknown_options_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Image(**options)
