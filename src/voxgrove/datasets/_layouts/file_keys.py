"""Selection of the channels and the masks among the file keys that the cases share."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from voxgrove._imaging import as_cases
from voxgrove._imaging.pairing import LABEL_SUFFIX
from voxgrove.datasets._bunch import Dataset
from voxgrove.datasets._discovery import (
    LABEL_WORD,
    LABELS_KEY,
    FileIndex,
    format_items,
    format_table_hint,
)


def select_files(
    root: Path,
    index: FileIndex,
    channels: Sequence[str] | None,
    labels: Sequence[str] | None,
    labelled: bool,
) -> Dataset:
    """Return the dataset of an index with lowercase keys. See `load_case_folders`."""
    counts = Counter(key for files in index.values() for key in files)
    common_keys = index.list_common_keys()
    image_keys = [name.lower() for name in channels or ()]
    label_keys = _resolve_labels(labels or (), counts)
    mask_keys = {*filter(LABEL_WORD.search, counts), *label_keys.values()}
    if channels is None or (labels is None and labelled):
        candidates = {key for key in counts if key in common_keys or counts[key] > 1}
        mask_keys |= set(filter(index.contains_masks, candidates - mask_keys - set(image_keys)))
    if labels is None:
        mask_keys -= set(image_keys)
        directory = min(mask_keys, default="").partition("/")[0]
        if all(key.startswith(f"{directory}/") for key in mask_keys):
            labels = [directory] if mask_keys else []
        label_keys = _resolve_labels(labels or sorted(mask_keys), mask_keys)
    if not labelled:
        label_keys = {}
    elif (labels is None and len(mask_keys) > 1) or not set(label_keys.values()) <= set(counts):
        choices = format_items(map(repr, sorted(counts if labels else mask_keys)))
        raise ValueError(
            f"Cannot identify the label map in {root} with labels={labels!r}. Set labels "
            f"(--labels) to one of [{choices}], or to several of them or their directory "
            f"to combine one mask per structure. {format_table_hint(root)}"
        )
    if channels is None:
        image_keys = [key for key in common_keys if key not in mask_keys]
        if index and not image_keys:
            raise ValueError(
                f"The cases in {root} have no common channel; found {format_items(sorted(counts))}"
                f", of which {len(mask_keys)} are masks. Set channels (--channels). "
                f"{format_table_hint(root)}"
            )
    if overlap := set(image_keys) & set(label_keys.values()):
        raise ValueError(f"channels must not include the label map {overlap.pop()!r}.")
    if len(label_keys) == 1 and LABELS_KEY not in image_keys:
        ((name, key),) = label_keys.items()
        for files in index.values():
            mask = files.pop(key, None)
            files.pop(LABELS_KEY, None)
            files.update({} if mask is None else {LABELS_KEY: mask})
        label_keys = {name: LABELS_KEY}
    if channels is None and len(image_keys) > 1:
        # A directory of several cases must not become one case with several channels.
        cases = [[files[key] for key in image_keys if key in files] for files in index.values()]
        try:
            as_cases(cases)
        except ValueError as error:
            raise ValueError(
                f"{root} fits no layout: the file names within a subdirectory show several cases. "
                f"{format_table_hint(root)}"
            ) from error
    data = index.to_dataset(root, image_keys, image_keys, label_keys)
    for position, (name, image) in enumerate(zip(data.names, data.images, strict=True)):
        # A case's only file, such as p7_t1, names its output if it contains the case name.
        if isinstance(image, Path) and name.casefold() in image.name.casefold():
            data.images[position] = Path(str(image))
    return data


def _resolve_labels(labels: Sequence[str], keys: Collection[str]) -> dict[str, str]:
    """Return the file key of each structure, such as "segmentations/liver" for "liver".

    The name of a directory selects all of its masks. An unknown name is returned as its key.
    """
    label_keys: dict[str, str] = {}
    for name in labels:
        key = name.lower().rstrip("/")
        matches = [k for k in keys if k.endswith(f"/{key}")]
        matches = [key] if key in keys else matches
        matches = matches or [k for k in keys if _get_structure_name(k) == key]
        members = sorted(k for k in keys if k.startswith(f"{key}/"))
        if members and not matches:
            names = list(map(_get_structure_name, members))
            label_keys |= zip(
                names if len(set(names)) == len(names) else members, members, strict=True
            )
        else:
            structure = name.rpartition("/")[2]
            label_keys[name if structure in label_keys else structure] = (
                matches[0] if len(matches) == 1 else key
            )
    return label_keys


def _get_structure_name(key: str) -> str:
    return LABEL_SUFFIX.sub("", key.rpartition("/")[2]) or key
