"""Refuses, before the first batch, sound images that their decoder would refuse when their batch is due."""

import numpy as np

from streambatch.core.columns import to_records
from streambatch.core.errors import DataError
from streambatch.formats.codecs import media_kind
from streambatch.media.images import WouldLose
from streambatch.sources.subset import Subset, Subsets

_USUAL = {"transparent": 0, "frames": 1, "deep_gray": 0}
"""Every decoder takes an image whose measures are no higher than these."""


def refuse_undecodable(subsets: Subsets) -> None:
    for part in subsets.parts:
        for name, field in part.source.fields.items():
            # A dataset in memory has no index, and is not read up front.
            if field.kind != "bytes" and media_kind(field.codec) == "image" and not part.source.random_access:
                _try_unusual_images(part, name)


def _try_unusual_images(part: Subset, name: str) -> None:
    """Decode the first image of each unusual sort, which stands for the rest."""
    for measure, usual in _USUAL.items():
        try:
            unusual = np.flatnonzero(part.values(f"{name}.{measure}") > usual)
        except ValueError:  # These files have not been measured.
            return
        for record_id in part.ids(unusual[:1]).tolist():
            try:
                to_records({name: part.source.read_once(np.array([record_id]))[name]})
            except DataError as error:  # Damage is reported, or skipped, when its batch is due.
                if isinstance(error.__cause__, WouldLose):
                    raise DataError(
                        f"{part.describe(record_id)} cannot be decoded as it is: {error.__cause__}. Give the decoder "
                        f"of that field in Records(decode={{...}}), or leave the {len(unusual):,} such record(s) "
                        f"out with records.filter(lambda r: ~(r[{f'{name}.{measure}'!r}] > {usual}))"
                    ) from None
