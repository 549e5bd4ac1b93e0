"""Which fields a reader delivers, and how it decodes them."""

from collections.abc import Mapping
from dataclasses import dataclass

from streambatch.core.columns import KEY
from streambatch.core.schema import Field


@dataclass(frozen=True)
class Decoding:
    """What the user asked of the records.

    `fields=None` means all but the key. `decode=False` leaves a tar's members as bytes. `unpickle` names the fields
    that may be unpickled.
    """

    fields: tuple[str, ...] | None = None
    decode: bool = True
    unpickle: tuple[str, ...] = ()

    def choose(self, schema: Mapping[str, Field]) -> list[str] | None:
        """The names to deliver, in the schema's order. None means whatever is found, since there is no schema yet."""
        if self.fields is None:
            return list(schema) or None
        return [name for name in (KEY, *schema) if name in self.fields] if schema else list(self.fields)
