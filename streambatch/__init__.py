"""An exact, fast PyTorch loader for variable-length data that is larger than memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streambatch.collate.batch import Batch as Batch
    from streambatch.collate.collate import Collate as Collate
    from streambatch.core.errors import DataError as DataError
    from streambatch.core.errors import StorageError as StorageError
    from streambatch.formats.tokens import TokenFile as TokenFile
    from streambatch.index import build_index as build_index
    from streambatch.loader import DataLoader as DataLoader
    from streambatch.media.audio import Audio as Audio
    from streambatch.media.images import Image as Image
    from streambatch.mixture import mix as mix
    from streambatch.plan.sizes import Pack as Pack
    from streambatch.plan.sizes import TokenBudget as TokenBudget
    from streambatch.records import Records as Records
    from streambatch.schedule import Schedule as Schedule
    from streambatch.stream import BatchStream as BatchStream
    from streambatch.writer import ShardWriter as ShardWriter
    from streambatch.writer import commit as commit
    from streambatch.writer import write_parallel as write_parallel

# Names are imported on first use, so that writing data and the command line never wait for torch.
_HOMES = {
    "Audio": "media.audio",
    "Image": "media.images",
    "TokenFile": "formats.tokens",
    "Batch": "collate.batch",
    "Collate": "collate.collate",
    "DataLoader": "loader",
    "mix": "mixture",
    "Pack": "plan.sizes",
    "TokenBudget": "plan.sizes",
    "Records": "records",
    "Schedule": "schedule",
    "BatchStream": "stream",
    "DataError": "core.errors",
    "StorageError": "core.errors",
    "ShardWriter": "writer",
    "build_index": "index",
    "commit": "writer",
    "write_parallel": "writer",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'streambatch' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"streambatch.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
