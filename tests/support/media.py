"""Small images, recordings and clips, as their libraries save them."""

import io
import json
import struct
import zlib

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
from PIL import Image

from support.tars import tar


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype, endpoint=True)


def picture(pixels, format="PNG", orientation=None, **options):
    image = Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][274] = orientation
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def deep_png(pixels):
    """Pillow cannot write 16 bits of colour."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def by_ffmpeg(pixels, codec, **options):
    """16 bits of RGB, in an image format that FFmpeg writes."""
    encoder = av.CodecContext.create(codec, "w")
    encoder.height, encoder.width = pixels.shape[:2]
    encoder.pix_fmt, encoder.options = "rgb48be" if codec in ("png", "ppm") else "rgb48le", options
    packets = encoder.encode(av.VideoFrame.from_ndarray(pixels, "rgb48le")) + encoder.encode(None)
    return b"".join(map(bytes, packets))


def tone(frames, rate=16_000, channels=1):
    wave = np.sin(2 * np.pi * 440 * np.arange(frames) / rate) / 2
    return wave if channels == 1 else np.outer(wave, np.linspace(1, 0.5, channels))


def sound(samples, rate=16_000, format="WAV", **options):
    soundfile.write(file := io.BytesIO(), samples, rate, format=format, **options)
    return file.getvalue()


def clip(frames, rate=10, format="mp4"):
    with av.open(file := io.BytesIO(), "w", format) as container:
        stream = container.add_stream("mpeg4", rate, width=32, height=16)
        for _ in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(noise(16, 32, 3), "rgb24")))
        container.mux(stream.encode(None))
    return file.getvalue()


def save_media(path, rows):
    """Rows of files by extension: as a tar, as the Hub stores them in Parquet, or as a folder, by the path's suffix."""
    files = {f"{number}.{name}": data for number, row in enumerate(rows) for name, data in row.items()}
    if path.suffix == ".tar":
        path.write_bytes(tar(files))
    elif path.suffix == ".parquet":
        structs = [
            {n: {"bytes": d, "path": f"{number}.{n}"} for n, d in row.items()} for number, row in enumerate(rows)
        ]
        features = {name: {"_type": "Image" if name in ("png", "jpg") else "Audio"} for name in rows[0]}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        pq.write_table(pa.Table.from_pylist(structs).replace_schema_metadata(metadata), path)
    else:
        path.mkdir()
        for name, data in files.items():
            (path / name).write_bytes(data)
    return path
