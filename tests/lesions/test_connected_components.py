import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.pipeline import make_pipeline

from voxgrove.deepforest import DeepRandomForestClassifier
from voxgrove.lesions import LesionCropper, LesionFeatures, split_lesions
from voxgrove.model_selection import compare

from .helpers import make_ct_pair, make_ellipsoid


def test_split_lesions_creates_one_row_per_lesion(two_lesions):
    small, large = two_lesions
    scan, mask = make_ct_pair(small | large)
    with pytest.warns(UserWarning, match=r"no lesion.*case_001"):
        table = split_lesions([scan] * 3, [mask, 0 * small, small], groups=["p", "q", "p"])
    assert table[["patient", "case", "lesion"]].to_numpy().tolist() == [
        ["p", "case_000", 1],
        ["p", "case_000", 2],
        ["p", "case_002", 1],
    ]
    for transformer in LesionCropper(), LesionFeatures():
        expected = transformer.fit_transform([(scan, large), (scan, small), (scan, small)])
        assert_array_equal(transformer.transform(table), expected)
    assert len(split_lesions([scan], [mask], min_volume=0.5)) == 1


def test_split_lesions_drops_small_components_by_default(two_lesions):
    scan, _ = make_ct_pair(two_lesions[1])
    mask = two_lesions[1].copy()
    mask[0, 0, 0] = 1
    with pytest.warns(UserWarning, match="Dropped 1 small"):
        assert len(split_lesions([scan], [mask])) == 1
    assert len(split_lesions([scan], [mask], min_volume=0)) == 2


@pytest.mark.parametrize("inner_radii", [[(11, 6, 7)], [(4, 4, 4), (2, 2, 2)]])
def test_split_lesions_merges_nested_subregions(inner_radii):
    labels = 1 * make_ellipsoid() + sum(make_ellipsoid(radii=radii) for radii in inner_radii)
    (lesion,) = split_lesions([make_ct_pair(labels > 0)[0]], [labels])["mask"]
    assert lesion.mask.sum() == np.count_nonzero(labels)


def test_split_lesions_requires_labels_for_small_lesion_in_organ():
    labels = 1 * make_ellipsoid() + 2 * make_ellipsoid(radii=(4, 4, 4))
    pair = [make_ct_pair(labels > 0)[0]], [labels]
    with pytest.raises(ValueError, match=r"case_000.*organ.*labels=2"):
        split_lesions(*pair)
    assert split_lesions(*pair, labels=3).mask_value.tolist() == [3]
    assert len(split_lesions(*pair, labels=[1, 3])) == 1


def test_split_lesions_merges_fragments_but_not_adjacent_lesions():
    labels = np.zeros((40, 20, 20), np.uint8)
    labels[2:10, 2:10, 2:10], labels[10:18, 2:10, 2:10] = 1, 2  # in contact
    labels[2:8, 12:18, 2:8] = 1  # near, and of similar size
    labels[4:7, 4:7, 12:15] = 1  # near and small: a fragment
    labels[30:33, 4:7, 4:7] = 2  # small, but distant

    def count_voxels(**parameters):
        table = split_lesions([labels], [labels], **parameters)
        return [lesion.mask.sum() for lesion in table["mask"]]

    assert count_voxels() == [512 + 27, 512, 216, 27]
    assert count_voxels(merge_distance=0) == [512, 512, 216, 27, 27]


def test_lesion_tools_treat_lowest_label_as_background(two_lesions):
    scan, _ = make_ct_pair(mask := two_lesions[1])
    expected = LesionFeatures("volume").fit_transform([(scan, mask)])
    with pytest.warns(UserWarning, match=r"no lesion.*case_001"):
        table = split_lesions([scan] * 2, [1 + mask, 1 + 0 * mask])
    for X in table, [(scan, 1 + mask)]:
        assert_array_equal((features := LesionFeatures("volume")).fit_transform(X), expected)
    with pytest.raises(ValueError, match="is empty"):
        features.transform([(scan, 1 + 0 * mask)])


def test_split_lesions_output_is_valid_input_to_compare():
    y = np.arange(24) % 2
    pairs = [
        make_ct_pair(make_ellipsoid(radii=[5 + 6 * label + i / 20] * 3), i)
        for i, label in enumerate(y)
    ]
    table = split_lesions(*zip(*pairs, strict=True), groups=np.arange(24) // 2).assign(
        age=np.arange(24) % 5
    )
    forest = DeepRandomForestClassifier(1, n_steps=40, n_jobs=1)
    result = compare(
        {"forest": make_pipeline(LesionCropper(12, extent=40), forest)}, table, y, cv=2
    )
    assert result.table.auc.item() > 0.9
    assert result.predictions.group.nunique() == 12


def test_split_lesions_requires_labels_for_touching_structures_and_for_tied_layouts():
    with_vessel, large, small = masks = np.pad(
        np.ones((3, 20, 20, 20), np.uint8), [(0, 0)] + [(1, 1)] * 3
    )
    masks[:, 3:9, 3:9, 3:9] = large[3:16, 3:16, 3:16] = 2
    with_vessel[9:15, 4:6, 4:6] = 3
    for cohort in [with_vessel], [large, small]:
        with pytest.raises(ValueError, match="organ"):
            split_lesions(cohort, cohort)


def test_split_lesions_rejects_mixed_encodings_and_unlabeled_value():
    mask = np.pad(np.ones((3, 3, 3), np.uint8), 2)
    for labels in None, 1:
        with pytest.raises(ValueError, match=r"case_001 has the label values \[1, 2\]"):
            split_lesions([mask] * 2, [mask, mask + 1], labels=labels)
    sparse = np.pad(mask, 3, constant_values=255)
    with pytest.raises(ValueError, match=r"255.*unlabeled"):
        split_lesions([sparse], [sparse])
    assert len(split_lesions([sparse], [sparse], labels=1)) == 1
