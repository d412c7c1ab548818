import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import LeaveOneGroupOut, cross_val_score

from voxgrove import load, save
from voxgrove.deepforest._data.covariates import StandardizingEncoder
from voxgrove.model_selection import compare


def make_structured_array(images, **fields):
    dtypes = [(name, np.asarray(values).dtype) for name, values in fields.items()]
    table = np.empty(len(images), [("image", images.dtype, images.shape[1:]), *dtypes])
    for name, values in ({"image": images} | fields).items():
        table[name] = values
    return table


@pytest.fixture(scope="module")
def covariate_dataset(crops):
    rng = np.random.default_rng(0)
    age = np.where(np.arange(90) % 9, rng.uniform(30, 80, 90), np.nan)
    return make_structured_array(crops[0], age=age, sex=rng.choice(["f", "m"], 90))


@pytest.mark.parametrize("view", ["pixels", "filters"])
def test_fit_learns_interaction_of_image_and_covariate(small_forest, view):
    rng = np.random.default_rng(0)
    is_bright, age = rng.integers(2, size=300), rng.choice([40, 70], 300) + rng.normal(0, 4, 300)
    X = make_structured_array(rng.normal(size=(300, 9, 12)) + is_bright[:, None, None], age=age)
    forest = small_forest(n_estimators=1, views=view, n_steps=120)
    labels = is_bright ^ (age > 55)
    assert cross_val_score(forest, X, labels, cv=[(np.r_[:200], np.r_[200:300])]) > 0.9


def test_dataframe_in_any_column_order_matches_structured_array(
    small_forest, crops, covariate_dataset
):
    table = pd.DataFrame({name: list(covariate_dataset[name]) for name in ("age", "sex", "image")})
    table.index += 1000
    expected = small_forest().fit(covariate_dataset, crops[1]).predict_proba(covariate_dataset)
    forest = small_forest().fit(table.astype({"sex": "category", "age": "Float64"}), crops[1])
    np.testing.assert_array_equal(forest.predict_proba(table[["sex", "image", "age"]]), expected)
    np.testing.assert_allclose(
        forest.predict_proba(covariate_dataset[9:10]), expected[9:10], atol=1e-6
    )


def test_structured_array_without_covariates_matches_images(small_forest, crops):
    images, labels, _ = crops
    np.testing.assert_array_equal(
        small_forest().fit(make_structured_array(images), labels).predict_proba(images),
        small_forest().fit(images, labels).predict_proba(make_structured_array(images)),
    )


def test_predict_validates_covariates(small_forest, crops, covariate_dataset):
    forest = small_forest().fit(covariate_dataset, crops[1])
    with pytest.raises(ValueError, match=r"\['age', 'sex'\]"):
        forest.predict(crops[0])
    with pytest.raises(ValueError, match="'age' must contain finite"):
        forest.predict(make_structured_array(crops[0][:1], age=["old"], sex=["f"]))


def test_predict_matches_categories_in_any_case_and_rejects_frequent_unknown_ones(
    small_forest, crops, covariate_dataset
):
    forest = small_forest(n_estimators=1, max_depth=0).fit(covariate_dataset, crops[1])

    def predict_proba(sex):
        table = make_structured_array(crops[0][: len(sex)], age=[50] * len(sex), sex=sex)
        return forest.predict_proba(table)

    np.testing.assert_array_equal(predict_proba(["F", "m "]), predict_proba(["f", "m"]))
    for sex in ["female"], ["w", "m"] * 20:
        with pytest.raises(ValueError, match=rf"'sex' has categories .*'{sex[0]}'.*on_shift"):
            predict_proba(sex)
    with pytest.warns(UserWarning, match=r"\['x'\], in 1 of 4 samples"):
        np.testing.assert_array_equal(predict_proba(list("xfmf")), predict_proba([None, *"fmf"]))


def test_small_training_set_may_have_rare_categories_but_not_one_per_sample():
    assert StandardizingEncoder.fit({"histology": pd.Series(list("aaabbcde"))}, 8).standardizer
    with pytest.raises(ValueError, match="identifier"):
        StandardizingEncoder.fit({"code": pd.Series(list("abcdefgh"))}, 8)


def test_categories_that_differ_only_in_case_stay_distinct():
    fields = {"genotype": pd.Series(["AA", "Aa", "aa"] * 4)}
    encoder = StandardizingEncoder.fit(fields, 12)
    for equivalent in encoder, encoder.hash_categories():
        assert equivalent.transform(fields, 12).argmax(dim=1).tolist() == [0, 1, 2] * 4


