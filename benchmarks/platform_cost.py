"""What a sweep costs beyond its trials: beside plain Ray Tune with its own MLflow callback, and against workers."""

import argparse
import io
import resource
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path

from rich.console import Console

import snapsde_dashboards.tracking  # noqa: F401 (it silences MLflow)
from snapsde_cluster.session import connect
from snapsde_sweeps.curves import Point
from snapsde_sweeps.study import load
from snapsde_sweeps.trial import Bench, Outcome, Trial

CURVE = 200
WAIT = 2.0
STUDY = """
name: cost
grid: {{dim: [2, 5], n: [1e3, 1e4], seed: {seeds}}}
out: {out}
"""


def ours(out: Path, count: int, points: int = 0, wait: float = 0, workers: int | None = None) -> float:
    """Seconds for a whole sweep, from reading its study to its last figure."""
    from snapsde_sweeps.sweep import run

    def idle(trial: Trial, bench: Bench) -> Outcome:
        for step in range(1, points + 1):
            bench.report(Point(step, points, time.time(), {"loss": 1 / step}))
        time.sleep(wait)
        return Outcome(
            {"drift_rel_ise": (1 + trial.seed % 3) * trial.dim / trial.n, "diffusion_mse": 1 / trial.n},
            True,
            0.01 + wait,
            {"curves.csv": b""},
        )

    out.mkdir()
    (out / "cost.yaml").write_text(STUDY.format(seeds=list(range(count // 4)), out=out))
    began, study = time.perf_counter(), load(str(out / "cost.yaml"), [f"workers={workers}"] * bool(workers))
    if (run(study, Console(file=io.StringIO()), idle).status != "finished").any():
        raise SystemExit(f"A trial failed. See snapsde status --out {out}")
    return time.perf_counter() - began


def plain(out: Path, count: int) -> float:
    """The same curves, as Ray's documentation logs them, with workers reused."""
    out.mkdir()
    began = time.perf_counter()
    with connect() as session:
        from mlflow import MlflowClient
        from ray import tune
        from ray.air.integrations.mlflow import MLflowLoggerCallback

        def curve(config: dict[str, int]) -> None:
            for step in range(1, CURVE + 1):
                tune.report({"loss": 1 / step})

        MlflowClient(uri := f"sqlite:///{out}/mlflow.db").create_experiment("cost", (out / "artifacts").as_uri())
        callbacks = [MLflowLoggerCallback(uri, experiment_name="cost")]
        results = tune.Tuner(
            curve,
            param_space={"seed": tune.grid_search(list(range(count)))},
            tune_config=tune.TuneConfig(reuse_actors=True),
            run_config=tune.RunConfig(storage_path=str(session.scratch), verbose=0, callbacks=callbacks),
        ).fit()
        if results.errors:
            raise results.errors[0]
    return time.perf_counter() - began


def apart(measure: Callable[..., float], *arguments: object, **options: object) -> float:
    """In a new process, which has its own Ray."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measure, *arguments, **options).result()


def command(*arguments: object, status: int = 0) -> float:
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "snapsde_cli", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode != status:
        raise SystemExit(done.stderr)
    return time.perf_counter() - began


def trivial(out: Path, count: int) -> float:
    arrivals: list[float] = []

    def watch() -> None:
        """When each further tenth of the results is in the store."""
        while len(arrivals) < 10:
            time.sleep(0.25)
            with suppress(sqlite3.Error), closing(sqlite3.connect(f"file:{out}/mlflow.db?mode=ro", uri=True)) as store:
                (ended,) = store.execute("SELECT count(*) FROM runs WHERE status = 'FINISHED'").fetchone()
                arrivals.extend([time.perf_counter()] * (10 * ended // count - len(arrivals)))

    threading.Thread(target=watch, daemon=True).start()
    began, seconds, peak = (
        time.perf_counter(),
        ours(out, count),
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    )
    tenths = " ".join(f"{(b - a) / (count / 10):.3f}" for a, b in pairwise([began, *arrivals]))
    print(
        f"{count:,} trivial trials: {seconds:.0f} s, or {seconds / count:.3f} s each. The driver's peak: {peak:.2f} GB"
    )
    print(f"Seconds a trial, in each tenth of them, with start-up in the first: {tenths}", flush=True)
    return seconds


def overhead(root: Path, count: int = 10_000) -> None:
    apart(trivial, out := root / "trivial", count)
    print(f"The same sweep again: {command('sweep', out / 'cost.yaml'):.1f} s")
    print(f"status: {command('status', '--out', out):.1f} s; report: {command('report', 'cost', '--out', out):.1f} s")
    axes = (f"grid.{axis}={[*range(100, 100 + size)]}" for axis, size in {"seed": 1000, "n": 100, "steps": 50}.items())
    print(f"A grid of 10⁷ trials is refused in {command('sweep', out / 'cost.yaml', *axes, status=2):.1f} s")


def curves(root: Path, count: int = 24) -> None:
    own, theirs = apart(ours, root / "ours", count, CURVE), apart(plain, root / "plain", count)
    print(
        f"{count} curves of {CURVE} points: {own:.1f} s, and {theirs:.1f} s by plain Tune, or {theirs / own:.1f} times"
    )


def scaling(root: Path, each: int = 60) -> None:
    """Every worker gets `each` trials. Start-up counts, though 16 workers share this machine's cores for it."""
    one, many = (count * each / apart(ours, root / f"w{count}", count * each, 0, WAIT, count) for count in (1, 16))
    print(f"Trials that wait {WAIT:g} s: {one:.2f} a second on 1 worker, {many:.2f} on 16, or {many / one:.1f} times")


def main() -> None:
    parts = {part.__name__: part for part in (overhead, curves, scaling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(parts))
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        for name in [only] if only else parts:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
