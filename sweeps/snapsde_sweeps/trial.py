"""A trial: a plain function from a frozen config to scores. It knows nothing of Ray or MLflow."""

import hashlib
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import snapsde
from snapsde.problems import problem
from snapsde.problems.scores import pooled, scores
from snapsde_sweeps.cache import cached

CURVE_SCORES = ("drift_rel_ise", "drift_rel_mse_data", "diffusion_mse")


@dataclass(frozen=True)
class Trial:
    """Everything that decides a trial's numbers. The data depend on `problem`, `dim`, `n` and `seed` alone."""

    problem: str
    dim: int
    n: int
    drift: str
    diffusion: str
    seed: int
    budget: str
    device: str
    method: snapsde.Method

    @cached_property
    def config(self) -> dict[str, object]:
        """Every field, with the method's settings spelled out."""
        own = asdict(self)
        settings = own.pop("method")
        return {**own, "method": settings.pop("name"), **settings}

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(json.dumps(self.config, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def cost(self) -> float:
        """Rough seconds on one core. It orders the trials, and the time remaining rescales it by those that finish."""
        method, points = self.method, self.n * self.dim
        if method.optimiser == "gauss-newton":
            return self.dim**2 / 2 + 6e-7 * points * method.paths
        network = 2e-3 * method.depth * method.width * (1 + method.width / 64) * (self.drift == "neural")
        sorting = 0.12 * method.projections * (method.loss == "sliced")
        per_point = 0.8 / (method.step or 0.1) * (0.5 + 7.5 * network) + sorting
        return 1e-6 * (points + method.steps * (2000 + method.batch * per_point))


@dataclass(frozen=True)
class Point:
    """The convergence curves at one step."""

    step: int
    steps: int
    timestamp: float
    values: dict[str, float]


@dataclass(frozen=True)
class Outcome:
    """`files` are the fit's folder, so that the model reaches the driver without a shared disk."""

    scores: dict[str, float]
    converged: bool
    seconds: float
    files: dict[str, bytes]


def run(trial: Trial, cache: Path | None = None, report: Callable[[Point], None] = lambda point: None) -> Outcome:
    """Makes the data, or finds them in the folder `cache`, then fits and scores. Only the scoring sees the truth."""
    truth, sde = problem(trial.problem, trial.dim), snapsde.SDE(trial.drift, trial.diffusion)
    name = f"{trial.problem}-{trial.dim}d-n{trial.n}-seed{trial.seed}-v{snapsde.__version__}"
    data = (
        cached(cache, name, lambda: truth.observe(trial.n, trial.seed)) if cache else truth.observe(trial.n, trial.seed)
    )
    points, true = pooled(data), truth.parameters(sde)

    def progress(state: snapsde.Progress) -> None:
        errors, values = scores(state.equation, truth, points[::10]), state.equation.values
        curves = {"loss": state.loss, **{f"curve/{score}": errors[score] for score in CURVE_SCORES}}
        curves |= {f"param/{name}": value for name, value in values.items()}
        curves |= {f"error/{name}": abs(values[name] - value) for name, value in true.items()}
        report(Point(state.step, state.steps, time.time(), curves))

    t0 = truth.t0 if trial.method.start == "learned" else None
    fit = snapsde.fit(
        data,
        sde,
        method=trial.method,
        budget=trial.budget,
        seed=trial.seed,
        device=trial.device,
        t0=t0,
        progress=progress,
    )
    final = scores(fit, truth, points) | ({} if fit.p_value is None else {"p_value": fit.p_value})
    with tempfile.TemporaryDirectory() as folder:
        fit.save(folder)
        return Outcome(
            final,
            fit.converged,
            fit.findings.seconds,
            {path.name: path.read_bytes() for path in Path(folder).iterdir()},
        )
