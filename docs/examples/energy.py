"""A loss of your own: the energy distance between each simulated cloud and a batch of its snapshot."""

import torch

import snapsde


class Energy(snapsde.Loss):
    def __call__(self, clouds, rng):
        made = torch.stack(clouds).mT  # (snapshots, n, d)
        seen = self.batches(n := made.shape[1], rng).mT
        return (2 * torch.cdist(made, seen).mean((1, 2)) - torch.cdist(made, made).sum((1, 2)) / (n * (n - 1))).sum()
