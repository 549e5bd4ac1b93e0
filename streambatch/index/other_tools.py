"""Folders that other tools have written, in which only the tool's metadata says which files are the current data."""

import json
import os
import re
from collections.abc import Iterable

from streambatch.core.arguments import listed
from streambatch.core.errors import DataError
from streambatch.index.listing import Listing, folder_of, name_of
from streambatch.index.names import path_of
from streambatch.storage import Location

# A file that marks a table's folder, what the table is called, and how to get its current rows.
_LAKE_TABLES = (
    (r"_delta_log/", "a Delta table", "deltalake.DeltaTable({0!r}).to_pyarrow_table()"),
    (r"metadata/[^/\n]*\.metadata\.json", "an Iceberg table", "catalog.load_table(name).scan().to_arrow()"),
    (
        r"\.hoodie/",
        "a Hudi table",
        "pyarrow.Table.from_batches(hudi.HudiTableBuilder.from_base_uri({0!r}).build().read_snapshot())",
    ),
)
# The same for datasets that are read through a class of their own.
_DATASETS = (
    (r"shard\.\d+\.mds$", "an MDS dataset", "streaming.LocalDataset({0!r})"),
    (r"shard\.\d+\.mds\.\w+$", "a compressed MDS dataset", "streaming.StreamingDataset(local={0!r}, batch_size=1)"),
    (r"chunk-\d+-\d+(\.\w+)?\.bin$", "a LitData dataset", "litdata.StreamingDataset({0!r})"),
    (
        r"(_versions/[^/\n]*\.manifest|data/[^/\n]*\.lance)$",
        "a Lance dataset",
        "lance.torch.data.SafeLanceDataset({0!r})",
    ),
)
_SNAPSHOT = re.compile(r"/snapshots/[0-9a-f]{40}(?=/)")


def current_files(listing: Listing) -> Listing:
    """Leave out what the tool that wrote a folder has superseded, or refuse a folder that only that tool can read."""
    listing = _current_snapshot(listing)
    _refuse(listing.root, listing.all, _LAKE_TABLES, "whose files may hold deleted or rewritten rows")
    if listing.is_folder:
        _refuse_part_of_table(listing.root)
        _keep_saved_files(listing)
    return listing


def refuse_foreign_datasets(root: Location, paths: Iterable[str]) -> None:
    _refuse(root, paths, _DATASETS, "which is read through its own class")


def _refuse(root: Location, paths: Iterable[str], kinds: Iterable[tuple[str, str, str]], why: str) -> None:
    lines = "/" + "\n/".join(paths)  # One search through all paths is many times quicker than a search in each.
    for marker, title, code in kinds:
        if match := re.search(f"(?m)/{marker}", lines):
            above = lines[: match.start()].rpartition("\n")[2]
            folder = path_of(root) + above
            imports = "".join(f"import {module}, and " for module in re.findall(r"([a-z.]+)\.[A-Z]", code))
            line = f"sb.Records({code.format(folder)})"
            raise DataError(f"{Location(folder)} is {title}, {why}; {imports}open it as {line}")


def _refuse_part_of_table(folder: Location) -> None:
    """Refuse a partition of such a table too. Its log lies higher up, which is checked only on a local disk."""
    while folder.is_local and ("=" in folder.name or folder.name == "data"):
        folder = folder.parent
        marks = [
            f"{name}/{inside}"
            for name in ("_delta_log", ".hoodie", "metadata")
            if os.path.isdir(path := os.path.join(folder.url, name))
            for inside in os.listdir(path)
        ]
        _refuse(folder, marks, _LAKE_TABLES, "whose files may hold deleted or rewritten rows")


def _current_snapshot(listing: Listing) -> Listing:
    """The Hub's cache has a folder for each version of a repository, with links to its files under other names."""
    if not listing.is_folder:
        return listing
    above = f"/{listing.root.name}/"
    matches = (_SNAPSHOT.search(above + path) for path in listing.all if "snapshots" in above + path)
    snapshots = sorted({match.string[len(above) : match.end()] for match in matches if match})
    if not snapshots:
        return listing
    if "refs/main" in listing.all:
        commit = (listing.root / "refs/main").read().decode(errors="replace").strip()
        snapshots = [snapshot for snapshot in snapshots if name_of(snapshot) == commit] or snapshots
    if len(snapshots) > 1 or folder_of(snapshots[0]) not in ("", "snapshots"):
        folders = [str(listing.root / snapshot) for snapshot in snapshots]
        raise ValueError(f"{listing.root} is a cache of the Hub; name one of its snapshots: {listed(folders, 5)}")
    prefix = f"{snapshots[0]}/"
    files = [(path.removeprefix(prefix), stat) for path, stat in listing.all.items() if path.startswith(prefix)]
    return Listing(listing.root / snapshots[0], files, is_folder=True)


def _keep_saved_files(listing: Listing) -> None:
    """`save_to_disk` lists its files in state.json, and leaves those of earlier saves lying beside them."""
    for state in [path for path in listing.all if name_of(path) == "state.json"]:
        prefix = state.removesuffix("state.json")
        if f"{prefix}dataset_info.json" not in listing.all:
            continue
        try:
            saved = [prefix + entry["filename"] for entry in json.loads((listing.root / state).read())["_data_files"]]
        except (ValueError, KeyError, TypeError):
            continue
        if missing := [path for path in saved if path not in listing.all]:
            raise DataError(f"{listing.root / state} lists {listed(missing, 5)}, which is missing; restore it")
        beside = {path for path in listing.kept if folder_of(path) == folder_of(state)}
        listing.pass_over(sorted(beside.difference(saved)), "not among the data files in state.json")
