"""Score matching: the first half of the probability-flow baseline, in Hathcock et al.'s related work."""

import math

import torch
from torch import Tensor

from snapsde.losses.loss import batch
from snapsde.methods.task import Task
from snapsde.model import flow
from snapsde.model.network import TimedNetwork
from snapsde.model.stepping import generator

BATCH = 1024
HELD_OUT = 8192
"""Or a fifth of the points. The objective has no minimum on the points that it trains on."""
STAGE = 25
MOST_STAGES = 60
PATIENCE = 6
RATE = 0.01


def matched(task: Task) -> Tensor:
    """The weights that minimise Σ λ E[tr ∇s + |s|²/2] on held-out points. λ is the snapshots' weights."""
    d, count, device = task.dynamics.frame.dim, len(task.times), task.dynamics.frame.device
    rng, network = generator(task.stream(8), device), TimedNetwork(d, flow.SCORE_NETWORK)
    times, shares = (task.clouds[0].new_tensor(values) for values in (task.times, task.method.weights or [1] * count))
    held = min(HELD_OUT // count + 1, *(cloud.shape[1] // 5 for cloud in task.clouds))
    nudges = flow.NUDGE * torch.eye(d, device=device)[..., None]

    def objective(weights: Tensor, clouds: list[Tensor]) -> Tensor:
        z, n = torch.cat(clouds, 1)[:, None], clouds[0].shape[1]
        probes, t = torch.cat([z + nudges, z - nudges], 1), times.repeat_interleave(n).repeat(1, 2 * d)
        up, down = flow.score(weights, d, z.dtype)(probes.flatten(1)[None], t)[0].view_as(probes).chunk(2, 1)
        each = (up - down).diagonal().sum(1) / (2 * flow.NUDGE) + ((up + down).mean(1) / 2).square().sum(0) / 2
        return each.view(count, n).mean(1) @ shares / shares.sum()

    first = network.start(generator(task.stream(9), torch.device("cpu"))).to(device)
    unwhiten, free = network.whitening(first, task.pooled(3072)), torch.zeros_like(first, requires_grad=True)
    optimiser, best, lowest, since = torch.optim.Adam([free], RATE), first, math.inf, 0
    for _ in range(MOST_STAGES):
        total = torch.zeros_like(first)
        for _ in range(STAGE):
            with torch.enable_grad():
                clouds = [batch(cloud[:, held:], BATCH // count + 1, rng) for cloud in task.clouds]
                (free.grad,) = torch.autograd.grad(objective(first + unwhiten(free), clouds), free)
            optimiser.step()
            total += free
        weights = first + unwhiten(total / STAGE)
        value = float(objective(weights, [cloud[:, :held] for cloud in task.clouds]))
        best, lowest, since = (weights, value, 0) if value < lowest else (best, lowest, since + 1)
        if since == PATIENCE:
            break
    return best
