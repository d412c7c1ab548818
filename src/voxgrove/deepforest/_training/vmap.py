"""Training of several MLPs in one vectorized forward pass, which amortizes per-call overhead."""

import copy
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.func import functional_call, stack_module_state

from voxgrove.deepforest._networks import NodeNetwork


class SingleNetwork:
    """Any one network, trained in place, with the interface of `VmappedNetworks`."""

    def __init__(self, network: NodeNetwork) -> None:
        self.network, self.weights = network, dict(network.named_parameters())
        # A frozen trunk is in evaluation mode, so that its running statistics do not change.
        network.trunk.train(any(weight.requires_grad for weight in network.trunk.parameters()))
        network.top.train()
        network.head.train()

    def __call__(self, batches: Tensor) -> Tensor:
        """Map (1, batch_size, *shape) to (1, batch_size, n_outputs)."""
        return self.network(batches[0])[None]


class VmappedNetworks:
    """Copies of the weights of several MLPs, stacked along a new first axis."""

    def __init__(self, networks: Sequence[NodeNetwork]) -> None:
        self.networks, self.template = networks, copy.deepcopy(networks[0])
        self.weights, _ = stack_module_state(list(networks))  # an MLP has no buffers

    def __call__(self, batches: Tensor) -> Tensor:
        """Map (n_networks, batch_size, *shape) to (n_networks, batch_size, n_outputs)."""
        return torch.vmap(partial(functional_call, self.template))(self.weights, batches)

    @torch.no_grad()
    def copy_weights_back(self) -> None:
        """Copy each network's slice of the stacked weights into its parameters."""
        for index, network in enumerate(self.networks):
            for name, weight in network.named_parameters():
                weight.copy_(self.weights[name][index])
