from itertools import groupby, product

import numpy as np
import pandas as pd
import pytest
import pywt
from skimage.measure import regionprops

from voxgrove import Volume, load, save
from voxgrove.lesions import LesionFeatures, split_lesions

from .helpers import SHAPE, SPACING, compute_features, make_ct_pair, make_ellipsoid


def test_features_of_ellipsoid_match_analytic_values():
    mask = make_ellipsoid()
    result = compute_features(Volume(np.where(mask, 30, -5), SPACING), mask)
    assert result["diameter"] == pytest.approx(30, abs=0.8)
    assert result["volume"] == pytest.approx(4 / 3 * np.pi * 1.2, rel=0.02)
    assert result[["mean", "std", "energy"]].tolist() == [30, 0, 900 * mask.sum()]
    sphere_features = compute_features(
        *make_ct_pair(make_ellipsoid(radii=(10, 10, 10))), features="aerts"
    )
    assert sphere_features.index.tolist() == [
        "energy",
        "compactness",
        "nonuniformity",
        "wavelet_nonuniformity",
    ]
    assert result["compactness"] < sphere_features["compactness"] < 1


def test_features_diameter_matches_scikit_image():
    mask = make_ellipsoid() | make_ellipsoid((36, 38, 24), (5, 12, 6))
    slices = [regionprops(1 * mask[..., z], spacing=SPACING[:2]) for z in range(SHAPE[2])]
    expected = max(region.feret_diameter_max for regions in slices for region in regions)
    assert compute_features(*make_ct_pair(mask), features="recist").item() == pytest.approx(
        expected, abs=0.3
    )


def test_features_of_ibsi_phantom_match_reference_values():
    """The digital phantom of Zwanenburg et al. 2020, with 0 outside its mask."""
    slices = "14411 14611 41641 44641", "14411 11611 01311 44611", "14400 11111 11011 11611"
    text = " ".join([*slices, "14400 11111 11111 11611"]).replace(" ", "")
    levels = np.array(list(text), dtype=int).reshape(4, 4, 5).T
    result = compute_features(Volume(levels, 2), levels > 0, bin_width=1)
    expected = {
        "volume": 0.592,
        "mean": 2.15,
        "energy": 567,
        "compactness": 36 * np.pi * 556**2 / 388**3,
        "nonuniformity": 21.8,
    }
    assert result[list(expected)].to_dict() == pytest.approx(expected, rel=0.005)


def test_features_bin_width_follows_units_of_training_scans():
    mask, rng = np.pad(np.ones((8, 8, 8), bool), 2), np.random.default_rng(0)
    lesions = rng.normal(8, 0.2, mask.shape), rng.uniform(2, 20, mask.shape)
    suv_pairs = [(np.where(mask, suv, rng.uniform(0.5, 1.5, mask.shape)), mask) for suv in lesions]
    homogeneous, heterogeneous = result = LesionFeatures("nonuniformity").fit_transform(suv_pairs)
    assert homogeneous > 3 * heterogeneous
    scaled_pairs = [(1000 * scan, mask) for scan, _ in suv_pairs]
    assert LesionFeatures("nonuniformity").fit_transform(scaled_pairs) == pytest.approx(result)
    with pytest.raises(ValueError, match=r'units.*normalize="case"'):
        LesionFeatures("mean").fit(suv_pairs).transform(scaled_pairs)


def test_features_keep_covariates_and_output_format_after_loading(tmp_path):
    masks = [np.pad(np.ones((n, n, n)), 1) for n in range(2, 6)]
    table = split_lesions(masks, masks).assign(
        age=[50, 60, None, 80], sex=["femme", "homme", "femme", None], PatientID=list("abcd")
    )
    features = LesionFeatures("volume").set_output(transform="pandas").fit(table)
    save(features, tmp_path / "model")
    assert b"femme" not in (tmp_path / "model").read_bytes()
    expected = pd.DataFrame(
        {
            "volume": np.arange(2, 6) ** 3 / 1000,
            "age": [50, 60, 190 / 3, 80],
            "age_missing": [0.0, 0, 1, 0],
            "sex_0": [1.0, 0, 1, 0],
            "sex_1": [0.0, 1, 0, 0],
        }
    )
    for model in features, load(tmp_path / "model"):
        pd.testing.assert_frame_equal(model.transform(table), expected)
    assert LesionFeatures("volume", covariates=False).fit_transform(table).shape == (4, 1)
    with pytest.raises(ValueError, match=r"expected \['age', 'sex'\]"):
        features.transform(table.drop(columns="age"))
    with pytest.raises(ValueError, match=r"'sex' has categories .*\['female'\].*on_shift"):
        features.transform(table.assign(sex="female"))
    with pytest.warns(UserWarning, match="'female'.*1 of 4"):
        features.transform(table.assign(sex=["female", "homme", "Femme", "femme"]))
    with pytest.raises(ValueError, match=r"'surname'.*identifier"):
        features.fit(table.assign(surname=list("aabb")))


