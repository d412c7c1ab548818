import numpy as np
import pytest

from voxgrove.deepforest._segmentation import stacking
from voxgrove.deepforest._segmentation.ensemble import NetworkEnsemble
from voxgrove.deepforest._segmentation.trainer import TrainingJob


@pytest.mark.usefixtures("always_keep_networks")
def test_trees_receive_outputs_of_networks_that_held_out_the_patient(
    make_segmenter, shapes, monkeypatch
):
    # The labels identify a case, and the weights identify a network.
    X, y, groups = shapes[0][:8], shapes[1][:8], np.array([0, 1, 2, 3, 3, 2, 1, 0])
    patients_by_labels = {(labels > 0).tobytes(): g for labels, g in zip(y, groups, strict=True)}
    trained, predicted, patients_by_inputs = {}, [], {}
    compute_inputs = stacking.compute_inputs
    run_steps, predict_proba = TrainingJob.run_steps, NetworkEnsemble.predict_proba

    def record_training(job, *arguments):
        network = run_steps(job, *arguments)
        patients = {patients_by_labels[(case.labels > 0).tobytes()] for case in job.cases}
        trained[network.head.bias.detach().numpy().tobytes()] = patients
        return network

    def record_inputs(image, *arguments):
        inputs = compute_inputs(image, *arguments)
        patients_by_inputs[inputs.tobytes()] = groups[int(image.name.split()[1])]
        return inputs

    def record_prediction(ensemble, inputs, *arguments):
        (weights,) = ensemble.weights
        predicted.append((patients_by_inputs[inputs.tobytes()], weights["head.bias"].tobytes()))
        return predict_proba(ensemble, inputs, *arguments)

    monkeypatch.setattr(TrainingJob, "run_steps", record_training)
    monkeypatch.setattr(stacking, "compute_inputs", record_inputs)
    monkeypatch.setattr(NetworkEnsemble, "predict_proba", record_prediction)
    make_segmenter().fit(X, y, groups)
    assert len(predicted) == 16  # the cases and their augmented copies
    assert not any(patient in trained[network] for patient, network in predicted)
    assert [len(patients) for patients in trained.values()] == [2, 2, 4, 4]


@pytest.mark.usefixtures("always_keep_networks")
def test_fit_beyond_memory_limit_trains_networks_on_one_case_per_fold(
    make_segmenter, shapes, monkeypatch
):
    case_counts, run_steps = [], TrainingJob.run_steps
    monkeypatch.setattr(stacking, "_MAX_TRAINING_BYTES", 0)
    monkeypatch.setattr(
        TrainingJob,
        "run_steps",
        lambda job, *rest: case_counts.append(len(job.cases)) or run_steps(job, *rest),
    )
    make_segmenter().fit(shapes[0][:6], shapes[1][:6])
    assert case_counts == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("gains", "groups", "expected"),
    [
        ([0.02, 0.021, 0.023], [0, 1, 2], True),
        ([0, 0, 0], [0, 1, 2], False),
        ([0.2, -0.1, -0.08], [0, 1, 2], False),
        ([0.1, 0.1, 0.1, 0.1, 0.0], [0, 1, 2, 3, 4], True),
        ([0.1, 0.1, 0.1, 0.1, 0.0], [0, 0, 0, 0, 1], False),
        ([0.13, -0.07] * 50, range(100), False),  # significant, but small
    ],
)
def test_is_improvement_requires_consistent_gain_over_patients(gains, groups, expected):
    before, after = dict.fromkeys(range(len(gains)), 0.5), dict(enumerate(0.5 + np.array(gains)))
    assert stacking._is_improvement(before, after, np.array(groups), True) == expected


def test_is_improvement_accepts_a_small_gain_on_organs():
    before, after = dict.fromkeys(range(100), 0.5), dict(enumerate([0.63, 0.43] * 50))
    assert stacking._is_improvement(before, after, np.arange(100), is_lesion=False)


def test_fit_does_not_extend_strokes_of_a_single_class(make_segmenter, shapes, monkeypatch):
    X, y = shapes[0][:4], shapes[1][:4]
    is_stroke = np.indices(y[0].shape)[0] % 6 == 3
    scribbles = [np.where(is_stroke & ((i < 2) | (y[i] > 0)), y[i], 255) for i in range(4)]
    fractions, run_steps = [], TrainingJob.run_steps

    def record_fractions(job, *arguments):
        fractions.extend(np.mean(case.labels > 0) for case in job.cases)
        return run_steps(job, *arguments)

    monkeypatch.setattr(TrainingJob, "run_steps", record_fractions)
    make_segmenter(ignore_label=255).fit(X, scribbles)
    assert 0 < max(fractions) < 0.3
