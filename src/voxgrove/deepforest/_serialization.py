"""Conversion between a fitted deep forest and plain data.

Only weights are stored, not layers. Networks are rebuilt from an architecture name or by the user's
factory, and the shapes of the stored weights must match them.
"""

import copy
import math
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from voxgrove._tree import LEAF
from voxgrove._utils.records import (
    ModelFileError,
    check_array_bounds,
    check_condition,
    deserialize_record,
    serialize_record,
)
from voxgrove.deepforest import _networks
from voxgrove.deepforest._base import BaseDeepForest
from voxgrove.deepforest._data.augmentation import Augmentation
from voxgrove.deepforest._encoders.backbones import Backbone
from voxgrove.deepforest._encoders.filter_bank import FilterBank
from voxgrove.deepforest._encoders.views import View
from voxgrove.deepforest._ensemble.forest import DeepForest, DeepTree, Node
from voxgrove.deepforest._networks import NetworkFactory, NodeNetwork, Shape
from voxgrove.deepforest._objectives.base import Objective
from voxgrove.deepforest._schema import (
    AugmentationSchema,
    ForestSchema,
    NetworksSchema,
    TreeSchema,
    ViewSchema,
    Weights,
)

_CUSTOM = "custom"
_PUBLIC_ARCHITECTURES = {"convnet": _networks.ConvNet, "resnet": _networks.ResNet}
_ARCHITECTURES: dict[str, NetworkFactory] = {
    **_PUBLIC_ARCHITECTURES,
    "mlp": _networks.MLP,
    "strided": _networks.StridedNet,
    "filter": _networks.FilterNet,
}
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


def serialize_estimator(model: BaseDeepForest) -> tuple[dict[str, Any], Any]:
    """Return the parameters and the fitted state, without paths, names or individual outcomes."""
    network = model._fitted_network
    parameters = model.get_params(deep=False) | {"device": str(model.device), "network": network}
    if callable(network):
        names = (name for name, cls in _PUBLIC_ARCHITECTURES.items() if cls is network)
        parameters["network"] = next(names, _CUSTOM)
    if isinstance(model.augmentation, Augmentation):
        parameters["augmentation"] = serialize_record(AugmentationSchema, model.augmentation)
    is_hub_name = isinstance(model.backbone, str) and _HUB_NAME.fullmatch(model.backbone)
    if model.backbone and (not is_hub_name or os.path.exists(model.backbone)):
        parameters["backbone"] = "(the one embedded in the model file)"

    feature_names, shapes = getattr(model, "feature_names_in_", None), _get_input_shapes(model)
    state = ForestSchema.from_values(
        model.standardizer_,
        model.covariates_.hash_categories(),
        model.shift_detector_,
        None if feature_names is None else feature_names.tolist(),
        {name: _serialize_view(view) for name, view in model.forest_.views.items()},
        [_serialize_tree(tree, shapes[tree.view_name]) for tree in model.forest_.trees],
        getattr(model, "oob_score_", None),
        model._training_hash or "",
    )
    forest = serialize_record(ForestSchema, state)
    return parameters, {"forest": forest, "targets": model._serialize_targets()}


def deserialize_estimator(model: BaseDeepForest, data: Any, factory: Any) -> None:
    """Set the fitted state of `model`. A custom network requires the user's `factory`."""
    state = deserialize_record(ForestSchema, data["forest"], "forest")
    if isinstance(model.augmentation, dict):
        record = deserialize_record(AugmentationSchema, model.augmentation, "augmentation")
        model.augmentation = record.to_runtime()
    if model.network == _CUSTOM:
        model.network = _require_factory(factory)
    model._fitted_network = model.network
    objective = model._deserialize_targets(data["targets"])

    model.standardizer_ = state.standardizer.to_runtime()
    model.covariates_ = state.covariates.to_runtime()
    model.shift_detector_ = state.shift.to_runtime()
    sample_shape = model.standardizer_.output_shape
    views = {name: _deserialize_view(name, v, sample_shape) for name, v in state.views.items()}
    model.forest_, model._training_hash = DeepForest([], views), state.digest
    shapes = _get_input_shapes(model)
    for tree in state.trees:
        model.forest_.trees.append(_deserialize_tree(tree, shapes[tree.view], objective, factory))
    model.n_features_in_ = model.standardizer_.sample_shape[0]
    if state.feature_names is not None:
        model.feature_names_in_ = np.array(state.feature_names, dtype=object)
    if state.oob_score is not None:
        model.oob_score_ = state.oob_score


