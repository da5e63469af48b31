"""Writes fixtures: in `tests`, with a release on the path, `python -m released.record KIND`.

The kinds are `results`, `folders`, `second`, `third`, `fourth`, `fifth`, `sixth` and `store`.
The first two ran at commit bac3f4b, and `second` needs docs/examples on the path too.
An archive must never be written again: a new format gets a new one.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import snapsde
from released.cases import CASES, measured

HERE = Path(__file__).parent
REPEATS = 6
"""Data sets, whose scatter is the standard error of a method that gives none."""
STORED = (
    "moments, a potential with full noise",
    "moments, jumps",
    "moments, at rest",
    "moments, a window",
    "moments, weights",
    "moments, replicates",
    "moments, a bound",
    "moments, a network of time, and neural noise",
    "moments, a module",
    "sliced, measurement noise and a window",
    "flow",
    "pairings",
)
BANDS = ("drift_stderr", "growth", "growth_stderr")
STUDY = """
name: small
trial: {problem: double-well, dim: 1, n: 200, drift: cubic}
grid: {method: [moments, sliced], seed: [0]}
budget: quick
figures: [drifts]
"""
BENCHMARK = """
data: .
tables: {wells.csv: {standardize: true, published: {theirs: [0.2, 0.3]}}}
trial: {drift: a*x - x^3, diffusion: s, bounds: "a=0:", leave_out: 0.3}
estimators: [previous]
figures: [benchmark]
"""
LEAVING_THE_OUTBOX = """
import shutil, sys
from snapsde_cli.main import main
from snapsde_dashboards.parcel import Parcel
save = Parcel.save
Parcel.save = lambda self, outbox: (path := save(self, outbox), shutil.copy(path, "runs/small/.outbox"))[0]
main(["sweep", "small.yaml", "out=other", "grid.seed=[1]", "grid.method=[moments]"])
"""


def result(name):
    torch.set_num_threads(1)
    case = CASES[name]
    fits = [(case.fit(data := case.data(seed)), data) for seed in range(REPEATS)]
    (fit, data), each = fits[0], [measured(other, fits[0][1]) for other, _ in fits]
    errors = {key: float(np.std([found[key] for found in each if key in found], ddof=1)) for key in each[0]}
    stderr = {name: error for name, error in fit.stderr.items() if error is not None}
    errors |= {f"param {name}": error for name, error in stderr.items()}
    test, verdict = fit.findings.test, [fit.findings.method.name, fit.converged, sorted(fit.findings.undetermined)]
    print(name, f"{fit.findings.seconds:.1f} s", verdict, flush=True)
    values = {key: [float(f"{each:.6g}") for each in (value, errors[key])] for key, value in each[0].items()}
    return {"verdict": verdict, "values": values, "stderr": stderr, "test": test and [test.chi2, test.dof]}


def described(fit):
    """What a stored fit must go on saying."""
    fit = fit.at_snapshot(-1) if hasattr(fit, "at_snapshot") else fit
    points, last = np.linspace(0.2, 1.4, 3 * len(fit.columns)).reshape(3, -1), fit.findings.times[-1]
    later, predicted = fit.observe(last, 20_000), fit.predict([last], 20_000)[list(fit.columns)]
    return {
        "points": points.tolist(),
        **({name: getattr(fit, name)(points, last).tolist() for name in BANDS} if hasattr(fit, "growth") else {}),
        "drift": fit.drift(points, last).tolist(),
        "diffusion": fit.diffusion(points, last).tolist(),
        "observed": np.nanquantile(later, [0.25, 0.5, 0.75], axis=0).tolist(),
        "predicted": np.nanquantile(predicted, [0.25, 0.5, 0.75], axis=0).tolist(),
    }


def store(fits, root):
    for name, fit in fits.items():
        fit.save(root / "fits" / name, figures=False)
    (root / "described.json").write_text(json.dumps({name: described(fit) for name, fit in fits.items()}))


def second_format(root):
    """What it adds: a weighted initial law, an observation of the user's, and checks that were skipped."""
    from detector import Saturating

    rng = np.random.default_rng(0)
    x, sde = rng.normal([[3], [1.7], [1.2]], 0.3, (3, 500)), snapsde.SDE("k*(1 - x)", "s", observation=Saturating)
    many = snapsde.Snapshots([0, 1], rng.normal([[[1]], [[0.5]]], 1, (2, 300, 6)))
    fits = {
        "weights": snapsde.fit(snapsde.Snapshots([0, 1, 2], x, "x", weights=np.exp(x)), snapsde.SDE("linear")),
        "observation": snapsde.fit(snapsde.Snapshots([0, 0.7, 1.5], 4 * np.tanh(x / 4), "x"), sde),
        "skipped": snapsde.fit(many, snapsde.SDE("linear"), steps=5),
    }
    store(fits, root)
    shutil.make_archive(HERE / "format-2", "xztar", root)


def third_format(root):
    """What it adds: Gaussian processes with their draws and deviations, and growth with sizes and a prior."""
    rng, times = np.random.default_rng(0), [0, 1, 2]
    x, plane = rng.normal([[0.2], [1.2], [1]], 0.3, (3, 400)), rng.normal([[[0]], [[0.6]], [[1]]], 0.4, (3, 300, 2))
    dividing = snapsde.Snapshots(times, x, "x", sizes=[1, 2, 3], growth_prior=x)
    fits = {
        "a prior and sizes": snapsde.fit(dividing),
        "a potential": snapsde.fit(snapsde.Snapshots(times[::2], plane[::2]), snapsde.SDE("gp-potential", "0.2")),
        "a formula for one": snapsde.fit(snapsde.Snapshots(times[:2], plane[:2]), snapsde.SDE("v; gp", "0.2")),
        "a growth formula": snapsde.fit(snapsde.Snapshots(times, plane[..., 0]), snapsde.SDE("0", "s", growth="g*x1")),
    }
    store(fits, root)
    shutil.make_archive(HERE / "format-3", "xztar", root)


