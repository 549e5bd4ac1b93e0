"""The splits of a folder, by the layouts and names that Hugging Face datasets knows. They are never merged."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any

from streambatch.core.arguments import listed, suggestion
from streambatch.core.errors import DataError
from streambatch.index import file_names
from streambatch.index.listing import Listing, folder_of, name_of
from streambatch.storage import patterns

Splits = dict[str, list[str]]
"""The paths in each split."""

_USUAL_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_ENDING = r"(?:set|data|dataset|split|(?<=train)[ab]|(?<=test)[ab])?"  # as in "TestSet" and "trainA"
_KEYWORD = re.compile(rf"(?<![^-._ 0-9])({'|'.join(_USUAL_NAMES)}){_ENDING}(?![^-._ 0-9])")
_SHARD_OF_SPLIT = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}.*\.")
_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
_NO_SPLIT = ""


def keep_declared(listing: Listing, split: str | None) -> bool:
    """Keep one of the splits that a dataset card or a saved DatasetDict declares. False if there are none."""
    splits, default = _in_card(listing)
    splits = splits or _in_dataset_dicts(listing)
    if not splits:
        return False
    if default and (split is None or "/" not in split):
        of_default = {name.partition("/")[2]: paths for name, paths in splits.items() if name.startswith(f"{default}/")}
        if (len(of_default) == 1) if split is None else _find(of_default, split):
            splits = of_default
    _keep(listing, splits, split)
    return True


def keep_named(listing: Listing, split: str | None, *, files_are_records: bool = False) -> None:
    """Keep one of the splits that the names of folders or files show."""
    splits = _by_names(listing, list(listing.kept), files_are_records)
    # A part of a split, such as "dev-clean", or a file in no split, such as "holdout.jsonl", goes by its own name.
    if split and split not in _USUAL_NAMES and split not in splits and set(splits) - {_NO_SPLIT}:
        own = [path for path in listing.kept if split in (*folder_of(path).split("/"), name_of(path).partition(".")[0])]
        if sum(not set(own).isdisjoint(paths) for paths in splits.values()) == 1:
            splits[split] = own
    if set(splits) <= {_NO_SPLIT}:
        check_whole(listing.root.name, str(listing.root), split)
    elif split is not None or not (files_are_records and _is_a_class_named_train(splits)):
        _keep(listing, splits, split)


def _is_a_class_named_train(splits: Splits) -> bool:
    """Whether "train" is only among the names of classes, as the vehicle beside "bus" and "car"."""
    if set(splits) != {"train", _NO_SPLIT}:
        return False
    trains, others = (set(map(folder_of, splits[name])) for name in ("train", _NO_SPLIT))
    return len(others) > len(trains) and len({folder.count("/") for folder in trains | others}) == 1


def check_whole(name: str, place: str, split: str | None) -> None:
    """A folder without splits is the split that its own name says, and otherwise "train", as on the Hub."""
    own = _keywords(name) or ("train",)
    if split is not None and (_USUAL_NAMES.get(split, split),) != own:
        raise ValueError(f"{place} has no split {split!r}, nor any other; leave out split= to read all of it")


def may_be_in(path: str, split: str | None) -> bool:
    """False if the names on a path say that it belongs to another split."""
    said = _keywords(path.replace("/", " "))
    return not said or not (wanted := _keywords(name_of(split or ""))) or wanted[0] in said


def _keep(listing: Listing, splits: Splits, split: str | None) -> None:
    names = [name for name in splits if name != _NO_SPLIT]
    if split is None and len(splits) > 1:
        others = splits.get(_NO_SPLIT)
        example = next((name for name in names if name_of(name) == "train"), names[0])
        # Where the files differ in their extension, a glob for one of them would leave the others out.
        extensions = {
            path.rpartition(".")[2] for paths in splits.values() for path in paths if file_names.is_like_data(path)
        }
        glob = listing.glob_like(splits[example][-1] if len(extensions) <= 1 else "")
        raise ValueError(
            f"{listing.root} has the splits {listed(names)}"
            + (f" and files in no split, such as {others[0]!r}" if others else "")
            + f"; choose one with split={example!r} (--split {example!r}), or take files as they come with a glob, "
            f"such as {glob!r}"
        )
    chosen = names[0] if split is None else _find(splits, split)
    if not chosen:
        raise ValueError(f"{listing.root} has no split {split!r}, only {listed(names)}{suggestion(split, names)}")
    listing.keep_only(splits[chosen], f"not in the split {chosen!r}")


def _find(splits: Splits, split: str) -> str | None:
    """A split by its name, by another word for it ("dev" for "validation"), or by a subset that has no other."""
    if split in splits:
        return split
    usual = _USUAL_NAMES.get(split, split)
    found = [name for name in splits if folder_of(name) == split or _keywords(name) == (usual,)]
    return found[0] if len(found) == 1 else None


def _by_names(listing: Listing, paths: Sequence[str], files_are_records: bool) -> Splits:
    labels = [_labels_of_folder(folder_of(path)) for path in paths]
    if files_are_records:
        # Among thousands of pictures, a few have "test" in their names by chance.
        in_names = list(takewhile(bool, (_keywords(name_of(path))[:1] for path in paths)))
        in_names = in_names if len(in_names) == len(paths) else [()] * len(paths)
    else:
        in_names = _labels_of_shards(listing, paths)
    labels = [outer + inner for outer, inner in zip(labels, in_names, strict=True)]
    # The split is the outermost label in which files differ, since all may share a folder such as "training_data".
    distinct = set(labels)
    depths = range(max(map(len, distinct), default=0))
    depth = next((depth for depth in depths if len({one[depth] for one in distinct if len(one) > depth}) > 1), 0)
    if len({one[:depth] for one in distinct}) > 1:
        depth = 0
    splits: Splits = defaultdict(list)
    for path, one in zip(paths, labels, strict=True):
        splits[one[depth] if len(one) > depth else _NO_SPLIT].append(path)
    return dict(splits)


def _labels_of_shards(listing: Listing, paths: Sequence[str]) -> list[tuple[str, ...]]:
    """The Hub names shards "data/SPLIT-00000-of-00002.parquet", where a split may have any name."""
    in_words = ["_".join(_keywords(name_of(path))) for path in paths]
    # The user may have named the Hub's "data" folder itself. That name is common, so a usual split must confirm it.
    hub_folder = "" if listing.root.name == "data" and any(in_words) else "data"
    matches = [_SHARD_OF_SPLIT.match(name_of(path)) if folder_of(path) == hub_folder else None for path in paths]
    labels = (match[1] if match else words for match, words in zip(matches, in_words, strict=True))
    return [(label,) if label else () for label in labels]


@lru_cache(1024)
def _labels_of_folder(folder: str) -> tuple[str, ...]:
    """The split that each folder on a path names, from the outermost on."""
    labels = (
        name.removeprefix("split=") if name.startswith("split=") else "_".join(_keywords(name))
        for name in folder.split("/")
    )
    return tuple(filter(None, labels))


def _keywords(name: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_USUAL_NAMES[word] for word in _KEYWORD.findall(name.lower())))


def _in_dataset_dicts(listing: Listing) -> Splits:
    """Each folder beside a dataset_dict.json is a split."""
    saved = {folder_of(path) for path in listing.all if name_of(path) == "dataset_dict.json"}
    splits: Splits = defaultdict(list)
    for path in listing.kept if saved else ():
        if "/" in path and folder_of(folder_of(path)) in saved:
            splits[folder_of(path) if len(saved) > 1 else name_of(folder_of(path))].append(path)
        elif file_names.is_like_data(path):
            splits[_NO_SPLIT].append(path)
    return dict(splits) if set(splits) - {_NO_SPLIT} else {}


def _in_card(listing: Listing) -> tuple[Splits, str | None]:
    """The splits in README.md that have files here, and the default subset. Several subsets give "subset/split"."""
    if "README.md" not in listing.all:
        return {}, None
    card = listing.root / "README.md"
    header = _FRONT_MATTER.match(card.read().decode("utf-8-sig", "replace"))
    if not header or not re.search(r"(?m)^configs:", header[1]):
        return {}, None
    import yaml

    try:
        subsets = {_name_as_text(one["config_name"]): one for one in yaml.safe_load(header[1])["configs"] or ()}
        splits = {
            f"{subset}/{name}" if len(subsets) > 1 else name: paths
            for subset, config in subsets.items()
            for name, paths in _in_subset(listing, config)
            if paths
        }
    except (yaml.YAMLError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(
            f"the splits under 'configs' in {card} cannot be read ({error!r}); mend it, or name the files with a glob"
        ) from None
    defaults = (subset for subset, config in subsets.items() if subset == "default" or config.get("default"))
    return splits, next(defaults, None)


def _in_subset(listing: Listing, config: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    folder = (config.get("data_dir") or "").removeprefix("./").strip("/")
    prefix = f"{folder}/" if folder not in ("", ".") else ""
    entries = config.get("data_files")
    if not entries:
        paths = [path for path in listing.kept if path.startswith(prefix) and file_names.is_like_data(path)]
        splits = _by_names(listing, paths, files_are_records=False)
        yield from [("train", paths)] if set(splits) <= {_NO_SPLIT} else splits.items()
        return
    if isinstance(entries, str) or isinstance(entries[0], str):
        entries = [{"split": "train", "path": entries}]
    for entry in entries:
        globs = [entry["path"]] if isinstance(entry["path"], str) else entry["path"]
        # Cards write "**.csv" for "**/*.csv".
        tests = [patterns.matcher(prefix + re.sub(r"\*\*(?=[^/])", "**/*", one.removeprefix("./"))) for one in globs]
        yield _name_as_text(entry["split"]), [path for path in listing.kept if any(test(path) for test in tests)]


def _name_as_text(name: object) -> str:
    """YAML reads a name such as 2024 as a number. A list is refused, since aliases can make its text huge."""
    if isinstance(name, list | dict):
        raise TypeError("a name is not text")
    return str(name)