def test_features_accept_rare_categories_and_dates():
    masks = [np.pad(np.ones((2, 2, n)), 1) for n in range(1, 13)]
    table = split_lesions(masks, masks).assign(
        stage=["I", "II", "III", "IV"] * 3, date=pd.date_range("1970-01-02", periods=12)
    )
    result = LesionFeatures("volume").fit_transform(table)
    assert result[:, 1:5].argmax(axis=1).tolist() == [0, 1, 2, 3] * 3
    assert result[:, 5].tolist() == list(range(1, 13))


@pytest.mark.parametrize(
    ("levels", "expected"),
    [((100, 300), [1500, 1500]), ((100, 110), [150, 165]), ((1, 3), [1.5, 4.5])],
    ids=["varying gain", "stable gain", "SUV"],
)
def test_features_normalize_by_case_only_if_units_are_arbitrary(levels, expected):
    mask = np.pad(np.ones((2, 2, 2), bool), 4)
    scan = np.pad(np.ones((8, 8, 8)), 1) + 0.5 * mask
    pairs = [(level * scan, mask) for level in levels]
    assert LesionFeatures("mean").fit_transform(pairs)[:, 0] == pytest.approx(expected)


def reference_nonuniformity(levels, mask):
    """Count the runs by traversing every line in each of the 13 directions."""
    nonuniformities, voxels = [], [tuple(voxel) for voxel in np.argwhere(mask)]
    for offset in [offset for offset in product((-1, 0, 1), repeat=3) if offset > (0, 0, 0)]:
        runs = []
        for voxel in voxels:
            line = [] if tuple(np.subtract(voxel, offset)) in voxels else [voxel]
            while line and (next_voxel := tuple(np.add(line[-1], offset))) in voxels:
                line.append(next_voxel)
            runs += [level for level, _ in groupby(levels[index] for index in line)]
        nonuniformities.append((np.unique(runs, return_counts=True)[1] ** 2).sum() / len(runs))
    return np.mean(nonuniformities)


def test_features_nonuniformities_match_reference():
    scan, mask = make_ct_pair(make_ellipsoid(radii=(4, 3, 4)))
    band = pywt.swtn(scan.array.astype(float), "coif1", 1)[0]["dad"]
    result = compute_features(scan, mask)
    assert result["nonuniformity"] == pytest.approx(
        reference_nonuniformity(scan.array // 25, mask.array)
    )
    assert result["wavelet_nonuniformity"] == pytest.approx(
        reference_nonuniformity(band // 25, mask.array)
    )


def make_cohort(n_patients):
    masks = [np.pad(np.ones((2, 2, 1 + index % 3)), 1) for index in range(n_patients)]
    return split_lesions(masks, masks, np.arange(n_patients), n_jobs=1)


def test_features_reject_covariate_in_other_units_after_loading(tmp_path):
    table = make_cohort(30).assign(age=np.random.default_rng(0).normal(65, 10, 30))
    train, test = table[:20], table[20:]
    save(features := LesionFeatures("volume", n_jobs=1).fit(train), tmp_path / "model")
    for model in features, load(tmp_path / "model"):
        assert model.transform(test[:3].assign(age=[18, 104, None]))[:2, 1].tolist() == [18, 104]
        for X in test.assign(age=12 * test.age), test[:1].assign(age=365 * 60):
            with pytest.raises(ValueError, match=r"covariate 'age' is out of range.*on_shift"):
                model.transform(X)
        with pytest.warns(UserWarning, match="'age' is out of range"):
            assert model.set_params(on_shift="warn").transform(X)[0, 1] == 365 * 60


def test_features_accept_new_site_but_reject_recoded_categories():
    table = make_cohort(18).assign(site=np.repeat(list("ABC"), 6), sex=["f", "m"] * 9)
    features = LesionFeatures("volume", n_jobs=1).fit(table[:12])
    with pytest.warns(UserWarning, match=r"'site' .*\['C'\]"):
        assert not features.transform(table[12:])[:, 1:3].any()
    with pytest.raises(ValueError, match="'sex' has categories"):
        features.transform(table[12:].assign(site="A", sex=["female", "male"] * 3))