@pytest.mark.parametrize(
    ("name", "is_flat"), [("patient", False), ("Patient", True), ("patient_id", False)]
)
def test_patient_column_acts_as_groups_and_is_no_covariate(small_forest, crops, name, is_flat):
    images, labels, groups = crops
    X = pd.DataFrame(images[:, 0]).rename(columns=str)
    X = X if is_flat else pd.DataFrame({"image": list(images)})
    forest = small_forest(n_estimators=1, max_depth=0)
    expected = forest.fit(X, labels, groups=groups).predict_proba(X)
    table = X.assign(**{name: groups})
    forest.fit(table, labels)
    np.testing.assert_array_equal(forest.predict_proba(table), expected)
    np.testing.assert_array_equal(forest.predict_proba(X), expected)


def test_predict_rejects_new_samples_of_training_patients(small_forest, crops):
    images, labels, groups = crops
    table = make_structured_array(images, patient=groups)
    forest = small_forest(n_estimators=1, max_depth=0).fit(table[:60:2], labels[:60:2])
    assert len(forest.predict(table[60:])) == 30
    with pytest.raises(ValueError, match="group splitter"):
        forest.score(table[1::2], labels[1::2])
    assert len(forest.set_params(allow_training_patients=True).predict(table[1::2])) == 45


def test_fit_rejects_identifiers_and_missing_image_field(small_forest, crops):
    images, labels, _ = crops
    for name, values in ("code", [f"p{i}" for i in range(90)]), ("ID", np.arange(90)):
        with pytest.raises(ValueError, match=rf"'{name}'.*identifier"):
            small_forest().fit(make_structured_array(images, **{name: values}), labels)
    with pytest.raises(ValueError, match="field named 'image'"):
        small_forest().fit(np.zeros(90, [("crop", float, (4, 4))]), labels)
    with pytest.raises(TypeError, match="dict"):
        small_forest().fit({"image": images}, labels)


def test_fit_ignores_covariate_that_duplicates_groups(small_forest, crops, tmp_path):
    images, labels, groups = crops
    forest = small_forest(n_estimators=1, max_depth=0)
    expected = forest.fit(images, labels, groups=groups).predict_proba(images)
    for codes in groups, [f"p{group}" for group in groups]:
        table = make_structured_array(images, code=codes)
        save(forest.fit(table, labels, groups=groups), tmp_path / "model")
        np.testing.assert_array_equal(load(tmp_path / "model").predict_proba(table), expected)


@pytest.mark.parametrize("n_sites", [3, 4])
def test_compare_leaves_one_site_out_with_site_as_covariate(small_forest, crops, n_sites):
    sites = np.array(list("ABCD"))[crops[2] % n_sites]
    models = {"forest": small_forest(n_estimators=1, max_depth=0, n_steps=1)}
    results = [
        compare(models, X, crops[1] > 0, sites, LeaveOneGroupOut(), tol=1).predictions
        for X in (make_structured_array(crops[0], site=sites), crops[0])
    ]
    pd.testing.assert_frame_equal(*results)


def test_dates_durations_and_codes_are_encoded_by_value(small_forest, crops):
    images, labels, groups = crops

    def fit_predict(train_values, test_values=None):
        tables = [
            pd.DataFrame({"image": list(images), "a": a}) for a in (train_values, test_values)
        ]
        forest = small_forest(max_depth=0).fit(tables[0], labels)
        return forest.predict_proba(tables[test_values is not None])

    days, codes = pd.to_timedelta(groups, unit="D"), pd.Categorical(labels)
    expected = fit_predict(groups)
    np.testing.assert_allclose(fit_predict(days), expected)
    np.testing.assert_allclose(fit_predict(pd.Timestamp("2020-01-01") + days), expected, atol=1e-3)
    np.testing.assert_array_equal(fit_predict(codes, labels.astype(float)), fit_predict(codes))
    with pytest.raises(ValueError, match=r"numbers as strings, along with \['\?'\]"):
        fit_predict(["?", *groups[1:]])


def test_image_column_is_accepted_as_series_but_not_under_other_name(small_forest, crops):
    images, labels, _ = crops
    table = pd.DataFrame({"img": list(images)})
    forest = small_forest(max_depth=0).fit(table["img"], labels)
    np.testing.assert_array_equal(forest.predict_proba(table["img"]), forest.predict_proba(images))
    with pytest.raises(ValueError, match="must be named 'image'"):
        forest.fit(table, labels)
