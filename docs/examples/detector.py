"""An observation of your own: a detector that saturates, at a level that is learned with the equation."""

import torch

import snapsde


class Saturating(snapsde.Observation):
    names = ("ceiling",)

    def start(self, rng):
        return torch.tensor([10.0])

    def observe(self, theta, cloud, t, rng):
        ceiling = theta[..., None]  # (B, 1, 1)
        return cloud.moved(ceiling * (cloud.x / ceiling).tanh())
