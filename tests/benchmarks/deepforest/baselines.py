"""Baselines in plain PyTorch: bagged ConvNets, and a naive implementation of Algorithm 1."""

import copy
import math

import numpy as np
import torch
from joblib import Parallel, delayed
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

N_STEPS, BATCH_SIZE, MAX_DEPTH, MIN_SAMPLES = 700, 32, 3, 8


def make_network():
    layers, channels = [], 1
    for width, stride in zip((16, 32, 32, 64, 64), (1, 2, 1, 2, 1), strict=True):
        convolution = nn.Conv2d(channels, width, 3, stride, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(width), nn.LeakyReLU(inplace=True)]
        channels = width
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 2))
    return network.to(memory_format=torch.channels_last)


def augment_images(images):
    """Shift, rotate and zoom with the ranges of voxgrove's default augmentation."""
    angle, x_zoom, y_zoom, x, y = 2 * torch.rand(5, len(images)) - 1
    cos, sin = (angle * math.radians(10)).cos(), (angle * math.radians(10)).sin()
    a, b = (0.08 * x_zoom).exp(), (0.08 * y_zoom).exp()
    matrices = torch.stack((a * cos, -b * sin, 0.16 * x, a * sin, b * cos, 0.16 * y), dim=1)
    grid = functional.affine_grid(matrices.view(-1, 2, 3), images.shape, align_corners=False)
    return functional.grid_sample(images, grid, "nearest", "border", align_corners=False)


def train_network(network, batches):
    optimizer = torch.optim.AdamW(network.train().parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.004, total_steps=N_STEPS)
    for images, labels in batches:
        optimizer.zero_grad()
        functional.cross_entropy(network(augment_images(images)), labels).backward()
        optimizer.step()
        schedule.step()
    return network.eval().requires_grad_(False)


def forward_in_batches(layers, images):
    return torch.cat([layers(batch) for batch in images.split(BATCH_SIZE)])


def fit_network(images, labels):
    batch_indices = torch.randint(len(labels), (N_STEPS, BATCH_SIZE))
    batches = ((images[rows], labels[rows]) for rows in batch_indices)
    return (train_network(make_network(), batches),)


def fit_node(images, labels, parent=None, depth=0):
    """Return a class, (network,) or (network, feature_indices, stump, children)."""
    if len(labels.unique()) == 1:
        return int(labels[0])
    if len(labels) < MIN_SAMPLES:
        return (parent,)
    network = copy.deepcopy(parent).requires_grad_(True) if parent else make_network()
    sampler = WeightedRandomSampler(1 / labels.bincount()[labels], N_STEPS * BATCH_SIZE)
    train_network(network, DataLoader(TensorDataset(images, labels), BATCH_SIZE, sampler=sampler))
    if depth == MAX_DEPTH:
        return (network,)
    feature_indices = torch.randperm(64)[:8]
    features = forward_in_batches(network[:-1], images)[:, feature_indices].numpy()
    stump = DecisionTreeClassifier(max_depth=1, class_weight="balanced", random_state=0)
    leaf_ids = stump.fit(features, labels).apply(features)
    if not leaf_ids.any():
        return (network,)
    children = [
        fit_node(images[leaf_ids == s], labels[leaf_ids == s], network, depth + 1) for s in (1, 2)
    ]
    return network, feature_indices, stump, children


def predict_node(node, images):
    if isinstance(node, int) or not len(images):
        return np.full(len(images), float(node == 1))
    if len(node) == 1:
        return forward_in_batches(node[0], images).softmax(dim=1)[:, 1].numpy()
    network, feature_indices, stump, children = node
    features = forward_in_batches(network[:-1], images)[:, feature_indices].numpy()
    leaf_ids, proba = stump.apply(features), np.empty(len(images))
    for leaf_id, child in enumerate(children, start=1):
        proba[leaf_ids == leaf_id] = predict_node(child, images[leaf_ids == leaf_id])
    return proba


class BaggedEnsemble:
    """Fits each member to a bootstrap of the groups, in single-threaded joblib processes."""

    def __init__(self, fit_member, n_estimators, n_jobs):
        self.fit_member, self.n_estimators, self.n_jobs = fit_member, n_estimators, n_jobs

    def fit(self, X, y, groups=None):
        self.mean, self.std = X.mean(), X.std()
        data = (
            self.standardize_images(X),
            torch.tensor(y),
            np.arange(len(y)) if groups is None else groups,
        )
        jobs = (
            delayed(fit_on_bootstrap)(self.fit_member, *data, s) for s in range(self.n_estimators)
        )
        self.members = Parallel(self.n_jobs)(jobs)
        return self

    def predict_proba(self, X):
        torch.set_num_threads(self.n_jobs)
        images = self.standardize_images(X)
        proba = np.mean([predict_node(member, images) for member in self.members], axis=0)
        return np.column_stack((1 - proba, proba))

    def standardize_images(self, X):
        return torch.tensor((X - self.mean) / self.std, dtype=torch.float32)[:, None]


def fit_on_bootstrap(fit_member, images, labels, groups, seed):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    group_ids = np.unique(groups)
    sampled_ids = np.random.default_rng(seed).choice(group_ids, len(group_ids))
    rows = np.concatenate([np.flatnonzero(groups == group_id) for group_id in sampled_ids])
    return fit_member(images[rows], labels[rows])


BASELINES = {"bagged ConvNets": fit_network, "naive Algorithm 1": fit_node}
