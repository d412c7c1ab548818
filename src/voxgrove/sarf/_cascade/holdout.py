"""Assignment of training elements to trees, so that the other trees can predict them out of bag."""

import numpy as np
from numpy.typing import NDArray

from voxgrove._tree import draw_subsets
from voxgrove.sarf._features.element_batch import ElementBatch
from voxgrove.sarf._features.stage_context import StageContext

MIN_GROUPS = 3  # with fewer patients, holding one out leaves a tree too little training data
_BLOCK_WIDTH = 8  # of a spatial block, in multiples of the minimum spacing
_N_BLOCK_GROUPS = 7


class HoldoutAssignment:
    """Each training element belongs to one group, and each tree trains on a `fraction` of groups.

    A group is a patient or, with fewer than `MIN_GROUPS`, a set of spatial blocks from all cases.

    Attributes
    ----------
    in_bag_mask : ndarray of shape (n_trees, n_groups)
    is_grouped_by_patient : bool
        If True, out-of-bag scores estimate the performance on unseen patients.
    """

    def __init__(
        self, patients: NDArray[np.intp], fraction: float, n_trees: int, seed: int
    ) -> None:
        self._patients = patients
        self.is_grouped_by_patient = bool(patients.max() + 1 >= MIN_GROUPS)
        n_groups = patients.max() + 1 if self.is_grouped_by_patient else _N_BLOCK_GROUPS
        self.in_bag_mask = draw_subsets(n_groups, fraction, n_trees, seed)

    def get_group_ids(
        self, case_index: int, context: StageContext, scale: int, elements: NDArray[np.int32]
    ) -> NDArray[np.intp]:
        """Return the group of each of `elements`."""
        if self.is_grouped_by_patient:
            return np.full(len(elements), self._patients[case_index])
        positions_mm = ElementBatch(context, scale, elements).positions * context.case.image.spacing
        blocks = positions_mm // (_BLOCK_WIDTH * context.case.min_spacing_mm)
        return (blocks @ [1, 2, 3] % _N_BLOCK_GROUPS).astype(np.intp)  # adjacent blocks differ

    def assign_in_bag_mask(self, group_ids: NDArray[np.intp]) -> NDArray[np.bool_]:
        """Return the in-bag mask, of shape (n_trees, n_elements), of elements with `group_ids`.

        A tree that would have no in-bag element is permanently assigned all groups.
        """
        if len(group_ids):
            self.in_bag_mask[~self.in_bag_mask[:, np.unique(group_ids)].any(axis=1)] = True
        return self.in_bag_mask[:, group_ids]

    def get_out_of_bag_trees(self, group_id: int) -> NDArray[np.bool_]:
        """Return a mask of the trees not trained on the group, or of all if there are none."""
        is_out_of_bag = ~self.in_bag_mask[:, group_id]
        return is_out_of_bag if is_out_of_bag.any() else ~is_out_of_bag

    def is_held_out(self, case_index: int) -> bool:
        """Return True if the case's patient is out of bag for at least one tree."""
        patient = self._patients[case_index]
        return self.is_grouped_by_patient and not self.in_bag_mask[:, patient].all()
