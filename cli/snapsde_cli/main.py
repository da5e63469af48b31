"""The commands for one fit, and every command's exit status."""

import shlex
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from snapsde_cli import cluster, studies
from snapsde_cluster.nodes import ClusterError

FAILED, BAD_INPUT, NO_ANSWER = 1, 2, 3

app = typer.Typer(
    help="Learn a stochastic differential equation from snapshots of a population.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(studies.app)
app.add_typer(cluster.app, name="cluster")


@app.command()
def fit(
    data: Annotated[Path, typer.Argument(help="A table with one row for each particle and time.")],
    drift: Annotated[
        str,
        typer.Option(
            help="Formulas split by ';', linear, cubic, poly:K, potential:FORMULA, neural, "
            "neural-time or neural-potential."
        ),
    ] = "neural",
    diffusion: Annotated[
        str, typer.Option(help="Formulas split by ';', a matrix of them, scalar, diagonal, bidiagonal, full or neural.")
    ] = "diagonal",
    time: Annotated[str, typer.Option(help="The column of times.")] = "time",
    columns: Annotated[str | None, typer.Option(help="The coordinates, as A,B. By default, all other columns.")] = None,
    method: Annotated[
        str,
        typer.Option(
            help="auto, moments, pairings, assignment, flow, sliced, wgan, wgan-conditional, mmd, sinkhorn or "
            "wasserstein."
        ),
    ] = "auto",
    same_particles: Annotated[
        bool, typer.Option("--same-particles", help="Every snapshot shows the same particles, unlabelled.")
    ] = False,
    label: Annotated[
        str | None, typer.Option("--id", help="The column that labels particles that were followed.")
    ] = None,
    transition: Annotated[
        str | None,
        typer.Option(help="refined, gaussian, fokker-planck, platen or euler, in place of the method's own."),
    ] = None,
    snapshot_weights: Annotated[
        str | None, typer.Option(help="One for each time, as 1,1,2, for sinkhorn, wasserstein and flow.")
    ] = None,
    noise: Annotated[str, typer.Option(help="brownian, or levy:ALPHA for symmetric stable jumps.")] = "brownian",
    measurement_noise: Annotated[
        str | None,
        typer.Option(help="The standard deviation of each measured coordinate: a number, or a name to learn."),
    ] = None,
    window: Annotated[
        str | None,
        typer.Option(help="Where particles can be seen, as 'x1 < 0.5', or one for each snapshot, split by ';'."),
    ] = None,
    t0: Annotated[
        float | None, typer.Option(help="The time of a learned initial law. By default, the first snapshot's.")
    ] = None,
    init: Annotated[str | None, typer.Option(help="Starting values, as a=1,b=2.")] = None,
    budget: Annotated[str, typer.Option(help="quick, standard or paper.")] = "standard",
    steps: Annotated[
        float | None, typer.Option(help="The optimiser's steps, in place of the budget's.", metavar="N")
    ] = None,
    seed: int = 0,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    out: Annotated[Path | None, typer.Option(help="The folder to write. By default, DATA's name and '-fit'.")] = None,
) -> None:
    """Fit an equation to a table of snapshots."""
    from rich.console import Console
    from rich.progress import Progress

    import snapsde
    from snapsde.errors import whole
    from snapsde.storage import check_free
    from snapsde_dashboards.comparison import figures

    folder = out.expanduser() if out else _unused(Path(f"{data.stem}-fit"))
    check_free(folder)
    sde = snapsde.SDE(drift, diffusion, noise, measurement_noise, window)
    first = _assignments(init.split(",") if init else [])
    snapshots = snapsde.read(data, time, columns.split(",") if columns else None, label)
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("Fitting", total=None)
        result = snapsde.fit(
            snapshots,
            sde,
            method=method,
            budget=budget,
            steps=None if steps is None else whole("--steps", steps, 1),
            seed=seed,
            device=device,
            same_particles=same_particles,
            transition=transition,
            snapshot_weights=None if snapshot_weights is None else snapshot_weights.split(","),
            t0=t0,
            init=first,
            progress=lambda state: bar.update(task, completed=state.step, total=state.steps),
        )
    result.save(folder)  # The fit is safe before any drawing begins.
    print(f"{result.summary()}\n\nSaved in {folder}")
    if result.findings.steps and not result.findings.refusal:
        result.save(folder, figures(result, snapshots))
    if not result.converged or result.findings.undetermined:
        raise typer.Exit(NO_ANSWER)


@app.command()
def example(
    problem: Annotated[str, typer.Argument(help="A built-in problem, such as double-well.")],
    out: Annotated[Path, typer.Option(help="The CSV file to write. It must not exist yet.")],
    settings: Annotated[
        list[str] | None,
        typer.Argument(help="Any of n=10000 dim=2 seed=0 missing=0. Some take snapshots, gap and speed too."),
    ] = None,
    same_particles: Annotated[
        bool, typer.Option("--same-particles", help="Follow the same particles, and shuffle each snapshot.")
    ] = False,
    labelled: Annotated[bool, typer.Option("--labelled", help="Follow them, and add the column 'id'.")] = False,
) -> None:
    """Write snapshots from an equation whose truth is known."""
    import numpy as np

    from snapsde import SDE, InputError, Snapshots, problems
    from snapsde.errors import unknown, whole
    from snapsde.problems.problem import followed, missed_share
    from snapsde.reading import to_table

    defaults = {"n": 10_000.0, "dim": problems.problem(problem).dim, "seed": 0.0, "missing": 0.0}
    values = defaults | _assignments(settings or [])
    for name in values.keys() - {*defaults, *problems.OPTIONS}:
        raise unknown("setting", name, [*defaults, *problems.OPTIONS])
    truth, seed = problems.problem(problem, values["dim"], values), whole("seed", values["seed"], 0)
    data = truth.observe(whole("n", values["n"], 1, truth.most_points), seed, same_particles or labelled)
    if labelled and truth.model.window:
        raise InputError(f"{problem} is seen through a window, so its particles cannot be labelled.")
    if (missing := missed_share(values["missing"])) or labelled:
        data = followed(data, missing, seed)
    if not labelled and (missing or same_particles):
        data = Snapshots(data.times, list(map(np.random.default_rng(seed).permutation, data.clouds)))
    try:
        out.expanduser().parent.mkdir(parents=True, exist_ok=True)
        to_table(data).to_csv(out, index=False, mode="x")
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from error
    plain = asdict(SDE())
    model = [f"--{name.replace('_', '-')}={spec}" for name, spec in asdict(truth.model).items() if spec != plain[name]]
    model += ["--id=id"] if labelled else ["--same-particles"] * same_particles
    print(f"{data}\nSaved in {out}. Try: {shlex.join(['snapsde', 'fit', str(out), *model])}")


def _unused(folder: Path) -> Path:
    """A default must not replace an earlier fit: x-fit, then x-fit-2, and so on."""
    number, candidate = 1, folder
    while candidate.exists():
        number += 1
        candidate = folder.with_name(f"{folder.name}-{number}")
    return candidate


def _assignments(items: list[str]) -> dict[str, float]:
    values = {}
    for item in items:
        name, _, value = item.partition("=")
        try:
            values[name.strip()] = float(value)
        except ValueError:
            raise typer.BadParameter(f"expected name=number, not {item!r}.") from None
    return values


def main(arguments: list[str] | None = None) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):  # Clean up and exit with 130, in a script's background too.
        signal.signal(stop, signal.default_int_handler)
    try:
        app(arguments, prog_name="snapsde")
    except ClusterError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(FAILED)
    except OSError as error:
        where = f": {error.filename}" * bool(error.filename)
        print(f"Error: {f'{error.strerror}{where}.' if error.strerror else error}", file=sys.stderr)
        sys.exit(FAILED)
    except ValueError as error:
        from snapsde import InputError

        if not isinstance(error, InputError):
            raise
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
