"""`voxgrove fit`, `voxgrove predict` and `voxgrove evaluate`."""

import math
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from sklearn.utils import Bunch

from voxgrove import metrics
from voxgrove._cli.datasets import check_output_file, get_ignore_label, load_data
from voxgrove._imaging import NamedCase
from voxgrove._imaging.case import split_case
from voxgrove._persistence import load, save
from voxgrove.datasets._discovery import check_directory, find_images, format_table_hint
from voxgrove.sarf import SARFSegmenter
from voxgrove.sarf._base import BaseSegmenter

_DICOM_SUFFIX = re.compile(r"\.dcm$", re.I)


def run_fit(arguments: Namespace) -> None:
    """Train a segmenter and save it."""
    check_output_file(arguments)
    model: Any = SARFSegmenter(atlas=arguments.atlas)
    if arguments.atlas and arguments.method == "deep":
        raise ValueError(f"--atlas {arguments.atlas} requires --method sarf; got deep.")
    if not arguments.atlas and arguments.method != "sarf":
        from voxgrove.deepforest import DeepForestSegmenter  # only this method imports torch

        model = DeepForestSegmenter()
    data = load_data(arguments)
    _check_labels(data, arguments)
    model.set_params(
        n_estimators=arguments.trees,
        normalize=arguments.normalize,
        ignore_label=get_ignore_label(data, arguments),
        n_jobs=arguments.jobs,
        random_state=arguments.seed,
    )
    counts = f"{len(data.names)} cases of {len(set(data.groups))} patients"
    print(f"Fitting {counts}; channels: {', '.join(data.channels) or 'unnamed'}.")
    model.fit(_attach_channel_names(data, data.channels), data.labels, data.groups)
    save(model, arguments.output)
    summary = f"Mean out-of-bag Dice (approximate): {model.oob_score_:.3f}."
    if math.isnan(model.oob_score_):
        summary = "An out-of-bag Dice needs three patients with complete labels."
    print(f"Saved {arguments.output}. {summary}")


def run_predict(arguments: Namespace) -> None:
    """Segment all cases and write the results to the output directory."""
    if arguments.model.is_dir():
        raise ValueError(f"MODEL {arguments.model} is a directory. Pass MODEL first, then DATA.")
    model = load(arguments.model)
    if not isinstance(model, BaseSegmenter):
        raise ValueError(f"{arguments.model} is a {type(model).__name__}; expected a segmenter.")
    data, directory = load_data(arguments, labeled=False), arguments.output
    if directory.resolve().is_relative_to(arguments.data.expanduser().resolve()):
        raise ValueError(f"--output {directory} must be outside DATA ({arguments.data}).")
    channels, expected = data.channels, model.protocol_.channel_names
    has_other_names = set(map(str.casefold, channels)) != set(map(str.casefold, expected))
    if (arguments.channels or arguments.image) and has_other_names:
        channels = expected  # explicitly listed files map to the model's channels by position
    flags = "overwrite", "probabilities", "scales", "uncertainty"
    options = {flag: getattr(arguments, flag) for flag in flags}
    model.set_params(on_shift=arguments.on_shift, n_jobs=arguments.jobs, verbose="auto")
    cases = _attach_channel_names(data, channels)
    model.predict_to_folder(
        cases, directory, names=data.names, file_format=arguments.format, **options
    )
    print(f"{len(data.names)} label maps are in {directory}.")
    if data.incomplete:
        raise ValueError(f"{len(data.incomplete)} cases are missing a channel and were skipped.")


def run_evaluate(arguments: Namespace) -> None:
    """Score a directory of predicted label maps against the label maps of a dataset."""
    check_output_file(arguments)
    data, directory = load_data(arguments), check_directory(arguments.directory)
    if data.labels is None and not data.channels:  # DATA contains only label maps
        data.labels = data.images
    _check_labels(data, arguments)
    predictions = _find_predictions(directory, data.names)
    indices = [index for index, name in enumerate(data.names) if name in predictions]
    missing_names = [name for name in data.names if name not in predictions]
    if not indices or (missing_names and not arguments.subset):
        hint = " To score only the other cases, add --subset." if indices else ""
        count = f"{len(missing_names)} of {len(data.names)} cases"
        raise ValueError(f"{directory} is missing {count}, such as {missing_names[0]}.{hint}")
    report = metrics.evaluate_segmentation(
        [data.labels[index] for index in indices],
        [predictions[data.names[index]] for index in indices],
        dict(arguments.region or ()) or data.regions,
        names=[data.names[index] for index in indices],
        ignore_label=get_ignore_label(data, arguments),
        n_jobs=arguments.jobs,
    )
    if arguments.output:
        metrics.write_report(report, arguments.output)
    summary = metrics.summarize_report(report, [data.groups[index] for index in indices])
    table = metrics.format_intervals(summary).drop(columns="mean_surface_distance")
    print(table.reset_index().to_string(index=False))
    print("\nMeans over cases, with 95% intervals over patients. HD95 is in mm.")
    if summary["both_empty"].any():
        print("The means omit the both_empty cases, in which the region is in neither map.")


def _find_predictions(directory: Path, names: list[str]) -> dict[str, Path]:
    """Return the image or DICOM SEG file in `directory` of each of `names` that has one."""
    predictions: dict[str, Path] = {}
    expected_names = set(names)
    for stem, path in (*find_images(directory), *find_images(directory, _DICOM_SUFFIX)):
        is_prediction = path.parent == directory and stem in expected_names
        if is_prediction and (other := predictions.setdefault(stem, path)) != path:
            raise ValueError(f"Case {stem} has two predictions: {other}, {path}. Remove one.")
    return predictions


def _check_labels(data: Bunch, arguments: Namespace) -> None:
    if data.labels is None and "table" in data:
        raise ValueError(f"{arguments.data} has no masks among {list(data.table)}. Set --mask.")
    if data.labels is None:
        path = arguments.data.expanduser()
        raise ValueError(
            f"{arguments.data} contains no label maps; expected labels/ next to images/, "
            "<case>_seg next to each image, or the files that --labels names. "
            f"{format_table_hint(path if path.is_dir() else path.parent)}"
        )


def _attach_channel_names(data: Bunch, channels: Any) -> list[Any]:
    """Name the channels, also those of a multichannel file, so that their order is validated."""
    # The name of a table's only image column, such as "path", does not identify a channel.
    if list(channels) in ([], ["image"], ["images"]) or ("table" in data and len(channels) == 1):
        return data.images
    cases = zip(data.images, data.names, strict=True)
    return [NamedCase(split_case(case), name, channels) for case, name in cases]
