"""`voxgrove audit`, and the argument handling that all commands with a dataset share."""

import os
import warnings
from argparse import Namespace

from sklearn.utils import Bunch

from voxgrove import datasets, metrics
from voxgrove.datasets._discovery import IncompleteCasesWarning
from voxgrove.datasets._tables.spreadsheet import TABLE_SUFFIX


def run_audit(arguments: Namespace) -> None:
    """Print a summary of each case, and raise ValueError if any case has a problem."""
    check_output_file(arguments)
    with warnings.catch_warnings(action="ignore", category=IncompleteCasesWarning):
        data = load_data(arguments)
    table = datasets.audit(
        data.images,
        data.labels,
        names=data.names,
        ignore_label=get_ignore_label(data, arguments),
        n_jobs=arguments.jobs,
    )
    for name, missing_files in data.incomplete.items():
        table.loc[name, "problems"] = f"{name} is missing {', '.join(missing_files)}."
    summary = table.drop(data.incomplete).filter(regex="^(shape|spacing|orientation|volume .*)$")
    print(summary.reset_index().to_string(index=False, float_format="{:.2f}".format))
    print(f"\nChannels: {', '.join(data.channels) or 'unnamed'}. Volumes are in ml.")
    if arguments.output:
        metrics.write_report(table, arguments.output)
    problems = table["problems"][table["problems"] != ""]
    if len(problems):
        print("", *dict.fromkeys("\n".join(problems).splitlines()), sep="\n", flush=True)
        raise ValueError(f"{len(problems)} of {len(table)} cases have problems.")
    suffix = ", which have no label maps" if data.labels is None else ""
    print(f"No problems in {len(table)} cases{suffix}.")


def load_data(arguments: Namespace, labeled: bool = True) -> Bunch:
    """Load the table or the directory DATA with the options that select its files."""
    path, spacing = arguments.data, arguments.spacing
    if TABLE_SUFFIX.search(path.name) and not path.is_dir():
        images = arguments.image or arguments.channels or "auto"
        labels = (arguments.mask or arguments.labels or "auto") if labeled else None
        groups = None if arguments.patient == "None" else arguments.patient or "auto"
        return datasets.load_table(path, images, labels, groups, spacing=spacing)
    if arguments.image or arguments.mask or arguments.patient:
        raise ValueError(
            f"--image, --mask and --patient name columns, but DATA ({path}) is not a CSV or xlsx "
            "table. For a directory, use --channels and --labels."
        )
    options = arguments.channels, arguments.labels
    return datasets.load_dataset(path, *options, labelled=labeled, spacing=spacing)


def get_ignore_label(data: Bunch, arguments: Namespace) -> int | None:
    """Return --ignore-label, or else the value that the dataset declares."""
    return data.ignore_label if arguments.ignore_label is None else arguments.ignore_label


def check_output_file(arguments: Namespace) -> None:
    """Raise OSError if the file --output is not writable, or exists without --overwrite."""
    if (path := arguments.output) is None:
        return
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise OSError(f"Cannot write {path}: --output must be a file in a writable directory.")
    if os.path.lexists(path) and not arguments.overwrite:
        raise FileExistsError(f"{path} already exists. To replace it, add --overwrite.")
