"""Flat files of token ids, in which one token ends each document."""

import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import DTypeLike

from streambatch.core.arguments import whole_number
from streambatch.core.columns import Array, Arrays, Ints, Table
from streambatch.core.errors import DataError
from streambatch.core.schema import Field
from streambatch.formats.base import FetchedBlocks
from streambatch.formats.decoding import Decoding
from streambatch.formats.streams import ByteFormat, Cut, Lookahead, check_counts, cuts_of

FIELD = "tokens"
MAX_DOCUMENT = 256 << 20

_LLM_C_HEADER = 1024
_LLM_C_DTYPES = {20240520: "uint16", 20240801: "uint32"}
_NPY_HEADER = 1 << 14


@dataclass(frozen=True)
class TokenFile:
    """The `format=` of flat `.bin` or `.npy` files of token ids. A record is a document, in the field "tokens".

    Args:
        dtype: The integer type that the file was written with, such as "uint16".
        eos: The token that ends each document. It stays in the record as its last token.
    """

    dtype: DTypeLike
    eos: int

    def __post_init__(self) -> None:
        try:
            dtype: Any = np.dtype(self.dtype)
        except TypeError:
            dtype = np.dtype(object)
        if dtype.kind not in "iu" or not dtype.isnative:
            raise ValueError(f'dtype={self.dtype!r} is not a type of token ids; give one such as "uint16" or "int32"')
        if not np.iinfo(dtype).min <= whole_number("eos", self.eos, least=None) <= np.iinfo(dtype).max:
            raise ValueError(f"eos={self.eos} does not fit {dtype}; give the dtype that the file was written with")

    def as_format(self) -> str:
        return f"tokens?dtype={np.dtype(self.dtype).name}&eos={int(self.eos)}"


class Tokens(ByteFormat):
    """Tokens after a file's last `eos` are its last document."""

    def __init__(self, fields: Mapping[str, Field], decoding: Decoding, dtype: str, eos: str) -> None:
        super().__init__(fields, decoding)
        self._dtype, self._eos = np.dtype(dtype), int(eos)

    def cut(self, ahead: Lookahead, block_size: int) -> Iterator[Cut]:
        promised, start = self._skip_header(ahead), ahead.offset
        while len(ahead.peek(1)):
            yield from self._next_documents(ahead, block_size, is_first=ahead.offset == start)
        count = (ahead.offset - start) // self._dtype.itemsize
        if promised not in (None, count):
            raise _bad(ahead, f"has {count:,} tokens, but its header says {promised:,}; it is cut short, so restore it")

    def parse(self, fetched: FetchedBlocks) -> Table:
        tokens, width = fetched.data.view(self._dtype), self._dtype.itemsize
        ends = np.union1d(np.flatnonzero(tokens == self._eos) + 1, fetched.edges[1:] // width)
        documents = _documents(tokens, ends)
        check_counts(documents.starts * width, fetched)
        return {FIELD: documents}

    def _next_documents(self, ahead: Lookahead, size: int, is_first: bool) -> list[Cut]:
        width = self._dtype.itemsize
        size += -size % width
        while True:
            raw = ahead.peek(size)
            if len(raw) % width:
                raise _bad(ahead, f"does not hold a whole number of {self._dtype}; check the dtype, or restore it")
            tokens = raw.view(self._dtype)
            ends, is_last = np.flatnonzero(tokens == self._eos) + 1, len(raw) < size
            if len(ends) or is_last or size >= MAX_DOCUMENT:
                break
            size = min(4 * size, MAX_DOCUMENT)
        if not len(ends) and (is_first or not is_last):
            where = f"{len(tokens):,} tokens of {self._dtype} from byte {ahead.offset:,}"
            raise _bad(ahead, f"has no token {self._eos} in the {where}; check the dtype and eos of the TokenFile")
        if is_first and _look_wider(tokens):
            wider = np.dtype(f"{self._dtype.kind}{2 * width}")
            raise _bad(ahead, f"read as {self._dtype} has next to nothing in every second token; try the dtype {wider}")
        documents = _documents(tokens, np.union1d(ends, [len(tokens)]) if is_last else ends)
        starts, sizes = documents.starts * width, documents.sizes() * width
        return cuts_of(ahead, starts, sizes, int(sizes.sum()), lambda rows: {FIELD: documents.take(rows)})

    def _skip_header(self, ahead: Lookahead) -> int | None:
        """Move past the header of numpy or of llm.c if there is one, and give the number of tokens that it states."""
        head = ahead.peek(_NPY_HEADER).tobytes()
        dtype: Any = _LLM_C_DTYPES.get(int.from_bytes(head[:4], "little"))
        if head.startswith(npy.MAGIC_PREFIX):
            file = io.BytesIO(head)
            try:
                read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
                shape, is_transposed, dtype = read(file)
            except Exception as error:  # numpy reads the header with Python's parser, and lets its errors through.
                raise _bad(ahead, f"has a damaged header ({error!r}); restore it") from None
            if is_transposed:
                raise _bad(ahead, "holds its array column by column; save array.ravel() instead")
            size, count = file.tell(), int(np.prod(shape))
        elif dtype and not any(head[12:_LLM_C_HEADER]):
            size, count = _LLM_C_HEADER, int.from_bytes(head[8:12], "little")
        else:
            return None
        if dtype != self._dtype:
            raise _bad(ahead, f"holds {dtype}, not {self._dtype}; give TokenFile that dtype, or convert the file")
        ahead.skip(size)
        return count


def _documents(tokens: Array, ends: Ints) -> Arrays:
    sizes = np.diff(ends, prepend=0)
    return Arrays(tokens, ends - sizes, sizes[:, None])


def _look_wider(tokens: Array) -> bool:
    """Ids that are read at half their width alternate with their upper halves, which are 0 for most vocabularies."""
    lower, upper = tokens[0::2], tokens[1::2]
    return len(upper) >= 32 and upper.min() == 0 and upper.max() <= 3 < 64 < lower.max()


def _bad(ahead: Lookahead, problem: str) -> DataError:
    return DataError(f"{ahead.shard.location} {problem}")
