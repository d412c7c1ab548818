import pickle

import numpy as np
import pandas as pd
import pytest

from voxgrove._utils.patients import (
    PatientGuard,
    attach_patients,
    find_patient_columns,
    resolve_groups,
)

TABLE = pd.DataFrame({"PatientID": ["smith", "smith", "jones", "jones", "miller", None, None]})
SAMPLES = np.arange(14.0).reshape(7, 2)


def select_rows(rows):
    return TABLE.iloc[rows], SAMPLES[rows]


def test_find_patient_columns_matches_identifiers_only():
    identifiers = ["patient", "patient_id", "Patient", "PatientID", "Subject ID", "subject", "MRN"]
    identifiers += ["participant_id", "bcr_patient_barcode", "pid"]
    covariates = ["patient_age", "PatientSex", "inpatient", "n_patients", "pT", "lipid", "case", 0]
    assert find_patient_columns(pd.DataFrame(columns=covariates + identifiers)) == identifiers
    assert find_patient_columns(TABLE.to_records()) == ["PatientID"]
    assert find_patient_columns(SAMPLES) == []


def test_guard_rejects_new_samples_of_training_patients_after_pickling():
    pickled = pickle.dumps(PatientGuard.fit(*select_rows([0, 2])))
    assert b"smith" not in pickled
    for rows in [1], [4, 1], [0, 1]:
        with pytest.raises(ValueError, match=r"1 training patients, such as 'smith'.*GroupKFold"):
            pickle.loads(pickled).check_overlap(*select_rows(rows))


@pytest.mark.parametrize("rows", [[2], [4], [0, 4], [6], [0, 1, 2, 3, 4, 5]])
def test_guard_accepts_training_samples_new_patients_and_supersets(rows):
    PatientGuard.fit(*select_rows([0, 2, 5])).check_overlap(*select_rows(rows))


def test_guard_without_patient_column_accepts_every_input():
    PatientGuard.fit(SAMPLES[:1], SAMPLES[:1]).check_overlap(*select_rows([1]))
    PatientGuard.fit(*select_rows([0])).check_overlap(SAMPLES[1:], SAMPLES[1:])


def test_resolve_groups_uses_coarsest_nonempty_patient_column():
    table = pd.DataFrame({"mrn": np.nan, "pid": [1, None, None, None], "subject": list("aabb")})
    assert resolve_groups(table).tolist() == [0, 0, 1, 1]
    assert resolve_groups(table[["mrn"]]) is None


@pytest.mark.parametrize(
    "operation",
    [
        lambda X: X[::-2],
        lambda X: X[[4, 0], ...],
        lambda X: X[np.arange(7) > 2, 1],
        lambda X: X[..., 0],
        lambda X: X[:, None],
        lambda X: np.abs(1 * X),
        lambda X: pickle.loads(pickle.dumps(X)),
    ],
)
def test_patient_array_keeps_patients_aligned_with_rows(operation):
    result = operation(attach_patients(SAMPLES, TABLE))
    np.testing.assert_array_equal(result, operation(SAMPLES), strict=True)
    rows = np.asarray(result).reshape(len(result), -1)[:, 0].astype(int) // 2
    pd.testing.assert_frame_equal(result.patients, TABLE.iloc[rows])


def test_patient_array_drops_patients_if_rows_may_change():
    X = attach_patients(SAMPLES, TABLE)
    for result in X[0], X[None], X.T, X[[0, 1], [1, 0]], np.roll(X, 2), np.eye(7)[::-1] @ X:
        assert resolve_groups(result) is None
    assert type(X.mean()) is type(X.T.max()) is type(X[0, 0]) is np.float64
