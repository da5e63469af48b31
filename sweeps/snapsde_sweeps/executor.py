"""Runs trials as Ray Tune trials, and relays what they report to the driver. Import it once Ray is set up."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from ray import tune
from ray.air.execution._internal.actor_manager import RayActorManager
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler
from ray.tune.search import Searcher

from snapsde_cluster.nodes import ClusterError
from snapsde_dashboards.records import DATA
from snapsde_sweeps.agenda import Agenda
from snapsde_sweeps.resources import Share
from snapsde_sweeps.trial import HELD_OUT, Trial
from snapsde_sweeps.worker import Job, News, Worker

RETRIES = 3
"""Of a trial whose worker or node dies. Each goes on from its checkpoint."""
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
    def lost(self, trial: Trial) -> None: ...
    def tick(self) -> None: ...


def execute(
    agenda: Agenda, job: Job, share: Callable[[Trial], Share], slots: int, scratch: Path, listener: Listener
) -> None:
    """`slots` is how many trials can run at once."""

    def request(config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory([share(config["trial"]).bundle])

    relay = _Relay(listener)
    tune.Tuner(
        tune.with_resources(tune.with_parameters(Worker, job=job), request),
        tune_config=tune.TuneConfig(
            search_alg=_Source(agenda),
            scheduler=_Halving(slots),
            num_samples=-1,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="sweep",
            storage_path=str(scratch),
            verbose=0,
            callbacks=[relay],
            failure_config=tune.FailureConfig(max_failures=RETRIES),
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


class _Halving(_Unsaved, FIFOScheduler):
    """Tune's ASHA, in which a trial competes only with those on the same data."""

    def __init__(self, slots: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.slots = slots
        self.contests: dict[tuple[object, ...], ASHAScheduler] = {}

    def _contest(self, trial: Any) -> ASHAScheduler:
        if (data := tuple(map(trial.config["trial"].config.get, (*DATA, "seed")))) not in self.contests:
            self.contests[data] = ASHAScheduler("ninths", HELD_OUT, "min", max_t=9, reduction_factor=3)
        return self.contests[data]

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        if trial.config["trial"].stop:
            self._contest(trial).on_trial_add(tune_controller, trial)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        return (
            self._contest(trial).on_trial_result(tune_controller, trial, result) if "ninths" in result else "CONTINUE"
        )

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        """The next that is not about to have a worker. Tune gives it any idle one, and ends the one it was to have."""
        live = sorted(tune_controller.get_live_trials(), key=lambda trial: int(trial.experiment_tag.partition("_")[0]))
        waiting = [trial for trial in live if trial.status == "PENDING"]
        starting = self.slots - 1 - sum(trial.status == "RUNNING" for trial in live)
        return waiting[min(max(starting, 0), len(waiting) - 1)] if waiting else None


class _Relay(_Unsaved, tune.Callback):
    """Tune would blame a trial for the listener's error, such as a full disk. So that ends the sweep between steps."""

    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.error: Exception | None = None
        self.begun = False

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
        self.begun = True
        self._tell(self.listener.started, trial)

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        self._tell(self.listener.heard, trial, result.pop("news"), result["done"])

    def on_trial_recover(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._tell(self.listener.lost, trial)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        error = Path(trial.error_file).read_text().rpartition("Failure # ")[2].partition("\n")[2]
        if not self.begun:  # Every other trial would fail as slowly.
            self.error = ClusterError(f"No worker can start. Is this snapsde on every node? Ray says:\n{error}")
        why = "ran out of memory. Raise resources.memory" if "OutOfMemoryError" in error else None
        cause = (
            f"WorkerError: Its worker {why or 'died, perhaps for lack of memory'}. It was tried {RETRIES + 1} times."
        )
        self._tell(self.listener.heard, trial, News(failure=f"{error}\n{cause}"), True)
