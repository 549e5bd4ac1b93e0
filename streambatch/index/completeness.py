"""Checks that the files of a folder hold all of its records, and each of them once."""

import re
from collections import defaultdict

from streambatch.core.arguments import listed
from streambatch.core.errors import DataError
from streambatch.formats import recognize
from streambatch.index import file_names, splits
from streambatch.index.listing import Listing, folder_of, name_of
from streambatch.storage import Location

_POINTER_SIZES = range(40, 400)
"""Only a file of such a size is worth reading to see whether it is a pointer."""

_POINTERS = (
    (rb"version https://(git-lfs|hawser)\.github\.com/spec/", "a Git LFS pointer", "git lfs pull"),
    (rb"(/|(\.\./)*\.git/)annex/objects/", "a git-annex pointer", "git annex get"),
    (rb"(md5: \w+\r?\n)?outs:\r?\n *- (md5|hash): ", "a DVC pointer", "dvc pull"),
)
_COPY = re.compile(r"( ?\(\d+\)|( -)? [Cc]opy( \d+| \(\d+\))?| \((another |\w+ )?copy\))(?=\.|$)|(?<=/)Copy of ")
_OF_TOTAL = re.compile(r"(.*?)(\d+)([-_]of[-_])(\d+)(-[0-9a-f]{16})?(.*)", re.DOTALL)
_NUMBERED = re.compile(r"(.*?)(\d+)((?:\.[a-zA-Z]\w*)*)", re.DOTALL)
_DATE = re.compile(r"(?<!\d)(19|20)\d\d([-_.]?\d\d)*[-_.]?$")


def pointer_at(location: Location, size: int) -> DataError | None:
    return pointer_error(location, location.read()) if size in _POINTER_SIZES else None


def pointer_error(location: Location, data: bytes) -> DataError | None:
    """The error for a file that only stands for the data, which its version control has yet to fetch."""
    for start, title, command in _POINTERS:
        if re.match(start, data):
            return DataError(f"{location} is {title}, not the file itself; run `{command}` in its repository")
    return None


def check_downloaded(listing: Listing, split: str | None) -> None:
    """Refuse a folder that has only an unfinished download of a file like those that have been kept."""
    unfinished = [path for path, reason in listing.passed_over.items() if reason == file_names.UNFINISHED]
    extensions = {recognize.extension(name_of(path)) for path in listing.kept} if unfinished else set()
    for path in unfinished:
        target = file_names.finished_name(path)
        # aria2 writes under the final name, and keeps a file of its own beside it until it is done.
        is_lacking = target not in listing.all or path.endswith(".aria2")
        if is_lacking and recognize.extension(name_of(target)) in extensions and splits.may_be_in(path, split):
            raise DataError(f"{listing.root / path} is an unfinished download; finish it, or delete it to do without")


def check_pulled(listing: Listing, split: str | None) -> None:
    """Refuse a folder that has only DVC's file in the place of a data file or a folder."""
    pointers = [path for path in listing.kept if path.endswith(".dvc")]
    folders = {f"{folder_of(path)}/" for path in listing.all} if pointers else set()
    for path in pointers:
        target = path.removesuffix(".dvc")
        is_there = target in listing.all or any(folder.startswith(f"{target}/") for folder in folders)
        may_be_data = file_names.is_like_data(target) or "." not in name_of(target)
        if may_be_data and not is_there and splits.may_be_in(path, split):
            raise DataError(f"{listing.root / path} is a DVC pointer to data that is not there; run `dvc pull`")
    listing.pass_over(pointers, "a DVC pointer")


