"""Checks every method and noise on CUDA against the CPU, then prints timings as JSON. It needs only the core."""

import json
import os
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

import snapsde
import timing
from snapsde import SDE
from snapsde.data import series
from snapsde.estimators.method import LIKELIHOODS, LOSSES
from snapsde.estimators.presets import PUBLISHED_STEPS
from snapsde.objectives import regression
from snapsde.optimize import adam
from snapsde.problems import problem
from snapsde.simulation import paths

# Each case is a problem, the changes to its model, the method and the kind of particles.
ADAM = {
    **{name: ("double-well", {}, name, "fresh") for name in LOSSES},
    "neural drift": ("double-well", {"drift": "neural"}, "moments", "fresh"),
    "neural time and noise": ("double-well", {"drift": "neural-time", "diffusion": "neural"}, "sliced", "fresh"),
    "a user's module": ("double-well", {"drift": "module"}, "sliced", "fresh"),
    "jumps by Adam": ("levy-well", {}, "sliced", "fresh"),
    "a mask": ("truncated-potential", {}, "sliced", "same"),
    "a noisy neural potential": ("noisy-potential", {"drift": "neural-potential"}, "moments", "same"),
    "a neural potential in a window": ("truncated-potential", {"drift": "neural-potential"}, "moments", "same"),
    "pairs by Adam": ("stationary-ou", {}, "sliced", "labelled"),
    "weighted rows by Adam": ("double-well", {"drift": "neural"}, "moments", "weighted"),
    "flow": ("double-well", {"diffusion": "1"}, "flow", "fresh"),
    "carried snapshots": ("stationary-ou", {}, "sinkhorn", "same"),
    "published sliced": ("coupled-wells", {}, "sliced", "same"),
    "published wgan": ("double-well", {}, "wgan", "same"),
}
GAUSS_NEWTON = {
    "moments": ("double-well", {}, "moments", "fresh"),
    "coupled noise": ("coupled-wells", {}, "moments", "same"),
    "noise that varies": ("double-well", {"diffusion": "s + r*x1^2; u"}, "moments", "fresh"),
    "jumps": ("levy-well", {}, "moments", "fresh"),
    "measurement noise": ("noisy-potential", {}, "moments", "same"),
    "a window": ("truncated-potential", {}, "moments", "same"),
    "pairs": ("stationary-ou", {}, "moments", "labelled"),
    "weighted rows": ("double-well", {}, "moments", "weighted"),
    "a Gaussian process": ("dividing", {}, "moments", "weighted"),
    "a noisy Gaussian potential": ("wells", {"drift": "gp-potential", "measurement_noise": 0.05}, "moments", "fresh"),
    "a growth rate": ("dividing", {"drift": "linear", "growth": "g*x1"}, "moments", "fresh"),
    "conditions": ("genotypes", {}, "moments", "fresh"),
    "a Gaussian process of the dose": ("doses", {"drift": "gp", "growth": "none"}, "moments", "fresh"),
    "a hidden coordinate": ("box", {"drift": "v; w*v", "diffusion": "s; 0", "hidden": "v=0.1"}, "moments", "fresh"),
    "counts": ("birth-death", {"diffusion": "reactions"}, "moments", "fresh"),
    "a Gaussian process of an angle": ("rotor", {"drift": "gp", "growth": "none"}, "moments", "fresh"),
    "a pair potential": ("mean-field", {"drift": "-k*x", "pair_potential": "c*r^2/2"}, "moments", "fresh"),
    "a profile": ("slow-relaxation", {}, "moments", "fresh"),
    "sparse terms": ("spiral", {"drift": "linear", "sparse": True}, "moments", "fresh"),
    "a backward pass": ("van-der-pol", {"drift": "poly:3", "growth": "none"}, "moments", "fresh"),
    "an affine drift": ("gene-ring", {"drift": "linear", "growth": "none"}, "moments", "fresh"),
    "large snapshots": ("double-well", {}, "moments", "fresh"),
}
STEPS = 100
TOLERANCE = 0.05
"""Of the distance that the parameters travel. Adam magnifies rounding errors wherever a gradient is small."""


