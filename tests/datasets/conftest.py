import json

import pytest


@pytest.fixture
def create_files(tmp_path):
    """Create empty files under tmp_path, so that a loader fails if it reads them."""

    def create_files(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()

    return create_files


@pytest.fixture
def write_dataset_json(tmp_path):
    return lambda **metadata: (tmp_path / "dataset.json").write_text(json.dumps(metadata))
