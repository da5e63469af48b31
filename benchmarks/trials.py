"""Runs studies' trials in plain processes, for a GPU host that has neither Ray nor MLflow.

Each trial leaves a folder in OUT/NAME, and is not run again. With matplotlib, --draw then writes the usual report.
"""

import argparse
import json
import shlex
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from snapsde_sweeps.study import Study, load
from snapsde_sweeps.trial import Bench, Trial
from snapsde_sweeps.work import run

SCORES = "scores.json"


def work(study: Study, trial: Trial) -> bool:
    torch.set_num_threads(1)
    try:
        outcome = run(trial, Bench(study.out / ".data"))
    except Exception:
        print(f"{study.name}, {study.label(trial)}: FAILED\n{traceback.format_exc()}", flush=True)
        return False
    scores = {**outcome.scores, "converged": outcome.converged, "seconds": outcome.seconds}
    for name, content in {**outcome.files, SCORES: json.dumps(scores).encode()}.items():
        (path := study.folder / trial.key / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    shown = ", ".join(f"{name} {scores[name]:.3g}" for name in (*study.scores, "seconds") if name in scores)
    print(f"{study.name}, {study.label(trial)}: {shown}" + ", not converged" * (not outcome.converged), flush=True)
    return True


def draw(study: Study) -> None:
    from snapsde_dashboards import publishing, results
    from snapsde_dashboards.records import Record
    from snapsde_sweeps.agenda import Agenda

    plan, ended = Agenda(study, {}).plan(), {path.parent.name: path for path in study.folder.glob(f"*/{SCORES}")}
    records = {key: Record("finished", "", json.loads(path.read_bytes()), run=key) for key, path in ended.items()}
    files = publishing.files(plan, records, lambda key, name: str(study.folder / key / name))
    for name, content in (files | {publishing.TABLE: results.csv(plan.table(records))}).items():
        results.write(study.folder / name, content)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", help="each a name and its overrides, as in 'dim-scaling trial.dim=10'")
    parser.add_argument("--workers", type=int, default=1, help="they share the GPU, and so each other's seconds")
    parser.add_argument("--out", type=Path, default=Path("runs"))
    parser.add_argument("--draw", action="store_true", help="run nothing, and report on what has finished")
    options = parser.parse_args()
    studies = [load(name, [*rest, f"out={options.out}"]) for name, *rest in map(shlex.split, options.studies)]
    if options.draw:
        for study in studies:
            draw(study)
        return
    missing = [(s, trial) for s in studies for trial in s.trials if not (s.folder / trial.key / SCORES).exists()]
    with ProcessPoolExecutor(options.workers, get_context("spawn")) as pool:
        finished = [pool.submit(work, *job) for job in missing]
    raise SystemExit(not all(future.result() for future in finished))


if __name__ == "__main__":
    main()
