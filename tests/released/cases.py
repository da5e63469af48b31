"""Small seeded fits of every method, noise and observation, through the documented interface alone."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

import snapsde
from snapsde import Snapshots
from snapsde.problems import problem


@dataclass(frozen=True)
class Case:
    """`model` changes the problem's own equation, and `settings` the method's preset."""

    problem: str
    dim: int
    n: int
    method: str = "auto"
    particles: str = "fresh"
    model: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    shape: dict = field(default_factory=dict)

    def data(self, seed):
        same = self.particles in ("same", "labelled")
        data, rng = problem(self.problem, self.dim, self.shape).observe(self.n, seed, same), np.random.default_rng(seed)
        clouds, extras = list(data.clouds), {"labelled": self.particles == "labelled"}
        if "measurement_noise" in self.model:
            clouds = [rng.normal(cloud, 0.2) for cloud in clouds]
        if self.particles == "weighted":
            extras["weights"] = [rng.lognormal(0, 0.7, self.n) for _ in clouds]
        if self.particles == "replicated":
            extras["replicates"] = [labels := np.arange(self.n) % 4] * len(clouds)
            clouds = [cloud + rng.normal(0, 0.02, (4, self.dim))[labels] for cloud in clouds]
        return Snapshots(data.times, clouds, **extras)

    def fit(self, data):
        sde = replace(problem(self.problem, self.dim, self.shape).model, **self.model)
        sde, method, same = replace(sde, drift=module()) if sde.drift == "module" else sde, self.method, self.particles
        if self.settings:
            method = snapsde.preset(method, sde.parametric, "quick", self.n, self.dim)
            method = replace(method.suited(sde, same == "same", data.labelled, False), **self.settings)
        return snapsde.fit(data, sde, method=method, same_particles=same == "same", device="cpu", **self.options)


def module():
    layer = torch.nn.Linear(1, 1)
    torch.nn.init.zeros_(layer.weight), torch.nn.init.zeros_(layer.bias)
    return layer


def measured(fit, data):
    """The numbers that a user reads, by name."""
    points = np.quantile(np.concatenate(data.clouds), [0.2, 0.5, 0.8], axis=0)
    found = {f"param {name}": value for name, value in fit.params.items() if value is not None}
    found |= {f"drift {k}": value for k, value in enumerate(fit.drift(points).ravel().tolist())}
    return found | {f"diffusion {k}": value for k, value in enumerate(fit.diffusion(points[1:2]).ravel().tolist())}


SHORT = {"steps": 40, "batch": 128}
FILM = {"snapshots": 8}
NETWORK = {"drift": "neural"}
CASES = {
    "moments": Case("double-well", 2, 2000),
    "moments, a formula with noise that varies": Case("square-root", 1, 1000),
    "moments, a potential with full noise": Case("potential", 2, 3000, "moments", "same"),
    "moments, coupled noise": Case("coupled-wells", 3, 2000, "moments", "same"),
    "moments, jumps": Case("levy-well", 1, 2000),
    "moments, labels": Case("stationary-ou", 1, 1000, "moments", "labelled"),
    "moments, at rest": Case("stationary-ou", 1, 1000),
    "moments, measurement noise": Case("drifting-brownian", 1, 2000, model={"measurement_noise": 0.2}),
    "moments, a window": Case("drifting-brownian", 1, 2000, model={"window": "x1 < 1.5"}),
    "moments, an earlier start": Case("two-humps", 1, 500, options={"t0": 0}),
    "moments, weights": Case("square-root", 1, 1000, particles="weighted"),
    "moments, replicates": Case("square-root", 1, 1000, particles="replicated"),
    "moments, a bound": Case("square-root", 1, 1000, options={"bounds": {"k": (0, 1)}}),
    "moments, a network": Case("double-well", 2, 1000, "moments", model=NETWORK, settings=SHORT),
    "moments, a network of time, and neural noise": Case(
        "double-well", 1, 1000, "moments", model={"drift": "neural-time", "diffusion": "neural"}, settings=SHORT
    ),
    "moments, a neural potential": Case(
        "double-well", 1, 3000, "moments", model={"drift": "neural-potential"}, settings={"steps": 20, "polish": 10}
    ),
    "moments, a network in a window": Case(
        "drifting-brownian", 1, 1000, "moments", model=NETWORK | {"window": "x1 < 1.5"}, settings=SHORT
    ),
    "moments, a module": Case("double-well", 1, 1000, "moments", model={"drift": "module"}, settings=SHORT),
    **{
        name: Case("double-well", 2, 500, name, settings=SHORT)
        for name in ("sliced", "wgan", "wgan-conditional", "mmd", "sinkhorn", "wasserstein")
    },
    "sliced, as published": Case("coupled-wells", 2, 500, "sliced", options={"budget": "paper", "steps": 5, "t0": 0}),
    "sliced, jumps": Case("levy-well", 1, 500, "sliced", settings=SHORT),
    "sliced, measurement noise and a window": Case(
        "drifting-brownian", 1, 500, "sliced", model={"measurement_noise": "e", "window": "x1 < 2"}, settings=SHORT
    ),
    "sliced, labels": Case("stationary-ou", 1, 500, "sliced", "labelled", settings=SHORT),
    "sliced, weights": Case(
        "drifting-brownian", 1, 200, "sliced", "weighted", settings={"start": "first", "steps": 300, "batch": 1024}
    ),
    "transport": Case("double-well", 4, 300, model=NETWORK | {"diffusion": "1"}, options={"steps": 30}),
    **{
        f"sinkhorn, {name}": Case("double-well", 1, 200, "sinkhorn", "same", settings=SHORT | {"transition": name})
        for name in ("refined", "gaussian", "fokker-planck")
    },
    "flow": Case("double-well", 1, 400, "flow", model={"drift": "linear", "diffusion": "1"}, settings={"steps": 150}),
    "pairings": Case("circulating-ou", 2, 25, particles="same", shape=FILM | {"gap": 0.02}),
    "pairings, noise that varies": Case("rough-wells", 2, 15, particles="same", shape={"snapshots": 20, "gap": 0.02}),
    "pairings, labels": Case("circulating-ou", 3, 40, particles="labelled", shape=FILM),
    "pairings, a network": Case("circulating-ou", 2, 100, particles="labelled", model=NETWORK, shape=FILM),
    "assignment": Case("circulating-ou", 6, 30, "assignment", "same", shape=FILM),
}