def check_no_copies(listing: Listing, *, files_are_records: bool = False) -> None:
    """Refuse "a.jsonl" beside "a.jsonl.gz" or "a (1).jsonl". Only reading both would tell which is the right one."""
    files = listing.kept
    for path, stat in files.items():
        if not ("(" in path or "opy" in path or path[-2:-1] == "."):  # This is far quicker than the patterns.
            continue
        original = _COPY.sub("", f"/{path}")[1:]
        # A repeated download gets ".1", but so does a rotated log, and pictures are often numbered in brackets.
        # So such names count as copies only if the sizes are equal too.
        if original == path or files_are_records:
            original = re.sub(r"\.\d$", "", original)
            if original not in files or files[original].size != stat.size:
                continue
        if original != path and original in files:
            raise _copies(listing, original, path)
    if not files_are_records:
        seen: dict[str, str] = {}
        for path in files:
            plain = recognize.without_compression(path)
            stem = plain.rpartition(".")[0] if re.search(r"\.[a-zA-Z]+$", plain) else plain
            if seen.setdefault(stem if recognize.is_named_like(plain) else plain, path) != path:
                raise _copies(listing, seen.get(stem) or seen[plain], path)


def _copies(listing: Listing, one: str, other: str) -> ValueError:
    return ValueError(
        f"{listing.root} has both {one!r} and {other!r}, which look like copies of the same records; remove one, or "
        "name the files that you want with a glob or a list"
    )


def check_numbering(listing: Listing, format: str) -> None:
    """Refuse shards that are numbered with a gap, or that come from two runs of the program that wrote them."""
    with_total: dict[tuple[str, str], list[re.Match[str]]] = defaultdict(list)
    plain: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path in listing.kept:
        folder, name = path.removesuffix(name_of(path)), name_of(path)
        if match := _OF_TOTAL.fullmatch(name):
            with_total[folder + match[1], match[6]].append(match)
        # Gaps are normal in a partition, whose files are numbered across all partitions, and among dates.
        elif (match := _NUMBERED.fullmatch(name)) and "=" not in folder_of(path) and not _DATE.search(match[1]):
            plain[folder + match[1], match[3]].append(match[2])
    for (before, after), matches in with_total.items():
        _check_totals(listing, before, after, matches)
    for (before, after), digits in plain.items():
        numbers = sorted(set(map(int, digits)))
        is_padded = any(len(one) > 1 and one.startswith("0") for one in digits)
        is_counted = is_padded or (numbers[0] <= 1 and name_of(before) and not recognize.is_plain_text(format))
        # Numbers that lie far apart are ids or offsets, not a count.
        if is_counted and numbers[-1] - numbers[0] < 5 * len(numbers):
            missing = sorted(set(range(numbers[0], numbers[-1])).difference(numbers))
            width = min(map(len, digits))
            names = [f"{before}{number:0{width}}{after}" for number in missing]
            _refuse_gap(listing, names, before + digits[0] + after)


def _check_totals(listing: Listing, before: str, after: str, matches: list[re.Match[str]]) -> None:
    first, numbers = matches[0], {int(match[2]): match for match in matches}
    for match in matches:
        other = first if int(match[4]) != int(first[4]) else numbers[int(match[2])]
        if other is not match:
            raise ValueError(
                f"{listing.root} has shards from two runs, such as {other[0]!r} and {match[0]!r}; "
                "remove the older ones, or name the current ones with a glob"
            )
    total = int(first[4])
    start = int(0 not in numbers and total in numbers)
    # The message shows only a few names, so the search stops early even if the total is huge.
    missing = [number for number in range(start, start + min(total, len(numbers) + 6)) if number not in numbers]
    names = [f"{before}{number:0{len(first[2])}}{first[3]}{first[4]}{after}" for number in missing]
    _refuse_gap(listing, names, first[0])


def _refuse_gap(listing: Listing, missing: list[str], example: str) -> None:
    if missing:
        raise DataError(
            f"numbered shards are missing from {listing.root}: {listed(missing[:5])}{', ...' * (len(missing) > 5)}; "
            f"restore them, or take those that are there with a glob, such as {listing.glob_like(example)!r}"
        )


def successor(location: Location) -> Location | None:
    """Where the shard after a numbered one would be."""
    match = _NUMBERED.fullmatch(location.name)
    if not match or _OF_TOTAL.fullmatch(location.name):
        return None
    return location.parent / f"{match[1]}{int(match[2]) + 1:0{len(match[2])}}{match[3]}"