def fourth_format(root):
    """What it adds: conditions with their starts and differences, hidden coordinates, counts, domains and pairs."""
    from snapsde.problems import problem

    def fitted(name, **changes):
        return snapsde.fit((truth := problem(name)).observe(200, 0), replace(truth.model, **changes))

    fits = {
        "strains": fitted("genotypes", measurement_noise=0.1),
        "an angle": fitted("rotor", drift="gp", growth="none"),
        "a hidden velocity": fitted("box", drift="v; -v", diffusion="s; 0", hidden="v"),
        "counts": fitted("birth-death", diffusion="diagonal"),
        "pairs": fitted("mean-field", drift="-k*x", pair_potential="gp"),
    }
    store(fits, root)
    doses = problem("doses")
    snapsde.validate(doses.observe(100, 0), doses.model, hold_out="condition").save(root / "validation")
    shutil.make_archive(HERE / "format-4", "xztar", root)


def fifth_format(root):
    """What it adds: profile intervals with their draws, the bootstrap and sparse fits; a comparison; a design."""
    from snapsde.problems import problem

    slow, wells = problem("slow-relaxation"), problem("bistable").observe(300, 0)
    fits = {
        "a profile": snapsde.fit(slow.observe(300, 0), slow.model),
        "a bootstrap": snapsde.fit(wells, snapsde.SDE("a*x - x^3", "s"), bootstrap=5),
        "sparse": snapsde.fit(wells, snapsde.SDE("poly:3", sparse=True)),
    }
    store(fits, root)
    snapsde.compare(wells, ["a*x", "a*x - x^3"]).save(root / "comparison")
    snapsde.design(fits["a profile"], [6]).save(root / "design")
    for page in root.rglob("report.html"):
        page.write_text("")
    shutil.make_archive(HERE / "format-5", "xztar", root)


def sixth_format(root):
    """What it adds: perturbed fits, an embedding, and the genes' shares in the components; a fate map."""
    from snapsde.data.readers import to_table
    from snapsde.problems import problem

    table = to_table(problem("lopsided-switch", 3).observe(150, 0)).eval("UMAP_1 = x1 - x2\nUMAP_2 = x1 + x2")
    cells = snapsde.fit(snapsde.read(table, columns=["x1", "x2", "x3"], pca=2), budget="quick")
    wells = snapsde.fit(problem("bistable").observe(300, 0), snapsde.SDE("a*x - x^3", "s"))
    store({"a gene held": cells.perturb({"x1": 0.5}), "a parameter set": wells.perturb(params={"a": 2})}, root)
    wells.fate_map().save(root / "fates")
    (root / "fates" / "report.html").write_text("")
    shutil.make_archive(HERE / "format-6", "xztar", root)


def second_store(root):
    """What it adds: a table's options, a time left out, an outside estimator and published scores."""
    from snapsde.data.readers import to_table
    from snapsde.problems import problem

    to_table(problem("bistable").observe(40, 0)).to_csv(root / "wells.csv", index=False)
    (root / "small.yaml").write_text(BENCHMARK)
    subprocess.run([sys.executable, "-m", "snapsde_cli", "sweep", "small.yaml"], cwd=root, check=True)
    for drawn in [*root.rglob("*.p[nd][gf]"), *root.rglob("report.html")]:
        drawn.unlink()
    shutil.make_archive(HERE / "store-2", "xztar", root)


def folders(root):
    from snapsde.reading import to_table

    fits = {name: CASES[name].fit(CASES[name].data(0)) for name in STORED}
    data = CASES["moments, coupled noise"].data(0)
    table = to_table(snapsde.Snapshots(data.times, [np.exp(cloud[:300]) for cloud in data.clouds]))
    fits["principal components"] = snapsde.fit(snapsde.read(table, log1p=True, pca=2), snapsde.SDE("linear"))
    store(fits, root)
    snapsde.validate(CASES["moments, weights"].data(0), snapsde.SDE("linear")).save(root / "validation")
    (root / "small.yaml").write_text(STUDY)
    subprocess.run([sys.executable, "-m", "snapsde_cli", "sweep", "small.yaml"], cwd=root, check=True)
    subprocess.run([sys.executable, "-c", LEAVING_THE_OUTBOX], cwd=root, check=True)
    for spare in ("other", "runs/.data"):
        shutil.rmtree(root / spare)
    shutil.make_archive(HERE / "format-1", "xztar", root)


if __name__ == "__main__":
    later = {"second": second_format, "third": third_format, "fourth": fourth_format, "fifth": fifth_format}
    if write := {"folders": folders, "sixth": sixth_format, "store": second_store, **later}.get(sys.argv[1]):
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder))
    else:
        with ProcessPoolExecutor() as pool:
            results = zip(CASES, pool.map(result, CASES), strict=True)
            lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(found)}" for name, found in results)
        (HERE / "results.json").write_text(f"{{\n{lines}\n}}\n")
