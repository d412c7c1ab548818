import re

import pytest

from voxgrove._cli.main import main
from voxgrove._utils.validation import ON_SHIFT_CHOICES


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("audit nowhere", "nowhere is not a directory"),
        ("fit scans -o existing.txt", "add --overwrite"),
        ("fit scans -o no/model", "Cannot write"),
        ("fit scans -o model --trees 0", "n_estimators"),
        ("predict existing.txt scans -o out", "not a voxgrove model"),
        ("predict absent scans -o out", "absent"),
        ("predict MODEL scans -o scans/out", "must be outside DATA"),
        ("predict MODEL scans -o existing.txt", "not a directory"),
        ("evaluate . scans", "is missing 6 of 6"),
    ],
)
def test_main_with_invalid_input_prints_single_line_error(
    run_cli, data_directory, model_path, tmp_path, command, message
):
    (tmp_path / "existing.txt").write_text("user data")
    exit_code, _, stderr = run_cli(*command.replace("MODEL", str(model_path)).split())
    assert exit_code == 1
    assert re.fullmatch(f"voxgrove: error: .*{message}.*\n", stderr)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["existing.txt", "scans"]
    assert (tmp_path / "existing.txt").read_text() == "user data"


@pytest.mark.parametrize(
    "arguments", [[], ["unknown"], ["demo", "-o"], ["evaluate", "a", "b", "--region", "core"]]
)
def test_main_with_invalid_arguments_prints_usage(arguments, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(arguments)
    assert capsys.readouterr().err.startswith("usage: voxgrove")


def test_predict_has_the_on_shift_choices_of_the_estimators(capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["predict", "--help"])
    assert f"--on-shift {{{','.join(ON_SHIFT_CHOICES)}}}" in capsys.readouterr().out