def _serialize_view(view: View) -> ViewSchema:
    mean, std = (torch.as_tensor(x).numpy() for x in (view.mean, view.std))
    backbone = view.encoder.get_state() if isinstance(view.encoder, Backbone) else None
    return ViewSchema.from_values(view.batch_size, mean, std, backbone)


def _deserialize_view(name: str, record: ViewSchema, sample_shape: Shape) -> View:
    if name == "pixels":
        return View(None)
    encoder: nn.Module
    if record.backbone is None:
        encoder = FilterBank(sample_shape[1:])
        shape = (1, sample_shape[0] * encoder.n_maps, *[1] * len(sample_shape[1:]))
    else:
        encoder, shape = Backbone.from_state(record.backbone.to_runtime()), (1, record.mean.size)
    check_array_bounds(record.mean, f"views.{name}.mean", shape)
    check_array_bounds(record.deviation, f"views.{name}.deviation", shape, low=1e-6)
    return View(encoder, record.batch_size, *map(torch.tensor, (record.mean, record.deviation)))


def _get_input_shapes(model: BaseDeepForest) -> dict[str, Shape]:
    """Return the shape of one network input for each view, including the covariate channels."""
    shapes = {}
    for name, view in model.forest_.views.items():
        n_channels, *spatial_shape = model.standardizer_.output_shape
        if view.encoder is not None:
            n_channels = torch.as_tensor(view.mean).numel()
            spatial_shape = list(getattr(view.encoder, "grid_shape", ()))  # a backbone has none
        shapes[name] = (n_channels + int(model.covariates_.nonconstant_mask.sum()), *spatial_shape)
    return shapes


def _serialize_tree(tree: DeepTree, shape: Shape) -> TreeSchema:
    tree = tree.remove_outcomes()  # the trees of a version 1 file still have them
    networks = {i: node.network for i, node in enumerate(tree.nodes) if node.network is not None}
    return TreeSchema.from_values(
        tree.splits,
        tree.view_name,
        tree.seed,
        tree.average_path,
        np.array([node.prior for node in tree.nodes]),
        np.array([node.is_pure for node in tree.nodes]),
        np.concatenate([node.losses for node in tree.nodes]),
        np.array([len(node.losses) for node in tree.nodes], dtype=np.int64),
        _serialize_networks(networks, shape) if networks else None,
    )


def _deserialize_tree(
    record: TreeSchema, shape: Shape, objective: Objective, factory: Any
) -> DeepTree:
    splits, n_nodes, networks = record.tests.to_runtime(), len(record.pure), {}
    if record.networks:
        networks = _deserialize_networks(record.networks, shape, objective.n_outputs, factory)
    n_features = networks[0].head.in_features if 0 in networks else 0
    check_array_bounds(splits.feature, "trees.tests.feature", (n_nodes,), LEAF, n_features - 1)
    objective.check_priors(record.priors, n_nodes)
    losses = np.split(record.losses, record.n_steps.cumsum()[:-1])
    node_networks = [networks.get(index) for index in range(n_nodes)]
    nodes = list(map(Node, node_networks, record.priors, record.pure.tolist(), losses))
    return DeepTree(splits, nodes, record.view, record.seed, objective, record.average_path)


def _serialize_networks(networks: dict[int, NodeNetwork], shape: Shape) -> NetworksSchema:
    root, trunks = networks[0], list(dict.fromkeys(n.trunk for n in networks.values()))
    architecture, n_outputs = _CUSTOM, root.head.out_features
    for name, cls in _ARCHITECTURES.items():
        if type(root) is cls and repr(root) == repr(_build_on_meta_device(cls, shape, n_outputs)):
            architecture = name
    return NetworksSchema(
        architecture,
        np.array(list(networks), dtype=np.int64),
        np.array([trunks.index(network.trunk) for network in networks.values()], dtype=np.int64),
        _stack_weights(trunks),
        _stack_weights([network.top for network in networks.values()]),
        _stack_weights([network.head for network in networks.values()]),
        _compute_reference_outputs(root, shape) if architecture == _CUSTOM else None,
    )


