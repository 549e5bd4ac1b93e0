"""Measuring video through PyAV. Which frames to take is the user's choice, so video has no default decoder."""

from types import ModuleType
from typing import IO, Any

from streambatch.core.arguments import import_extra

EXTENSIONS = ("mp4", "m4v", "mov", "mkv", "webm", "avi", "mpg", "mpeg", "ogv", "wmv", "flv")
MAGIC = rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI "

# A file's content picks the reader, and some of FFmpeg's other readers are playlists that open files and URLs.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,mpegvideo,ogg,asf,flv"}


def measure(file: IO[bytes]) -> dict[str, Any]:
    av = import_extra("av", "video", "measuring video")
    try:
        return _measure(av, file)
    except av.FFmpegError as error:  # Some of these are OSErrors, which would pass for failures of the storage.
        raise ValueError(f"FFmpeg cannot read it: {error.strerror}") from None


def _measure(av: ModuleType, file: IO[bytes]) -> dict[str, Any]:
    with av.open(file, "r", container_options=_OPTIONS, metadata_errors="ignore") as container:
        if not container.streams.video:
            raise ValueError("it holds no video")
        stream = container.streams.video[0]
        frames, seconds = stream.frames, (stream.duration or 0) * stream.time_base
        # A clip that was cut without encoding it again has hidden frames, which its header counts but does not time.
        if not (frames and seconds and stream.average_rate and abs(seconds * stream.average_rate - frames) < 1):
            frames, seconds = _counted(container, stream)
        return {"frames": frames, "duration": float(seconds), "height": stream.height, "width": stream.width}


def _counted(container: Any, stream: Any) -> tuple[int, float]:
    """The frames and seconds of a stream's packets, which are read but not decoded."""
    shown = [(p.pts, p.duration or 0) for p in container.demux(stream) if p.size and not p.is_discard]
    timed = [(start, start + duration) for start, duration in shown if start is not None]
    if timed and len(timed) == len(shown):
        return len(shown), (max(timed)[1] - min(timed)[0]) * stream.time_base
    return len(shown), len(shown) / stream.guessed_rate
