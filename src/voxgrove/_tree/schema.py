"""The model file schema of `TreeArrays`."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from voxgrove._tree.tree import TRANSITION, TreeArrays
from voxgrove._utils.records import Schema, check_array_bounds, check_condition


class TreesSchema(Schema, runtime_class=TreeArrays):
    """Flat node arrays. The enclosing record checks the upper bound of `feature`."""

    roots: NDArray[np.int32]
    feature: NDArray[np.int32]
    threshold: NDArray[np.float32]
    child: Annotated[NDArray[np.int32], "left_child"]
    gain: NDArray[np.float32]
    totals: Annotated[NDArray[np.float32], "node_statistics"]

    def validate(self) -> None:
        """Check that every traversal stays within the arrays and terminates."""
        n_nodes = len(self.feature)
        check_array_bounds(self.feature, "trees.feature", (n_nodes,), TRANSITION)
        check_array_bounds(self.child, "trees.child", (n_nodes,), -1, n_nodes - 1)
        check_array_bounds(self.threshold, "trees.threshold", (n_nodes,), -np.inf, np.inf)
        check_array_bounds(self.gain, "trees.gain", (n_nodes,), -np.inf, np.inf)
        check_array_bounds(self.totals, "trees.totals", (n_nodes, self.totals.shape[-1]))
        check_array_bounds(self.roots, "trees.roots", (max(1, len(self.roots)),))
        parents, children = self.to_runtime().list_edges()
        check_condition(children > parents, "trees.child", "must exceed its parent's index")
        is_tree = np.array_equal(np.sort(np.r_[self.roots, children]), np.arange(n_nodes))
        check_condition(is_tree, "trees.child", "must list every non-root node exactly once")
