"""Deep Random Forests (Katzmann et al., ISBI 2020): trees with a neural network in every node."""

from voxgrove.deepforest._classifier import DeepRandomForestClassifier
from voxgrove.deepforest._data.augmentation import Augmentation
from voxgrove.deepforest._networks import ConvNet, NodeNetwork, ResNet
from voxgrove.deepforest._regressor import DeepRandomForestRegressor
from voxgrove.deepforest._segmentation import DeepForestSegmenter
from voxgrove.deepforest._survival import DeepRandomSurvivalForest

__all__ = [
    "Augmentation",
    "ConvNet",
    "DeepForestSegmenter",
    "DeepRandomForestClassifier",
    "DeepRandomForestRegressor",
    "DeepRandomSurvivalForest",
    "NodeNetwork",
    "ResNet",
]
