"""Detection of paired files whose names show that they belong to different cases."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import dropwhile
from pathlib import Path
from typing import Any, Self

from voxgrove._imaging.io.readers import IMAGE_SUFFIX, RASTER_SUFFIX

LABEL_SUFFIX = re.compile(r"(^|[-_.])(seg(mentation)?|labels?|mask|truth|gt)$", re.IGNORECASE)

_SUBJECT_ID = re.compile(
    r"(?<![a-z])(p|pt|pat|patient|sub|subj|subject|case|id)[-_ ]?(\d+)(?![a-z\d])", re.IGNORECASE
)
_ROLE_WORD = re.compile(
    r"(?<![a-z])(?:image|img|vol|volume|scan|seg|segmentation|labels?|mask|truth|gt|pred)(?![a-z])"
)
_NUMBERED_WORD = re.compile(r"([a-z]{3,})(\d+)(?![a-z\d])")  # such as mouse4
# These words number the images or the annotations of one case.
_ACQUISITION_WORD = re.compile(
    r"(acq|chan(nel)?|contrast|echo|frame|inv|phase|rep|run|scan|seq(uence)?|ser(ies)?|ses(sion)?"
    r"|day|week|month|time(point)?|visit|pre|post|annotator|expert|manual|observer|rater|reader"
    r"|fold|model|class|lesion|roi|label|mask|seg|pred|gre|dce|dwi|flair)"
)
_TOKEN = re.compile(r"[a-z]+\d{1,2}(?!\d)|[a-z]+|\d+")  # "t1" and "rater2" contain no case number


class _CasePathString(str):
    case_name: str


class CasePath(type(Path())):  # type: ignore[misc]  # Path itself is subclassable from Python 3.12
    """A path that a loader has assigned to a case. Its `case_name` overrides its file name.

    The result of ``os.fspath`` has the same attribute. A derived path, such as `parent`, has "".
    """

    case_name = ""

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], case_name: str) -> Self:
        """Return `path` as a file of the case `case_name`."""
        case_path = cls(path)
        case_path.case_name = case_name
        return case_path

    def __fspath__(self) -> str:
        string = _CasePathString(self)
        string.case_name = self.case_name
        return string

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_path, (str(self), self.case_name)


def get_loader_name(path: str) -> str:
    """Return the case name of ``os.fspath(path)`` for a `CasePath`, otherwise ""."""
    return getattr(path, "case_name", "")


def get_stem(path: str) -> str:
    """Return the file name of `path` without its image suffix."""
    name = os.path.basename(os.path.normpath(path))
    return RASTER_SUFFIX.sub("", IMAGE_SUFFIX.sub("", name))


def split_identifier(name: str) -> list[str]:
    """Return the lowercase words and unpadded numbers of `name`: ["p", "7"] for "P-007"."""
    return re.findall(r"[^\W\d_]+|[1-9]\d*|0(?!\d)", name.casefold())


def check_file_names(pairs: Sequence[tuple[str, str]], name: str, other_name: str) -> None:
    """Raise ValueError if a pair of paths shows two cases. The names identify the two columns."""
    for pair in find_mismatches(pairs):
        first, second = (LABEL_SUFFIX.sub("", get_stem(p)) or get_stem(p) for p in pair)
        raise ValueError(
            f"{name} has {first} where {other_name} has {second}. Sort both in the same order: "
            f"the names of {pair[0]} and {pair[1]} show different cases. If they are one case, "
            "list them in one row of a table for datasets.load_table."
        )


def find_mismatches(pairs: Sequence[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Yield the pairs that show two cases: by a loader's case names, or else by the file names."""
    case_names = {get_loader_name(first) for first, _ in pairs} - {""}
    unresolved_pairs = []
    for first, second in pairs:
        first_name, second_name = get_loader_name(first), get_loader_name(second)
        if not first_name or (second_name or get_stem(second)) not in case_names:
            unresolved_pairs.append((os.path.abspath(first), os.path.abspath(second)))
        elif first_name != (second_name or get_stem(second)):
            yield first, second
    yield from _compare_file_names(unresolved_pairs)


