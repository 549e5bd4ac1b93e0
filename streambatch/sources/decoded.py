"""Gives each field of files its decoder, whatever the source, and the lengths that the decoded values will have.

A source only hands over bytes, and says in `Field.codec` what they are. They are decoded when their batch is due.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streambatch.core.arguments import listed
from streambatch.core.columns import ABSENT, Array, Coded, Column, Encoded, Ints, Objects, Table
from streambatch.core.errors import DataError, unknown_field
from streambatch.core.schema import Field, describe
from streambatch.formats import codecs
from streambatch.formats.decoding import alternatives
from streambatch.index.columns import narrowed
from streambatch.index.digest import function_digest
from streambatch.media.audio import Audio
from streambatch.media.images import Image
from streambatch.sources.alternatives import with_alternatives
from streambatch.sources.base import Source
from streambatch.sources.decoders import Choice, Decoders, media_kind_of, needs_inflating
from streambatch.sources.media_lengths import MediaLengths
from streambatch.sources.view import View

_SAMPLE = 16


def decoded(source: Source, decoders: Decoders, fields: Iterable[str] | None = None) -> Source:
    """`source` must have been opened with `decoders.decoding(fields)`."""
    named = {one for name in decoders.by_name for one in _named_fields(source, name)}
    choices = {
        name: decoders.choose(name, field.codec)
        for name, field in source.fields.items()
        if field.codec or field.kind == "bytes" or name in named
    }
    for name in decoders.unpickle:
        if name in source.fields and not codecs.is_pickle(source.fields[name].codec or ""):
            raise ValueError(
                f"unpickle names {name!r}, which is no pkl, pickle, pyd or pth file; if it does hold pickles, "
                f"pass decode={{{name!r}: pickle.loads}}, or for torch's files a function that returns "
                "torch.load(io.BytesIO(data))"
            )
    if decoders.by_type and all(choice is True for choice in choices.values()):
        raise ValueError(f"nothing in decode= fits any of the fields {listed(source.fields)}; decode them by name")
    # True and False change nothing for a field without a codec, since it has no default decoder.
    choices = {name: choice for name, choice in choices.items() if source.fields[name].codec or callable(choice)}
    joined = _stray_extensions(source, choices, decoders) if fields is None else {}
    choices |= {one: choices[name] for name, members in joined.items() for one in members}
    view = _Decoded(source, choices, decoders.unpickle) if choices else source
    return with_alternatives(view, [*decoders.by_name, *(fields or ())], joined)


def _stray_extensions(source: Source, choices: dict[str, Choice], decoders: Decoders) -> dict[str, list[str]]:
    """Fields to join because they differ only in extension, as when a folder of "jpg" has a few "png".

    The commonest field takes in the others if it has an image or audio decoder, no record has two of them, and the user
    has named at most one. The result has that field's name, with all of its alternatives.
    """
    alike: dict[tuple[str, str], list[str]] = {}
    for name in choices:
        if source.fields[name].optional and (kind := codecs.media_kind(name)):
            alike.setdefault((name.removesuffix(codecs.codec_of(name)), kind), []).append(name)
    joined = {}
    for members in alike.values():
        named = [one for one in members for name in decoders.by_name if one in name.split(";")]
        if len(members) == 1 or len(named) > 1 or not any(media_kind_of(choices[one]) for one in members):
            continue
        with suppress(ValueError):  # The index has no measures of these files.
            present = np.array([source.values(f"{one}.frames") >= 0 for one in members])
            counts = dict(zip(members, present.sum(axis=1).tolist(), strict=True))
            commonest = max([*named, *members], key=counts.__getitem__)
            if present.sum(axis=0).max() == 1 and media_kind_of(choices[commonest]):
                joined[commonest] = members
    return joined


def _named_fields(source: Source, name: str) -> list[str]:
    found = alternatives(name, source.fields)
    if not found:
        raise unknown_field("decode", name, source.fields)
    for one in found:
        field = source.fields[one]
        if not _holds_files(source, one):
            remedy = f"if it holds paths, pass files={{'file': {one!r}}} and decode 'file'"
            raise ValueError(
                f"decode names {one!r}, which is {describe(field)} and not the bytes of files; "
                + (remedy if field.kind == "text" else "change it in a transform")
            )
    return found


def _holds_files(source: Source, name: str) -> bool:
    field = source.fields[name]
    if field.codec or field.kind not in ("json", "other"):
        return bool(field.codec) or field.kind == "bytes"
    # A struct of bytes and a path has no kind of its own, so its first value must tell.
    column = source.read_once(np.arange(min(source.blocks_near(np.array([0])).counts[0], _SAMPLE))).get(name)
    values = [value for value in column.values() if value is not None and value is not ABSENT] if column else [None]
    return all(type(value) is not Coded and codecs.stored_bytes(value) is not None for value in values[:1])


class _Decoded(View):
    def __init__(self, base: Source, choices: dict[str, Choice], unpickle: tuple[str, ...]) -> None:
        super().__init__(base)
        self._choices = choices
        self._decoders: dict[str, Callable[[bytes], Any]] = {}
        self._measures: dict[str, MediaLengths] = {}
        self.fields = fields = dict(base.fields)
        for name, choice in choices.items():
            stored = fields[name]
            self._decoders[name] = _decoder(name, stored.codec, choice, name in unpickle)
            fields[name] = _field(stored, choice, name in unpickle)
            kind = media_kind_of(choice) or codecs.media_kind(stored.codec)
            # Files that stay bytes have the lengths that their source gives.
            if kind and choice is not False and not (kind == "video" and choice is True):
                self._measures[name] = MediaLengths(base, name, kind, choice)

    def convert(self, table: Table, ids: Ints) -> Table:
        return table | {
            name: _with_decoder(name, table[name], self._decoders[name], choice)
            for name, choice in self._choices.items()
        }

    def lengths(self, name: str, axis: int = 0) -> Array:
        if name in self._measures:
            return narrowed(self._measures[name].lengths(axis))
        return narrowed(self.values(name)) if self._is_measure(name) and axis == 0 else self.base.lengths(name, axis)

    def name_in_base(self, length: str) -> str | None:
        return None if length in self._measures or self._is_measure(length) else length

    def values(self, name: str) -> Array:
        field, _, measure = name.rpartition(".")
        return self._measures[field].values(measure) if self._is_measure(name) else self.base.values(name)

    def named_ranges(self) -> list[tuple[str, range]]:
        chosen = (field for field, choice in self._choices.items() if choice is not True)
        digest = "".join(f" {field} {function_digest(self._decoders[field])}" for field in chosen)
        return [(name + digest, ids) for name, ids in self.base.named_ranges()]

    def _is_measure(self, name: str) -> bool:
        field, _, measure = name.rpartition(".")
        return name not in self.fields and field in self._measures and measure in self._measures[field].names


def _decoder(name: str, codec: str | None, choice: Choice, unpickle: bool) -> Callable[[bytes], Any]:
    if isinstance(choice, bool):
        return codecs.decoder(name, codec, unpickle) if choice else bytes
    return codecs.Decoder(name, choice, needs_inflating(choice) and codecs.is_gzipped(codec or ""))


def _field(stored: Field, choice: Choice, unpickle: bool) -> Field:
    """What the decoded values are. Only those that our own decoders give keep a codec."""
    codec = stored.codec or ""
    like = partial(Field, optional=stored.optional, path=stored.path)
    if isinstance(choice, Image):
        channels = {"L": (), "RGB": (3,), "RGBA": (4,)}.get(choice.mode or "")
        if channels is None:
            return like("other", codec="image/*")
        return like("array", "uint8", (*(choice.sides or (None, None)), *channels), codec="image/*")
    if isinstance(choice, Audio):
        return like("array", "float32", (None,), codec="audio/*") if choice.mono else like("other", codec="audio/*")
    if choice is False:
        is_struct = stored.kind == "json" and codecs.kind(codec) != "json"
        return like("json" if is_struct else "bytes")
    if choice is not True or unpickle:
        return like("other")
    kind = codecs.kind(codec)
    if kind in ("array", "number"):  # Only the source knows their dtype and shape.
        return like("other", codec=codec) if stored.kind == "bytes" else stored
    return like(kind, codec=codec)


def _with_decoder(name: str, column: Column, decoder: Callable[[bytes], Any], choice: Choice) -> Column:
    if isinstance(column, Encoded):
        return replace(column, decode=decoder)
    if not isinstance(column, Objects):  # The source has a quicker way to do what the default decoder does.
        return column

    def coded(value: Any) -> Any:
        if choice is False and isinstance(value, dict):
            return value
        data = codecs.stored_bytes(value)
        if data is not None:
            return Coded(data, decoder)
        return Coded(b"", partial(_refuse, name)) if isinstance(value, dict) else value

    return Objects.of([coded(value) for value in column.values()])


def _refuse(name: str, data: bytes) -> None:
    raise DataError(
        f"the field {name!r} holds no bytes to decode; if it has only the path of a file, "
        f"pass decode={{{name!r}: False}} and read that file in a transform"
    )
