"""Runs trials as Ray Tune trials, and relays what they report to the driver. Import it once Ray is set up."""

import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import ray
import torch
from ray import tune

from snapsde import InputError
from snapsde_sweeps.trial import Outcome, Point, Trial, run

REPORT_SECONDS = 2.0
"""A report blocks its worker until the driver takes it, so points travel in batches."""


class Listener(Protocol):
    def started(self, trial: Trial) -> None: ...
    def advanced(self, trial: Trial, points: Sequence[Point]) -> None: ...
    def finished(self, trial: Trial, outcome: Outcome) -> None: ...
    def failed(self, trial: Trial, cause: str) -> None: ...


def execute(trials: Sequence[Trial], cache: Path, scratch: Path, listener: Listener) -> None:
    """Runs `trials` in order, each on one core and, if there are GPUs and it may use them, on one GPU."""
    gpus = ray.cluster_resources().get("GPU", 0)
    if not gpus and any(trial.device == "cuda" for trial in trials):
        raise InputError("The study asks for device=cuda, and Ray finds no GPU here. Use auto or cpu.")

    def share(config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory([{"CPU": 1, "GPU": int(gpus > 0 and config["trial"].device != "cpu")}])

    tune.Tuner(
        tune.with_resources(_work, share),
        param_space={"trial": tune.grid_search(list(trials)), "cache": str(cache)},
        tune_config=tune.TuneConfig(reuse_actors=True, trial_dirname_creator=lambda trial: trial.trial_id),
        run_config=tune.RunConfig(name="sweep", storage_path=str(scratch), verbose=0, callbacks=[_Relay(listener)]),
    ).fit()


def _work(config: dict[str, Any]) -> None:
    torch.set_num_threads(1)
    points: list[Point] = []
    sent = time.monotonic()

    def send(outcome: Outcome | None = None, failure: str = "") -> None:
        nonlocal sent
        tune.report({"points": tuple(points), "outcome": outcome, "failure": failure})
        points.clear()
        sent = time.monotonic()

    def keep(point: Point) -> None:
        points.append(point)
        if time.monotonic() - sent > REPORT_SECONDS:
            send()

    try:
        outcome = run(config["trial"], Path(config["cache"]), keep)
    except Exception:  # Raised, it would cost the worker, and Tune would not hand the cause to its callbacks.
        send(failure=traceback.format_exc())
    else:
        send(outcome)


class _Relay(tune.Callback):
    def __init__(self, listener: Listener) -> None:
        self.listener = listener

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Tune pickles its callbacks for a restore that is never used, and a listener holds connections."""
        return tune.Callback, ()

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self.listener.started(trial.config["trial"])

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        self.listener.advanced(trial.config["trial"], result["points"])
        if outcome := result.pop("outcome"):
            self.listener.finished(trial.config["trial"], outcome)
        elif result["failure"]:
            self.listener.failed(trial.config["trial"], result["failure"])

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self.listener.failed(trial.config["trial"], "The worker died, perhaps for lack of memory.")
