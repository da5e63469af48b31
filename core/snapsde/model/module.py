"""A user's own `torch.nn.Module` as a drift or a diffusion."""

import copy
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor

from snapsde.data.frame import Frame
from snapsde.errors import InputError
from snapsde.model.network import decorrelation
from snapsde.model.term import Covariates, Field, Term


class UserModule(Term):
    """A module from (n, d), in the data's units, to a drift (n, d), G's diagonal (n, d) or G (n, d, d).

    The user's object is left as it is: a copy runs, in evaluation mode, with the fitted weights.
    """

    circulates, label = True, "module"

    def __init__(self, module: torch.nn.Module, frame: Frame, role: str) -> None:
        super().__init__(frame, role)
        self.module = copy.deepcopy(module).to(frame.device, torch.float32).eval()
        self.trained = {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}
        self.sizes = [weight.numel() for weight in self.trained.values()]
        self.weights, n, d = sum(self.sizes), frame.dim + 1, frame.dim
        try:
            shape = tuple(self.module(frame.centre.T.float().repeat(n, 1)).shape)
        except (RuntimeError, TypeError) as error:
            raise InputError(f"The module must accept points of shape (n, {d}): {error}") from error
        if shape != (n, d) and not (role == "diffusion" and shape == (n, d, d)):
            raise InputError(f"The module turned points of shape {(n, d)} into shape {shape}, not {(n, d)}.")

    def start(self, rng: torch.Generator) -> Tensor:
        return torch.cat([torch.zeros(0), *(each.detach().cpu().flatten() for each in self.trained.values())]).double()

    def bind(self, theta: Tensor, covariates: Covariates) -> Field:
        """A module takes its points as its population."""

        def one(flat: Tensor, x: Tensor) -> Tensor:
            parts = zip(self.trained.items(), flat.float().split(self.sizes), strict=True)
            weights = {name: part.view_as(like) for (name, like), part in parts}
            return torch.func.functional_call(self.module, weights, x.T.float()).movedim(0, -1)

        return lambda x, t, population=None: torch.stack([*map(one, theta, x)])

    def whitening(self, theta: Tensor, z: Tensor) -> Callable[[Tensor], Tensor]:
        """As for the perceptron, in each `Linear` layer that has a bias."""
        index = torch.arange(self.size, device=theta.device).split(self.sizes)
        slots = {id(weight): part.view_as(weight) for weight, part in zip(self.trained.values(), index, strict=True)}
        layers = {
            layer: torch.column_stack([slots[id(layer.bias)], slots[id(layer.weight)]])
            for layer in self.module.modules()
            if isinstance(layer, torch.nn.Linear) and {id(layer.bias), id(layer.weight)} <= slots.keys()
        }
        maps = {}

        def record(layer: torch.nn.Linear, arguments: tuple[Tensor, ...]) -> None:
            inputs = arguments[0].reshape(-1, layer.in_features).T.to(theta)
            maps[layer] = decorrelation(torch.cat([torch.ones_like(inputs[:1]), inputs]))

        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(record))
            self.bind(theta[None], {})((self.frame.centre + self.frame.scale * z)[None], z.new_zeros(()))

        def unwhiten(change: Tensor) -> Tensor:
            for layer, to in maps.items():
                change = change.index_put((layers[layer],), change[layers[layer]] @ to)
            return change

        return unwhiten
