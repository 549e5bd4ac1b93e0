"""Which fields a reader delivers, and how it decodes them."""

from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from streambatch.core.columns import KEY
from streambatch.core.schema import Field


@dataclass(frozen=True)
class Decoding:
    """What the user asked of the records.

    `fields=None` means all but the key. `decode=False` leaves a tar's members as bytes, and `raw` does so for the
    fields that get a decoder of the user's. `unpickle` names the fields that may be unpickled.
    """

    fields: tuple[str, ...] | None = None
    decode: bool = True
    unpickle: tuple[str, ...] = ()
    raw: Container[str] = field(default=(), compare=False, repr=False)

    def decodes(self, name: str) -> bool:
        return self.decode and name not in self.raw

    def among(self, available: Collection[str]) -> Self:
        """With each name such as "jpg;png" in `fields` replaced by those of its alternatives that the records have."""
        if self.fields is None:
            return self
        names = (found for name in self.fields for found in alternatives(name, available) or [name])
        return replace(self, fields=tuple(dict.fromkeys(names)))

    def choose(self, schema: Mapping[str, Field]) -> list[str] | None:
        """The names to deliver, in the schema's order. None means whatever is found, since there is no schema yet."""
        if self.fields is None:
            return list(schema) or None
        return [name for name in (KEY, *schema) if name in self.fields] if schema else list(self.fields)


def alternatives(name: str, available: Collection[str]) -> list[str]:
    """The fields that a name stands for: itself, or those of "jpg;png" that are there."""
    return [name] if name in available else [one for one in dict.fromkeys(name.split(";")) if one in available]
