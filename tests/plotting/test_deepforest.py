import numpy as np
import pytest

from voxgrove import plotting
from voxgrove.datasets import make_lesions
from voxgrove.deepforest import DeepRandomForestClassifier


@pytest.mark.parametrize("n_dims", [2, 3])
def test_plot_deep_tree_and_saliency_match_forest(n_dims):
    crops = make_lesions(60, size=10, n_dims=n_dims, random_state=0)
    forest = DeepRandomForestClassifier(1, n_steps=5, n_jobs=1, random_state=0)
    ax = plotting.plot_deep_tree(forest.fit(crops.images, crops.labels), crops.images, crops.labels)
    assert len(ax.artists) == len(forest.forest_.trees[0].nodes) > 1
    assert ax.artists[0].offsetbox.get_children()[1].get_text().startswith("0: 30\n1: 30\nf")
    ax.figure.canvas.draw()
    displayed = plotting.plot_saliency(forest, crops.images, 3).images[1].get_array()
    assert np.isin(displayed, forest.saliency(crops.images[3:4])).all()
    assert np.ptp(displayed) > 0
