"""`mix`: several datasets as one source."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, Literal, TypeAlias

from streambatch.core.arguments import listed, one_of, suggestion, whole_number
from streambatch.core.schema import Field, merge_alike
from streambatch.plan.mixing import MixtureWeights, source_name
from streambatch.records import Records
from streambatch.schedule import Schedule, scheduled

Weights: TypeAlias = Sequence[float] | Mapping[str, float]


@dataclass(frozen=True)
class Mixture:
    """What `mix` was given, checked. `names` is empty if the sources have none."""

    sources: tuple[Records, ...]
    fields: dict[str, Field]
    names: tuple[str, ...] = ()
    weights: Schedule[tuple[float, ...]] | None = None
    epoch_size: int | None = None
    by_length: bool = False

    def weights_at(self, step: int, *, has_epochs: bool) -> MixtureWeights | None:
        """None if an epoch is simply every record. Otherwise the sources' sizes stand in for missing weights."""
        if has_epochs and self.weights is None and self.epoch_size is None:
            return None
        sizes = [len(source) for source in self.sources]
        weights = tuple(map(float, sizes)) if self.weights is None else self.weights[step]
        found = MixtureWeights(weights, (self.epoch_size or sum(sizes)) * has_epochs, self.by_length, self.names)
        if has_epochs:
            found.check(sizes)
        return found


def mix(
    sources: Sequence[Any] | Mapping[str, Any],
    weights: Weights | Schedule[Weights] | None = None,
    *,
    epoch_size: int | None = None,
    by: Literal["records", "length"] = "records",
) -> Mixture:
    """Combine datasets into a source for `BatchStream`. `batch.sources` tells which one each record came from.

    Args:
        sources: `Records`, or what `Records` takes, in a list or in a dict by name. They must have the same fields.
        weights: Each source's share, in a list or in a dict by name, or a `Schedule` of those. A source goes on where
            it was, and starts again only when all its records have been seen. Without weights, an epoch is every
            record of every source.
        epoch_size: Records per epoch. The default is the number of records in all sources together.
        by: Whether the weights are shares of the `"records"` or of their total `"length"`.
    """
    names = tuple(sources) if isinstance(sources, Mapping) else ()
    given = list(sources.values()) if isinstance(sources, Mapping) else sources
    if not isinstance(given, list | tuple) or not given or any(isinstance(source, Mixture) for source in given):
        raise TypeError("mix takes a non-empty list or dict of datasets, none of them a mixture itself")
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"the names of a mixture's sources must be text, not {listed(names)}")
    parts = tuple(source if isinstance(source, Records) else Records(source) for source in given)
    if one_of("by", by, ("records", "length")) == "length" and weights is None:
        raise ValueError('by="length" says what the weights count, so it needs weights')
    checked = None if weights is None else scheduled(weights, partial(_checked, parts, names))
    size = None if epoch_size is None else whole_number("epoch_size", epoch_size)
    return Mixture(parts, _common_fields(parts, names), names, checked, size, by == "length")


def _checked(parts: Sequence[Records], names: tuple[str, ...], weights: Any) -> tuple[float, ...]:
    if isinstance(weights, Mapping):
        if not names:
            raise TypeError("weights by name need sources by name, as in mix({'web': web, 'code': code}, weights)")
        for name in (name for name in weights if name not in names):
            raise ValueError(f"the weights name {name!r}, but the sources are {listed(names)}{suggestion(name, names)}")
        if missing := [name for name in names if name not in weights]:
            raise ValueError(f"the weights {dict(weights)} lack {listed(missing)}; to leave a source out, give it 0")
        weights = [weights[name] for name in names]
    if len(weights) != len(parts) or not all(isinstance(w, Real) and 0 <= float(w) < math.inf for w in weights):
        raise ValueError(f"weights={list(weights)} must be one number of zero or more for each of {len(parts)} sources")
    if not any(weights):
        raise ValueError("the weights are all zero; give at least one source a share")
    for number, (part, weight) in enumerate(zip(parts, weights, strict=True)):
        if weight and not len(part):
            raise ValueError(
                f"{source_name(number, names)} has a weight of {weight} but no records; check its filter or slice"
            )
    return tuple(map(float, weights))


def _common_fields(parts: Sequence[Records], names: tuple[str, ...]) -> dict[str, Field]:
    common = parts[0].fields
    for number, part in enumerate(parts[1:], 1):
        try:
            common = merge_alike(common, part.fields)
        except ValueError as error:
            raise ValueError(
                f"{source_name(0, names)} and {source_name(number, names)} cannot be mixed: {error}; store them alike, "
                "choose the same fields in each with Records(..., fields=[...]), or give fields the same name with "
                "records.rename(...)"
            ) from None
    return common
