"""Tree construction and traversal, shared by `sarf` and `deepforest`.

`build_trees` grows trees breadth-first: a `GrowthStrategy` supplies the features of each level,
`find_splits` selects the splits, and the result is stored as flat `TreeArrays`.
"""

from voxgrove._tree.bagging import draw_bootstrap, draw_subsets, encode_groups
from voxgrove._tree.builder import GrowthStrategy, Refinement, build_trees
from voxgrove._tree.criteria import CLASS_CRITERIA, CRITERIA
from voxgrove._tree.frontier import Frontier, compute_offsets, expand_ranges, sum_segments
from voxgrove._tree.hash_rng import derive_seed
from voxgrove._tree.splitter import LevelData, SplitConfig
from voxgrove._tree.tree import LEAF, TRANSITION, TreeArrays

__all__ = [
    "CLASS_CRITERIA",
    "CRITERIA",
    "LEAF",
    "TRANSITION",
    "Frontier",
    "GrowthStrategy",
    "LevelData",
    "Refinement",
    "SplitConfig",
    "TreeArrays",
    "build_trees",
    "compute_offsets",
    "derive_seed",
    "draw_bootstrap",
    "draw_subsets",
    "encode_groups",
    "expand_ranges",
    "sum_segments",
]