def _deserialize_networks(
    record: NetworksSchema, shape: Shape, n_outputs: int, factory: Any
) -> dict[int, NodeNetwork]:
    is_custom = record.architecture == _CUSTOM
    factory = _require_factory(factory) if is_custom else _ARCHITECTURES[record.architecture]
    if not is_custom:  # check first, because a corrupt shape could exhaust the memory
        is_valid = _has_stored_shapes(_build_on_meta_device(factory, shape, n_outputs), record)
        check_condition(is_valid, "networks", f"must have the shapes of {record.architecture!r}")
    with _networks.fork_seeded_rng(0), torch.no_grad():
        template = factory(shape, n_outputs)
        if is_custom and isinstance(template, NodeNetwork):
            _compute_reference_outputs(template.float().eval(), shape)  # initializes lazy layers
    mismatch_error = ModelFileError("network= builds another network than the saved one")
    if not isinstance(template, NodeNetwork) or not _has_stored_shapes(template, record):
        raise mismatch_error
    template.eval().requires_grad_(False)

    trunks = [copy.deepcopy(template.trunk) for _ in range(record.trunk_of.max() + 1)]
    for index, trunk in enumerate(trunks):
        _load_weights(trunk, record.trunks, index)
    networks = {}
    for index, node in enumerate(record.nodes.tolist()):
        trunk = trunks[record.trunk_of[index]]
        networks[node] = copy.deepcopy(template, {id(template.trunk): trunk})
        _load_weights(networks[node].top, record.tops, index)
        _load_weights(networks[node].head, record.heads, index)
    if record.answers is not None:
        outputs = _compute_reference_outputs(networks[0], shape)
        if not np.allclose(outputs, record.answers, rtol=1e-3, atol=1e-3):
            raise mismatch_error
    return networks


def _require_factory(factory: Any) -> NetworkFactory:
    if not callable(factory):
        raise ModelFileError(
            f"it contains the weights of a custom network but no code, and network={factory!r}. "
            "Pass the factory that was used for fitting: voxgrove.load(path, network=factory)"
        )
    return factory


def _build_on_meta_device(factory: NetworkFactory, shape: Shape, n_outputs: int) -> NodeNetwork:
    """Build a network whose weights have shapes but no storage."""
    with torch.device("meta"):
        return factory(shape, n_outputs)


def _stack_weights(modules: Sequence[nn.Module]) -> Weights:
    states = [module.state_dict() for module in modules]
    return {name: np.stack([state[name].numpy() for state in states]) for name in states[0]}


def _has_stored_shapes(network: NodeNetwork, record: NetworksSchema) -> bool:
    return all(
        {name: array.shape for name, array in weights.items()}
        == {name: (count, *tensor.shape) for name, tensor in module.state_dict().items()}
        for module, weights, count in (
            (network.trunk, record.trunks, record.trunk_of.max() + 1),
            (network.top, record.tops, len(record.nodes)),
            (network.head, record.heads, len(record.nodes)),
        )
    )


def _load_weights(module: nn.Module, weights: Weights, index: int) -> None:
    for name, tensor in module.state_dict().items():
        values, dtype = np.array(weights[name][index]), tensor.numpy().dtype
        is_valid = values.dtype == dtype and not np.isnan(values).any()
        check_condition(is_valid, f"the weight {name!r}", f"must be {dtype} without NaN")
        tensor.copy_(torch.from_numpy(values))


def _compute_reference_outputs(network: NodeNetwork, shape: Shape) -> NDArray[np.float32]:
    """Apply `network` to two fixed samples, which contain a sawtooth wave from -1 to 1."""
    reference_input = torch.arange(2 * math.prod(shape)).remainder(17).div(8).sub(1)
    return network(reference_input.reshape(2, *shape)).numpy()
