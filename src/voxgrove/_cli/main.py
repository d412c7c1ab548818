"""Argument parsing and error reporting. Handlers are imported lazily, so that --help is fast."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from voxgrove._utils.brats_labels import EDITIONS

_EXIT_CODES = "exit codes: 0 success, 1 invalid input, 2 invalid arguments, 130 interrupted"
_DATA_HELP = (
    "a CSV or xlsx table with one row per case; a directory (BIDS, BraTS, Decathlon, nnU-Net, one "
    "directory per case, images/ and labels/, or files such as p0_t1 and p0_seg); or one image"
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default ``sys.argv[1:]``, and return the exit code."""
    arguments = _build_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _print_message("warning", message)
            module = import_module(f"voxgrove._cli.{arguments.module}")
            getattr(module, f"run_{arguments.command}")(arguments)
    except (ImportError, MemoryError, OSError, TypeError, ValueError) as error:
        _print_message("error", str(error) or type(error).__name__)
        return 1
    except KeyboardInterrupt:
        print("voxgrove: interrupted", file=sys.stderr)
        return 130
    return 0


def _print_message(severity: str, message: Any) -> None:
    print(f"voxgrove: {severity}:", *str(message).split(), file=sys.stderr)


def _build_parser() -> argparse.ArgumentParser:
    description = "Forests for medical images."
    parser = argparse.ArgumentParser("voxgrove", description=description, epilog=_EXIT_CODES)
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('voxgrove')}")
    commands = parser.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", required=True
    )
    # The handler of each command is ``run_<name>`` in `module`.
    for name, module, add_arguments, summary in (
        ("demo", "demo", _add_demo_arguments, "train both forests on synthetic images"),
        ("audit", "datasets", _add_audit_arguments, "summarize each case and list all problems"),
        ("fit", "segmentation", _add_fit_arguments, "train a segmenter"),
        ("predict", "segmentation", _add_predict_arguments, "segment images"),
        ("evaluate", "segmentation", _add_evaluate_arguments, "score segmentations"),
    ):
        command = commands.add_parser(name, help=summary)
        command.set_defaults(module=module)
        add_arguments(command)
    return parser


def _add_demo_arguments(command: argparse.ArgumentParser) -> None:
    command.description = (
        "Train both forests on synthetic images, print their scores on held-out patients, and "
        "write a figure and a segmented image. Nothing is downloaded. No file is replaced: if one "
        "exists, the results are written to a new subdirectory, such as DIRECTORY/run-2."
    )
    help_text = "output directory (default: %(default)s)"
    _add_output_option(command, "DIRECTORY", help_text, default="voxgrove-demo")


def _add_audit_arguments(command: argparse.ArgumentParser) -> None:
    command.description = (
        "Read every case, print its grid and label volumes, and list all problems. The exit code "
        "is 1 if there are any."
    )
    _add_output_option(command, "CSV", "also write the full table, with intensity ranges")
    _add_data_arguments(command, has_ignore_label=True)


def _add_fit_arguments(command: argparse.ArgumentParser) -> None:
    command.description = "Train a segmenter on all labeled cases, and save it as one file."
    _add_output_option(command, "MODEL", "the model file, such as tumor.voxgrove", required=True)
    add_option = command.add_argument
    help_text = "deep adds U-Nets; sarf is about five times faster (default: deep, unless --atlas)"
    add_option("--method", choices=["deep", "sarf"], help=help_text)
    add_option(
        "--trees", type=int, default=30, metavar="N", help="trees per stage (default: %(default)s)"
    )
    add_option(
        "--seed", type=int, default=0, metavar="N", help="random seed (default: %(default)s)"
    )
    add_option("--atlas", choices=["mni152"], help="add tissue priors for the brain (sarf only)")
    help_text = "scale intensities per case, or identically in all (default: absolute for CT)"
    add_option("--normalize", choices=["auto", "case", "absolute"], default="auto", help=help_text)
    _add_data_arguments(command, has_ignore_label=True)