def _compare_file_names(pairs: list[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    # What differs alike in every row names a channel, as in 40kev and 70kev. An ID does so only in
    # file names that are the same in every row, as for the phases p0 and p1.
    if len(set(pairs)) > 1 and len({_find_differences(*pair) for pair in pairs}) == 1:
        first, second = map(find_subject_id, pairs[0])
        has_fixed_names = len({tuple(map(get_stem, pair)) for pair in pairs}) == 1
        if first == second or (has_fixed_names and len(set(map(os.path.dirname, pairs[0]))) == 1):
            return
    misordered_rows = set(_find_misordered_rows(pairs))
    row_counts = Counter(directory for path, _ in pairs for directory in Path(path).parents)
    for row, pair in enumerate(pairs):
        first_id, second_id = map(find_subject_id, pair)
        are_comparable = first_id and second_id and first_id[0] == second_id[0]
        if are_comparable and first_id != second_id and not _are_nnunet_channels(*pair):
            yield pair
            continue
        # Within the directory of one case, numbers identify series or lesions.
        has_other_cases = row_counts[Path(os.path.dirname(os.path.commonprefix(pair)))] > 1  # noqa: RUF071
        is_mismatch = row in misordered_rows or (
            not are_comparable and (_have_different_numbers(*pair) or _have_numbered_words(*pair))
        )
        if (has_other_cases and (is_mismatch or _are_in_numbered_siblings(*pair))) or (
            is_mismatch and len(pairs) == 1 and not _are_numbered_series(*pair)
        ):
            yield pair


def _find_differences(first: str, second: str) -> tuple[frozenset[str], frozenset[str]]:
    """Return the tokens that only the first path has, and those that only the second one has."""
    a, b = (Counter(_TOKEN.findall(path.lower())) for path in (first, second))
    return frozenset(a - b), frozenset(b - a)


def _are_in_numbered_siblings(*paths: str) -> bool:
    """Return True for files in directories such as LUNG1-003 and LUNG1-004."""
    directories = set(map(os.path.dirname, paths))
    return len(directories) > 1 and len({re.sub(r"\d{3,}$", "#", d) for d in directories}) == 1


def find_subject_id(path: str) -> tuple[str, int] | None:
    """Return ("p", 7) for ``p7_t1.nii`` and ``p7/t1.nii``."""
    directory, name = os.path.split(path)
    match = _SUBJECT_ID.search(name) or _SUBJECT_ID.fullmatch(os.path.basename(directory))
    return (match[1].lower(), int(match[2])) if match else None


def _are_nnunet_channels(*paths: str) -> bool:
    """Return True for files such as case_0000 and case_0001 in one directory."""
    return len({re.sub(r"_000\d(?=\.)", "", path) for path in paths}) == 1


def _have_different_numbers(*paths: str) -> bool:
    """Return True if two names first differ in a case number, as volume-0 and segmentation-3 do."""
    stems = [get_stem(path).lower() for path in paths]
    tokens = zip(*(_TOKEN.findall(_ROLE_WORD.sub(" ", stem)) for stem in stems), strict=False)
    remainder = list(dropwhile(lambda pair: pair[0].lstrip("0") == pair[1].lstrip("0"), tokens))
    if not remainder or not all(map(str.isdigit, remainder[0])):
        return False
    contexts = {(os.path.dirname(p), *_ROLE_WORD.findall(get_stem(p).lower())) for p in paths}
    if len(contexts) > 1:
        return True
    # Similar files in one directory are numbered by channel, as in a_0000 and a_0001, or by series,
    # as in 4_t1 and 7_flair. A case number is zero-padded, and a channel name follows it.
    is_padded = any(re.fullmatch(r"0\d\d+", number) for number in remainder[0])
    return is_padded and any(first != second for first, second in remainder[1:])


def _have_numbered_words(*paths: str) -> bool:
    """Return True for mouse1_t2 and mouse4_seg, or mouse1/t2 and mouse4/seg.

    Paths that differ only in the number, such as pet1 and pet2, may be channels.
    """
    if len({re.sub(r"(?<=[a-z]{3})\d+", "#", path.lower()) for path in paths}) == 1:
        return False
    stems = [_ROLE_WORD.sub("", get_stem(path).lower()).strip("-_. ") for path in paths]
    first, second = map(_NUMBERED_WORD.match, stems)
    directories = [Path(path).parent for path in paths]
    # The directory identifies the case only if the file names have no identifier in common.
    have_common_token = set(_TOKEN.findall(stems[0])) & set(_TOKEN.findall(stems[1]))
    if directories[0].parent == directories[1].parent and not have_common_token and not first:
        first, second = (_NUMBERED_WORD.fullmatch(d.name.lower()) for d in directories)
    if not first or not second or _ACQUISITION_WORD.fullmatch(first[1]):
        return False
    return first[1] == second[1] and int(first[2]) != int(second[2])


def _are_numbered_series(*paths: str) -> bool:
    """Return True for 003_t1 and 005_flair in a directory that has no 003_flair and no 005_t1."""
    (directory, first_name), (other_directory, second_name) = map(os.path.split, paths)
    first, second = (re.fullmatch(r"(\d+)(\D.*)", name) for name in (first_name, second_name))
    if not first or not second or directory != other_directory:
        return False
    has_channel_names = all(
        re.search("[a-z]", _ROLE_WORD.sub("", get_stem(path).lower())) for path in paths
    )
    counterparts = first[1] + second[2], second[1] + first[2]
    return has_channel_names and not any(Path(directory, name).exists() for name in counterparts)


def _find_misordered_rows(pairs: list[tuple[str, str]]) -> Iterator[int]:
    """Yield the rows whose second file has the identifier of the first file of another row."""
    columns = [_extract_identifiers(paths) for paths in zip(*pairs, strict=True)]
    if not columns or not all(columns):
        return
    length = min(len(identifier) for column in columns for identifier in column) or None
    rows_by_prefix = {identifier[:length]: row for row, identifier in enumerate(columns[0])}
    for row, (first, second) in enumerate(zip(*columns, strict=True)):
        # One name may have more parts than the other, such as a date or a site.
        is_match = len(first) != len(second) and not (
            set(first) - set(second) and set(second) - set(first)
        )
        if first != second and not is_match and rows_by_prefix.get(second[:length], row) != row:
            yield row


def _extract_identifiers(paths: Sequence[str]) -> list[tuple[str, ...]]:
    """Return the tokens that vary between the file names, or else between the directory names."""
    stems = list(map(get_stem, paths))
    if len(paths) < 2 or stems == [f"case_{index:03d}" for index in range(len(paths))]:
        return []  # the default names of outputs are indices
    directories = [Path(path).parent.name for path in paths]
    for names in stems, directories, list(map("_".join, zip(directories, stems, strict=True))):
        if len(set(names)) == len(names):
            rows = list(map(split_identifier, names))
            for _ in range(2):  # remove the common prefix, and then the common suffix
                n_common = len(os.path.commonprefix(rows))  # noqa: RUF071
                rows = [row[n_common:][::-1] for row in rows]
            return list(map(tuple, rows))
    return []
