"""The stored form of the phases that led to a position: their sources, their recipes and their steps.

It is lists all the way down, since `torch.distributed.checkpoint` wants every state to have the same keys.
"""

import ast
import base64
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, replace
from itertools import groupby
from typing import Any

import numpy as np

from streambatch.core.arguments import whole_number
from streambatch.core.checksum import checksum
from streambatch.plan.mixing import MixtureWeights
from streambatch.plan.position import VERSION, Leg, Legs, Phase, RoundStart
from streambatch.plan.recipe import Recipe, RecipeSource
from streambatch.plan.settings import LengthField, Settings
from streambatch.plan.sizes import BatchSize, Pack, TokenBudget, batch_size_of

_PLAIN = ("pad_to_bucket", "shuffle", "seed", "buffer_size", "drop_last", "even_steps", "lanes")
_MOST_LISTED = 8
_LONGEST_SIZE = 1000
_MOST_SOURCES = 1_000_000


class UnknownRecipeError(Exception):
    """A state does not hold all of an earlier recipe, and the stream does not have it either."""


def brief(text: str, most: int = 80) -> str:
    return text if len(text) <= most else f"{text[:56]}... #{checksum(text.encode()):016x}"


def identity_of(recipes: Sequence[Recipe]) -> dict[str, Any]:
    """The settings that plans depend on, as short JSON values. States of version 1 have the same texts."""
    settings, fields = recipes[0].settings, recipes[0].settings.length_fields
    collating = ["concat" if field.concat else f"pad_to_multiple={field.multiple}" for field in fields]
    pads = any(recipe.settings.size.counts_padding for recipe in recipes)

    def by_step(text_of: Callable[[Recipe], str | None]) -> str | None:
        starts = zip([0, *(recipe.until for recipe in recipes)], map(text_of, recipes), strict=False)
        changes = [next(same) for _, same in groupby(starts, key=lambda start: start[1])]
        text = changes[0][1] if len(changes) == 1 else ", ".join(f"{text} from step {at}" for at, text in changes)
        return text and brief(text)

    return {
        "mixture": by_step(lambda recipe: recipe.mixture.identity() if recipe.mixture else None),
        "batch_size": by_step(lambda recipe: recipe.settings.size.identity()),
        "length": brief(repr([(field.name, field.axis) for field in fields])),
        "collate": brief(repr(collating if pads else [])),
        "buckets": brief(repr(settings.buckets)),
        **{name: getattr(settings, name) for name in _PLAIN},
        "contiguous": settings.contiguous,
        "steps": recipes[-1].until,
    }


def phases_to_json(phases: Sequence[Phase], records: Sequence[int]) -> dict[str, Any]:
    """Each recipe is stored once, as what it changed. `records` are the sources' present sizes, by their number."""
    recipes = {recipe: number for number, recipe in enumerate(dict.fromkeys(phase.recipe for phase in phases))}
    changes = []
    before: dict[str, Any] = {}
    for recipe in recipes:
        values = _recipe_to_json(recipe, records)
        changes.append([[name, value] for name, value in values.items() if name not in before or before[name] != value])
        before = values
    rows = [
        [
            recipes[one.recipe],
            one.epoch,
            [list(leg) for leg in one.legs],
            one.finished,
            one.round_start and [*one.round_start[:3], [list(run) for run in one.round_start.epoch_ranks]],
        ]
        for one in phases
    ]
    return {"recipes": changes, "phases": rows}


def phases_from_json(
    saved: Mapping[str, Any], sources: Sequence[int], records: Sequence[int], sizes: Sequence[BatchSize]
) -> list[Phase]:
    """`sources` and `records` say for each number which source it is today, and how large it was when saved."""
    recipes = []
    values: dict[str, Any] = {}
    for changed in saved["recipes"]:
        values |= dict(changed)
        recipes.append(_recipe_from_json(values, sources, records, sizes))
    return [
        Phase(
            recipes[recipe],
            whole_number("epoch", epoch, 0),
            legs_from_json(legs),
            bool(finished),
            _round_start(round_start),
        )
        for recipe, epoch, legs, finished, round_start in saved["phases"]
    ]


def legs_from_json(legs: Any) -> Legs:
    return tuple(
        Leg(whole_number("ranks", ranks), whole_number("workers", workers), whole_number("steps", steps))
        for ranks, workers, steps in legs
    )


def _round_start(saved: Any) -> RoundStart | None:
    if saved is None:
        return None
    step, drawn, shortened, runs = saved
    epoch_ranks = tuple((whole_number("epoch", epoch, 0), whole_number("ranks", ranks)) for epoch, ranks in runs)
    return RoundStart(whole_number("step", step, 0), whole_number("drawn", drawn, 0), bool(shortened), epoch_ranks)