class CPUNoise(TorchFunctionMode):
    """Gives a GPU the random numbers that the CPU would draw."""

    def __init__(self) -> None:
        super().__init__()
        self.twins: dict[torch.Generator, torch.Generator] = {}

    def __torch_function__(self, function, types, arguments=(), options=None):
        rng = (options or {}).get("generator")
        if rng is None or rng.device.type == "cpu":
            return function(*arguments, **(options or {}))
        twin = self.twins.setdefault(rng, torch.Generator().manual_seed(rng.initial_seed()))
        return function(*arguments, **options | {"generator": twin, "device": "cpu"}).to(rng.device)


def unreplayed():
    return patch.object(adam, "repeated", lambda step, rng, on_device: iter(step, None))


def prepare(case: tuple, n: int) -> tuple[snapsde.Snapshots, SDE, str, bool]:
    name, changes, method, particles = case
    truth = problem(name)
    data = truth.observe(n, 0, particles in ("same", "labelled"))
    sde = replace(truth.model, **changes)
    if sde.drift == "module":
        sde = replace(sde, drift=torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)))
    weights = [*np.random.default_rng(0).uniform(0.2, 1, (len(data.times), n))] if particles == "weighted" else None
    conditions = [*map(data.conditions.covariates, data.conditions.members)]
    data = snapsde.Snapshots(
        data.times, data.clouds, data.columns, particles == "labelled", weights=weights, conditions=conditions
    )
    return data, sde, method, particles == "same"


def check_adam(name: str, device: str) -> dict[str, float]:
    """On the same random numbers, plain steps on the GPU follow the CPU's, and compiled, replayed ones follow those."""
    (data, sde, method, same), published = prepare(ADAM[name], 2000), name.startswith("published")
    settings = snapsde.preset(method, sde.parametric, "paper" if published else "quick")
    settings = settings.suited(sde, name == "carried snapshots", data.labelled, unseen_start=False)
    settings = replace(settings, steps=STEPS, batch=128, projections=8, step=0.01 if published else 0.05)
    settings = replace(settings, learning_rate=1e-3, critic_rate=1e-4, polish=0)  # Its noise depends on the device.

    def travel(where: str, *contexts) -> torch.Tensor:
        trail = []
        with ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context)
            fit = snapsde.fit(data, sde, method=settings, device=where, same_particles=same, progress=trail.append)
        assert np.isfinite(fit.observe(data.times[1], 100)).any()
        return fit.theta - trail[0].equation.theta.cpu()

    def gap(a: torch.Tensor, b: torch.Tensor) -> float:
        return float((a - b).norm() / b.norm())

    fuse = patch.object(regression, "FUSE_ABOVE", 0 if published else np.inf)
    uncompiled = patch.object(paths, "compiled", lambda steps, cpu: steps)
    return {
        "against the CPU": gap(travel(device, unreplayed(), CPUNoise()), travel("cpu")) / TOLERANCE,
        "replayed": gap(travel(device, fuse), travel(device, unreplayed(), fuse, uncompiled)) / TOLERANCE,
    }


def check_gauss_newton(name: str, device: str) -> dict[str, float]:
    """The two devices simulate on different noise, which moves an estimate by a third of its standard error."""
    data, sde, _, same = prepare(GAUSS_NEWTON[name], 2 * series.LARGE if "large" in name else 10_000)
    cpu, gpu = (
        snapsde.fit(data, sde, method="moments", device=where, same_particles=same) for where in ("cpu", device)
    )
    assert gpu.converged and not gpu.findings.undetermined, gpu.summary()
    first, second = (problem(GAUSS_NEWTON[name][0]).relabel(fit.params) for fit in (cpu, gpu))
    errors = np.array([sorted(fit.stderr.values()) for fit in (cpu, gpu)])
    return {
        "estimates": max(abs(first[key] - second[key]) for key in first) / errors.max(),
        "error bars": np.abs(np.log(errors[0] / errors[1])).max() / 0.25,
    }


def check_likelihood(name: str, device: str) -> dict[str, float]:
    """It runs on the CPU whichever device is asked for, so nothing may differ."""
    data, sde, _, _ = prepare(("stationary-ou", {}, name, "same"), 30)
    cpu, gpu = (snapsde.fit(data, sde, method=name, device=where, same_particles=True) for where in ("cpu", device))
    return {"estimates": float((cpu.theta - gpu.theta).abs().max()) / 1e-9}