def _add_predict_arguments(command: argparse.ArgumentParser) -> None:
    command.description = (
        "Write DIRECTORY/<case>.nii.gz for every case. After an interruption, the same command "
        "processes the remaining cases."
    )
    command.add_argument("model", type=Path, metavar="MODEL", help="a file from `voxgrove fit`")
    _add_output_option(command, "DIRECTORY", "output directory", required=True)
    help_text = "dicom-seg writes <case>.dcm, and needs DICOM input (default: %(default)s)"
    formats = "nifti", "dicom-seg"
    command.add_argument("--format", choices=formats, default="nifti", help=help_text)
    for name in "probabilities", "scales", "uncertainty":
        command.add_argument(f"--{name}", action="store_true", help=f"also write DIRECTORY/{name}")
    help_text = "what to do with a case that is unlike the training cases (default: %(default)s)"
    choices = "raise", "warn", "ignore"  # importing ON_SHIFT_CHOICES would load scikit-learn
    command.add_argument("--on-shift", choices=choices, default="raise", help=help_text)
    _add_data_arguments(command)


def _add_evaluate_arguments(command: argparse.ArgumentParser) -> None:
    command.description = (
        "Score DIRECTORY/<case>.nii.gz or <case>.dcm against the label maps of DATA, and print the "
        "mean of each region with its confidence interval."
    )
    add_option = command.add_argument
    add_option("directory", type=Path, metavar="DIRECTORY", help="output of `voxgrove predict`")
    _add_output_option(command, "CSV", "also write all scores of each case and region")
    help_text = (
        "a region to score, or a preset such as brats or brats2023; may be repeated "
        "(default: the regions of the dataset, or each label)"
    )
    add_option("--region", type=_parse_regions, action="extend", metavar="NAME=1,4", help=help_text)
    add_option("--subset", action="store_true", help="skip cases that have no prediction")
    _add_data_arguments(command, has_ignore_label=True)


def _parse_regions(text: str) -> list[tuple[str, Sequence[int]]]:
    """Parse ``NAME=1,4`` or a preset into (name, label values) pairs."""
    if text in EDITIONS:
        return list(EDITIONS[text].regions.items())
    try:
        name, values = text.rsplit("=", 1)
        return [(name, [int(value) for value in values.split(",")])]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected NAME=1,4 or a preset; got {text!r}") from None


def _parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _parse_spacing(text: str) -> tuple[float, float, float]:
    try:
        columns, rows, slices = map(float, text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected X,Y,Z such as 1,1,5; got {text!r}") from None
    return columns, rows, slices


def _add_output_option(command: Any, metavar: str, help_text: str, **options: Any) -> None:
    command.add_argument("-o", "--output", type=Path, metavar=metavar, help=help_text, **options)


def _add_data_arguments(command: argparse.ArgumentParser, has_ignore_label: bool = False) -> None:
    command.epilog = _EXIT_CODES
    add_option = command.add_argument
    add_option("data", type=Path, metavar="DATA", help=_DATA_HELP)
    if has_ignore_label:
        add_option("--ignore-label", type=int, metavar="N", help="the value of unlabeled voxels")
    add_option("--overwrite", action="store_true", help="replace existing output")
    add_option("-j", "--jobs", type=int, default=-1, metavar="N", help="threads (default: all)")
    help_text = "read directories of numbered 2D slices as volumes with this voxel size in mm"
    add_option("--spacing", type=_parse_spacing, metavar="X,Y,Z", help=help_text)

    names: dict[str, Any] = {"type": _parse_names, "action": "extend"}
    add_option = command.add_argument_group("if DATA is a directory").add_argument
    help_text = "the channel files, in order (default: all files except masks)"
    add_option("--channels", metavar="t1,t2", help=help_text, **names)
    help_text = "the label map file, or one mask per structure (default: the only mask)"
    add_option("--labels", metavar="seg", help=help_text, **names)

    add_option = command.add_argument_group("if DATA is a table").add_argument
    help_text = "the image column, or one per channel, as t1,t2 (default: all paths except masks)"
    add_option("--image", metavar="COLUMN", help=help_text, **names)
    help_text = "the label map column, or one per structure (default: the only column of masks)"
    add_option("--mask", metavar="COLUMN", help=help_text, **names)
    help_text = "the column of patient IDs, or None (default: one named like patient or subject)"
    add_option("--patient", metavar="COLUMN", help=help_text)
