"""A step of the published recipe against the same step in plain PyTorch, on the same weights and random numbers."""

from unittest.mock import patch

import pytest
import torch
from torch.overrides import TorchFunctionMode

import snapsde
import timing
from baselines import BATCH, CRITIC_STEPS, Libraries, Plain
from snapsde.optimize import adam
from snapsde.problems import problem

DRAWS = (torch.randn, torch.randint, torch.rand)


class Tape(TorchFunctionMode):
    """Records the random numbers that are drawn or, given some, plays those back."""

    def __init__(self, played=None):
        super().__init__()
        self.played, self.draws = played, []

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if function in DRAWS:
            self.draws.append(result)
            if self.played is not None:
                assert self.played[0].shape == result.shape
                return self.played.pop(0)
        return result


def first_step(name, dim, method, drift):
    """The trainer after it; θ and the critics before it; its loss; and its random numbers."""
    found, truth = [], problem(name, dim)

    def once(step, rng, on_device):
        trainer = step.__self__
        trainer.free.data.normal_(std=0.05, generator=rng)  # So that no two parameters are alike.
        before = trainer.theta, getattr(trainer.objective.loss, "weights", torch.zeros(0)).clone()
        with Tape() as tape:
            found.extend([trainer, *before, step(), tape.draws])
        raise timing.Enough

    with patch.object(adam, "repeated", once), pytest.raises(timing.Enough):
        sde = snapsde.SDE(drift, truth.model.diffusion)
        snapsde.fit(truth.observe(3000, 0), sde, method=method, budget="paper", steps=20, t0=0, device="cpu")
    return found


def layout(network):
    """Its weights in snapsde's order, as views."""
    return [part for layer in network.layers for k in range(len(layer.bias)) for part in _row(layer, k)]


def _row(layer, k):
    return [(layer.bias, slice(k, k + 1)), (layer.weight, k)]


def places(plain):
    """Where each entry of θ is held."""
    d, cubic = len(plain.levels), hasattr(plain.drift, "a")
    noise = []
    for i in range(d):
        noise += [(plain.below, slice(i - 1, i))] * (plain.below is not None and i > 0) + [
            (plain.levels, slice(i, i + 1))
        ]
    terms = [(plain.drift.a, (slice(None), i)) for i in range(d)] + noise if cubic else noise + layout(plain.drift)
    return terms + layout(plain.generator)


def load(where, values):
    for (tensor, index), part in zip(where, values.split([len(tensor[index]) for tensor, index in where]), strict=True):
        tensor.data[index] = part.float()


def reordered(draws, method):
    """The plain recipe's clouds are (n, d), and it simulates anew for each step of the critics."""

    def simulation(some, batch=slice(None)):
        return [some[0][:, batch].T, *(noise[:, batch].T for noise in torch.cat(some[1:]))]

    played, each = [], 101  # The initial distribution's, and one for each time step.
    if method == "wgan":
        *rows, shares = draws[each : each + 4]
        for k in range(CRITIC_STEPS):
            batch = slice(k * BATCH, (k + 1) * BATCH)
            played += simulation(draws[:each], batch)
            played += [part for own, share in zip(rows, shares, strict=True) for part in (own[batch], share.T[batch])]
        draws = draws[each + 4 :]
    return (
        played
        + simulation(draws[:each])
        + (draws[each:] if method == "wgan" else draws[each::2] + draws[each + 1 :: 2])
    )


@pytest.mark.parametrize(
    ("name", "dim", "method", "drift"),
    [
        ("double-well", 2, "sliced", "cubic"),
        ("coupled-wells", 20, "sliced", "cubic"),
        ("double-well", 2, "sliced", "neural"),
        ("double-well", 2, "wgan", "cubic"),
        ("double-well", 20, "wgan", "cubic"),
    ],
)
def test_a_step_has_the_plain_recipes_loss_and_gradients(name, dim, method, drift):
    trainer, theta, critics, loss, draws = first_step(name, dim, method, drift)
    series = trainer.objective.setting.series
    plain = Plain(series.times, [z.T for z in series.points], method, drift, name == "coupled-wells")
    load(places(plain), theta)
    for critic, weights in zip(plain.critics, critics, strict=True):
        load(layout(critic), weights)
    with Tape(reordered(draws, method)) as tape:
        expected = plain.step()
    assert not tape.played
    gradient = torch.cat([tensor.grad[index] for tensor, index in places(plain)])
    # Adam's first steps magnify the rounding of a critic's smallest gradients.
    tolerance = 5e-3 if method == "wgan" else 1e-4
    assert float(loss) == pytest.approx(float(expected), rel=tolerance)
    for ours, theirs in zip(
        *(g.tensor_split([trainer.objective.dynamics.size]) for g in (trainer.free.grad, gradient)), strict=True
    ):
        assert (ours - theirs).norm() < tolerance * theirs.norm()


def test_the_two_baselines_compute_the_same():
    """Within the chance of their own random numbers."""
    torch.manual_seed(0)
    x = torch.randn(20_000, 3) / 5
    plain, libraries = (kind([0.2, 1.0], [x, x], "sliced", "cubic") for kind in (Plain, Libraries))
    for ours, theirs in zip(plain.carry(x), libraries.carry(x), strict=True):
        torch.testing.assert_close(torch.std_mean(ours, 0), torch.std_mean(theirs, 0), atol=0.02, rtol=0)
    for recipe in (plain, libraries):
        assert float(recipe.sliced(x[:500], x[:500] + torch.tensor([3.0, 0, 0]))) == pytest.approx(9 / 3, rel=0.1)


def test_the_stopwatch_tells_compiling_from_steps(monkeypatch):
    now, costs = [0.0], iter([7.002, *[0.002] * 10**4])
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    found = timing.Stopwatch("cpu").repeat(lambda: now.append(now.pop() + next(costs)))
    assert (found.setup, found.median, found.spread) == pytest.approx((7, 0.002, 0), abs=1e-9)
    assert len(found.seconds) >= timing.REPEATS