def check_uses(name: str, device: str) -> dict[str, float]:
    """What fits many times, or asks a fit a question."""
    data, sde, _, _ = prepare(("bistable", {}, "moments", "fresh"), 10_000)
    uses = {
        "validate": lambda **on: [snapsde.validate(data, sde, **on).mean_w1],
        "compare": lambda **on: [own.weight for own in snapsde.compare(data, ["linear", "cubic"], **on).models],
        "a bootstrap": lambda **on: [*snapsde.fit(data, sde, bootstrap=10, **on).stderr.values()],
        "fates": lambda **on: snapsde.fit(data, **on).fates(data.clouds[0][:50], 0, 2).mean().tolist(),
    }
    cpu, gpu = (np.array(uses[name](device=where)) for where in ("cpu", device))
    return {"answers": float(abs(cpu - gpu).max()) / TOLERANCE}


def check_checkpoint(name: str, device: str) -> dict[str, float]:
    """A fit that goes on from its last checkpoint, which is kept on the CPU, ends where it would have."""
    data, sde, _, _ = prepare(("bistable", {"drift": "gp"} if "process" in name else {}, "moments", "fresh"), 2000)
    saved: dict[str, torch.Tensor] = {}
    keeper = SimpleNamespace(
        load=saved.copy, due=lambda: True, save=lambda state: saved.update({k: x.cpu() for k, x in state.items()})
    )
    first, again = (snapsde.fit(data, sde, device=device, checkpoint=keeper).drift(data.clouds[1]) for _ in range(2))
    return {"drifts": float(abs(first - again).mean()) / TOLERANCE}


CHECKS = {
    **dict.fromkeys(reversed(ADAM), check_adam),
    **dict.fromkeys(GAUSS_NEWTON, check_gauss_newton),
    **dict.fromkeys(LIKELIHOODS, check_likelihood),
    **dict.fromkeys(("validate", "compare", "a bootstrap", "fates"), check_uses),
    **dict.fromkeys(("a formula's checkpoint", "a Gaussian process's checkpoint"), check_checkpoint),
}


def check(name: str, device: str = "cuda") -> bool:
    """Each difference is a share of what is allowed."""
    torch.set_num_threads(1)
    began = time.perf_counter()
    try:
        shares = CHECKS[name](name, device)
    except Exception:
        print(f"FAILED {name}:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
        return False
    passed = all(share <= 1 for share in shares.values())
    detail = ", ".join(f"{part} {share:.2g}" for part, share in shares.items())
    print(
        f"{'ok' if passed else 'FAILED'} {name} ({time.perf_counter() - began:.0f} s): {detail}",
        file=sys.stderr,
        flush=True,
    )
    return passed


def timings(device: str = "cuda") -> dict[str, object]:
    """As in `make bench`. The plain recipe runs on the same card."""

    def summary(each: timing.Timing) -> dict[str, float]:
        found = {"seconds": each.median, "spread": each.spread, "setup_seconds": each.setup, "bytes": each.memory}
        return {name: float(f"{value:.3g}") for name, value in (found | each.notes).items()}

    found, measured = {}, partial(timing.measured, min(torch.get_num_threads(), 4))
    for method, dim in (("sliced", 2), ("wgan", 20)):
        ours, plain = (
            measured(timing.step, who, method, "cubic", dim, "double-well", device) for who in ("snapsde", "plain")
        )
        found[f"{method} step in {dim}D"] = {
            "snapsde": summary(ours),
            "plain": summary(plain),
            "ratio": round(plain.median / ours.median, 1),
            "minutes_a_trial": round((ours.setup + PUBLISHED_STEPS * ours.median) / 60, 1),
        }
    for name, dim, n, same in (("double-well", 2, 10**7, False), ("coupled-wells", 20, 10**5, True)):
        found[f"moments on {name} in {dim}D, N = {n:,}"] = summary(
            measured(timing.moments, name, dim, n, same, 2, device)
        )
    found["no options on gene-ring in 50D, 1,000,000 cells"] = summary(
        measured(timing.default, "gene-ring", 50, 10**6 // 6, device)
    )
    return found


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} finds no GPU here, so there is nothing to check.")
    with ProcessPoolExecutor(min(12, os.cpu_count() or 1), get_context("spawn")) as pool:
        passed = list(pool.map(check, CHECKS))
    print(json.dumps({"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, **timings()}, indent=2))
    sys.exit(None if all(passed) else f"{passed.count(False)} of {len(passed)} checks failed.")


if __name__ == "__main__":
    main()
