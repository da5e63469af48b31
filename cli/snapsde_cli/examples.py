"""The command that writes data to try snapsde on."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from snapsde.lists import assignments

app = typer.Typer()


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
    from snapsde.data.readers import to_table
    from snapsde.errors import unknown, whole
    from snapsde.problems.problem import followed, missed_share

    defaults = {"n": 10_000.0, "dim": problems.problem(problem).dim, "seed": 0.0, "missing": 0.0}
    values = defaults | assignments(settings or [])
    for name in values.keys() - {*defaults, *problems.OPTIONS}:
        raise unknown("setting", name, [*defaults, *problems.OPTIONS])
    truth, seed = problems.problem(problem, values["dim"], values), whole("seed", values["seed"], 0)
    data = truth.observe(whole("n", values["n"], 1, truth.most_points), seed, same_particles or labelled)
    if labelled and truth.model.window:
        raise InputError(f"{problem} is seen through a window, so its particles cannot be labelled.")
    if (data.labelled or data.conditions.names) and (values["missing"] or same_particles):
        raise InputError(f"{problem} has a design of its own, so it takes neither missing nor --same-particles.")
    if (missing := missed_share(values["missing"])) or (labelled and not data.labelled):
        data = followed(data, missing, seed)
    if not labelled and (missing or same_particles):
        data = Snapshots(data.times, list(map(np.random.default_rng(seed).permutation, data.clouds)))
    try:
        out.expanduser().parent.mkdir(parents=True, exist_ok=True)
        to_table(data).to_csv(out, index=False, mode="x")
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from error
    plain = SDE().options
    model = [f"--{name.replace('_', '-')}={spec}" for name, spec in truth.model.options.items() if spec != plain[name]]
    model = [option.removesuffix("=True") for option in model] + ["--replicate=replicate"] * bool(data.replicates)
    model += ["--id=id"] if data.labelled else ["--same-particles"] * same_particles
    model += [f"--condition={name}" for name in data.conditions.names]
    print(f"{data}\nSaved in {out}. Try: {shlex.join(['snapsde', 'fit', str(out), *model])}")