def _recipe_to_json(recipe: Recipe, records: Sequence[int]) -> dict[str, Any]:
    settings, mixture = recipe.plain_settings, recipe.mixture
    return settings | {
        "size": brief(settings["size"], _LONGEST_SIZE),
        "length_fields": [list(astuple(field)) for field in settings["length_fields"]],
        "buckets": list(settings["buckets"]) if isinstance(settings["buckets"], tuple) else settings["buckets"],
        # Both are differences, which are mostly zero and so take no room.
        "moved": _packed([source.number - index for index, source in enumerate(recipe.sources)]),
        "appended": _packed([records[source.number] - source.records for source in recipe.sources]),
        "weights": mixture and _packed(mixture.weights),
        "epoch_size": mixture and mixture.epoch_size,
        "by_length": mixture and mixture.by_length,
        "until": recipe.until,
    }


def _recipe_from_json(
    values: Mapping[str, Any], sources: Sequence[int], records: Sequence[int], sizes: Sequence[BatchSize]
) -> Recipe:
    rest = dict(values)
    numbers = [index + int(moved) for index, moved in enumerate(_unpacked(rest.pop("moved")))]
    pairs = zip(numbers, _unpacked(rest.pop("appended")), strict=True)
    recipe_sources = tuple(
        RecipeSource(sources[number], number, records[number] - int(appended)) for number, appended in pairs
    )
    weights, epoch_size, by_length, until = (rest.pop(name) for name in ("weights", "epoch_size", "by_length", "until"))
    rest["size"] = _size(rest["size"], sizes, _LONGEST_SIZE)
    rest["length_fields"] = tuple(LengthField(*field) for field in rest["length_fields"])
    rest["buckets"] = tuple(rest["buckets"]) if isinstance(rest["buckets"], list) else rest["buckets"]
    if not 1 <= rest["version"] <= VERSION:
        raise ValueError(f"a recipe has version {rest['version']}")
    mixture = weights and MixtureWeights(tuple(_unpacked(weights)), epoch_size, by_length)
    return Recipe(Settings(**rest), recipe_sources, mixture, until)


def _packed(numbers: Sequence[float]) -> list[float] | str:
    """A few numbers as they are, and many as text: "f" or "d" for their precision, then zlib in base 85."""
    if len(numbers) <= _MOST_LISTED:
        return list(numbers)
    array = np.array(numbers, "<d")
    kind = "f" if (array.astype("<f") == array).all() else "d"
    return kind + base64.b85encode(zlib.compress(array.astype(f"<{kind}").tobytes())).decode()


def _unpacked(saved: Any) -> list[float]:
    if isinstance(saved, list):
        return [float(number) for number in saved]
    data = zlib.decompressobj().decompress(base64.b85decode(saved[1:]), 8 * _MOST_SOURCES)
    numbers: list[float] = np.frombuffer(data, {"f": "<f", "d": "<d"}[saved[0]]).tolist()
    return numbers


def _size(text: str, sizes: Sequence[BatchSize], longest: int) -> BatchSize:
    """The size that a text names: one of the stream's own, or else one that is made from it, without running it."""
    for size in sizes:
        if brief(size.identity(), longest) == text:
            return size
    try:
        call = ast.parse(re.sub(r"\binf(?=:)", "1e999", text), mode="eval").body
        if not isinstance(call, ast.Call):
            return batch_size_of(ast.literal_eval(call))
        options = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        kind = {"TokenBudget": TokenBudget, "Pack": Pack}[ast.unparse(call.func)]
        made: BatchSize = kind(*map(ast.literal_eval, call.args), **options)
    except (SyntaxError, KeyError, ValueError):
        raise UnknownRecipeError(f"batch_size was {text!r}") from None
    return made


def released_recipe(identity: Mapping[str, Any], present: Recipe, texts: Mapping[str, Any]) -> Recipe:
    """The recipe of a version 1 state, from its `identity`. `texts` is the identity of `present`.

    Each length field's `longest` is left for the caller to fill in.
    """

    def literal(name: str) -> Any:
        try:
            return ast.literal_eval(identity[name])
        except SyntaxError:  # it was long, and so was cut short
            raise UnknownRecipeError(f"{name} was {identity[name]!r}") from None

    def same(*names: str) -> bool:
        return all(identity[name] == texts[name] for name in names)

    measured = present.settings.length_fields
    if not same("length", "collate"):
        measured = tuple(LengthField(name, axis, 0) for name, axis in literal("length"))
        if collating := literal("collate"):
            measured = tuple(
                replace(field, concat=True) if how == "concat" else replace(field, multiple=int(how.split("=")[1]))
                for field, how in zip(measured, collating, strict=True)
            )
    settings = Settings(
        _size(identity["batch_size"], [present.settings.size], 80),
        measured,
        present.settings.buckets if same("buckets") else literal("buckets"),
        version=1,
        **{name: identity[name] for name in _PLAIN},
    )
    mixture = present.mixture if same("mixture") else _released_mixture(identity["mixture"], len(present.sources))
    return Recipe(settings, present.sources, mixture)


def _released_mixture(text: str | None, sources: int) -> MixtureWeights | None:
    if text is None:
        return None
    match = re.fullmatch(r"Recipe\(weights=(.*), size=(\d+), by_length=(True|False)\)", text)
    # The text leaves out weights of zero, without saying whose they were.
    if match is None or len(weights := ast.literal_eval(match[1])) != sources:
        raise UnknownRecipeError(f"mixture was {text!r}")
    return MixtureWeights(weights, int(match[2]), match[3] == "True")
