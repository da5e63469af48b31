"""Runs trials as Ray Tune trials, and relays what they report to the driver. Import it once Ray is set up."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from ray import tune
from ray.air.execution._internal.actor_manager import RayActorManager
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.tune import registry
from ray.tune.experiment import trial as tune_trial
from ray.tune.progress_reporter import TrialProgressCallback
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from snapsde_cluster.nodes import ClusterError
from snapsde_sweeps.agenda import Agenda
from snapsde_sweeps.resources import Share
from snapsde_sweeps.trial import HELD_OUT, Trial
from snapsde_sweeps.worker import Job, News, Worker

FALSE_STARTS = 3
"""For each place, so many workers in a row may fail to start."""
_task_failed = RayActorManager._actor_task_failed


def _task_failed_safely(manager: RayActorManager, tracked_actor_task: Any, exception: Exception) -> None:
    """Tune knows two kinds of error, and any other ends all its trials: as when Ray kills one to free memory."""
    if isinstance(exception, RayError) and not isinstance(exception, RayActorError | RayTaskError):
        exception = RayActorError(error_msg=f"{type(exception).__name__}: {str(exception).splitlines()[0]}")
    _task_failed(manager, tracked_actor_task, exception)


RayActorManager._actor_task_failed = _task_failed_safely  # type: ignore[method-assign, assignment]


class Listener(Protocol):
    def started(self, trial: Trial) -> None: ...
    def heard(self, trial: Trial, news: News, ended: bool) -> None: ...
    def lost(self, trial: Trial, error: str) -> None: ...
    def tick(self) -> None: ...


def execute(
    agenda: Agenda, job: Job, share: Callable[[Trial], Share], slots: int, scratch: Path, listener: Listener
) -> None:
    """`slots` is how many trials can run at once."""

    def request(config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory([share(config["trial"]).bundle])

    relay = _Relay(listener, FALSE_STARTS * slots)
    # Tune would fetch the worker's class and unpickle it twice for each trial, which takes longer than all the rest.
    vars(tune_trial).update(get_trainable_cls=cache(registry.get_trainable_cls), validate_trainable=lambda name: None)
    tune.Tuner(
        tune.with_resources(tune.with_parameters(Worker, job=job), request),
        tune_config=tune.TuneConfig(
            search_alg=_Source(agenda),
            scheduler=_Scheduler(agenda, slots),
            num_samples=-1,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="sweep",
            storage_path=str(scratch),
            verbose=0,
            callbacks=[relay, _Silent()],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    ).fit()
    if relay.error:
        raise relay.error


class _Unsaved:
    """Tune pickles its parts for a restore that is never used, and ours hold threads and connections."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return object, ()


class _Source(_Unsaved, Searcher):
    def __init__(self, agenda: Agenda) -> None:
        super().__init__()
        self.agenda = agenda

    def suggest(self, trial_id: str) -> Any:
        if trial := self.agenda.take():
            return {"trial": trial}
        return Searcher.FINISHED if self.agenda.spent else None

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        """The agenda hears from the listener."""

    def save(self, checkpoint_path: str) -> None:
        """The store is the record."""


class _Scheduler(_Unsaved, FIFOScheduler):
    """Tune's own ASHA cannot take up the rungs of an earlier sweep, so the agenda's decide."""

    def __init__(self, agenda: Agenda, slots: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rungs, self.slots = agenda.rungs, slots

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        news: News = result["news"]
        if news.ninths and news.outcome:
            promoted = self.rungs.promotes(trial.config["trial"], news.ninths, news.outcome.scores[HELD_OUT])
            return self.CONTINUE if promoted else self.STOP
        return self.CONTINUE

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        """The next that is not about to have a worker. Tune gives it any idle one, and ends the one it was to have."""
        _forget_ended(tune_controller)
        live = sorted(tune_controller.get_live_trials(), key=lambda trial: int(trial.experiment_tag.partition("_")[0]))
        waiting = [trial for trial in live if trial.status == "PENDING"]
        starting = self.slots - 1 - sum(trial.status == "RUNNING" for trial in live)
        return waiting[min(max(starting, 0), len(waiting) - 1)] if waiting else None


def _forget_ended(controller: Any) -> None:
    """Tune keeps every trial, looks through them all at each step, and saves them all at the end."""
    for ended in (controller._stopped_trials, controller._failed_trials):
        for trial in [trial for trial in ended if trial not in controller._trial_to_actor and len(ended) > 1]:
            for kept in (ended, controller._trials_to_cache, controller._live_trials):
                kept.discard(trial)
            controller._trials.remove(trial)


class _Silent(TrialProgressCallback):
    """In place of Tune's own, which keeps every trial that it has heard of."""

    def on_trial_result(self, *arguments: Any, **info: Any) -> None:
        pass

    on_trial_complete = on_trial_error = on_trial_result


class _Relay(_Unsaved, tune.Callback):
    """Tune would blame a trial for the listener's error, such as a full disk. So that ends the sweep between steps."""

    def __init__(self, listener: Listener, patience: int) -> None:
        self.listener, self.patience, self.false_starts = listener, patience, 0
        self.error: Exception | None = None
        self.begun: set[str] = set()

    def _tell(self, method: Callable[..., None], trial: Any, *details: Any) -> None:
        try:
            method(trial.config["trial"], *details)
        except Exception as error:
            self.error = self.error or error

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        if self.error:
            raise self.error
        self.listener.tick()

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self.begun.add(trial.trial_id)
        self.false_starts = 0
        self._tell(self.listener.started, trial)

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        self._tell(self.listener.heard, trial, result.pop("news"), result["done"])

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        error = Path(trial.error_file).read_text().rpartition("Failure # ")[2].partition("\n")[2]
        self.false_starts += trial.trial_id not in self.begun
        if self.false_starts > self.patience:
            self.error = ClusterError(f"No worker can start. Is this snapsde on every node? Ray says:\n{error}")
        self._tell(self.listener.lost, trial, error)
