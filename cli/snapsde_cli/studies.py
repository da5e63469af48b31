"""The commands that run studies, and look at them."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()

Out = Annotated[Path, typer.Option(help="The sweeps' folder.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="For example budget=quick 'grid.seed=[0,1]' out=runs.")]


@app.command()
def sweep(
    study: Annotated[str, typer.Argument(help="A built-in study, such as appendix-c, or a YAML file.")],
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the trials, and run none.")] = False,
) -> None:
    """Run a study's missing trials with Ray Tune, and record them in MLflow."""
    from snapsde_sweeps import config

    written = config.read(study, overrides or [])  # Before the slow imports, so that a mistake is refused at once.
    from snapsde_sweeps.progress import console
    from snapsde_sweeps.study import expanded

    loaded = expanded(written)
    from snapsde_sweeps import sweep

    if dry_run:
        sweep.dry_run(loaded, console())
    elif (sweep.run(loaded, console()).status != "finished").any():
        raise typer.Exit(1)


@app.command()
def rerun(
    key: Annotated[str, typer.Argument(help="A trial's key, or its first few characters.")],
    study: Annotated[str | None, typer.Argument(help="Its study, if the trial has not ended in the store.")] = None,
    overrides: Overrides = None,
    out: Out = Path("runs"),
) -> None:
    """Run one trial in this process, as for a debugger. Nothing is recorded."""
    from snapsde_sweeps import rerun
    from snapsde_sweeps.study import load

    if study:
        rerun.run(rerun.in_study(key, load(study, overrides or [])), None, print)
    else:
        rerun.run(*rerun.in_store(key, _folder(out)), print)


@app.command()
def status(
    name: Annotated[str | None, typer.Argument(help="A study's name. By default, all of them.")] = None,
    out: Out = Path("runs"),
) -> None:
    """Show what is done, running and failed, and the time left."""
    from snapsde.errors import InputError
    from snapsde_dashboards.status import status
    from snapsde_dashboards.tracking import database

    for each in [name] if name else database.names(_folder(out)):
        try:
            state = database.opened(_folder(out), each).state(brief=True)
            print(*status(state.plan, state.records, state.pulse), sep="\n")
        except InputError as error:
            if name:
                raise
            print(error)


@app.command()
def report(name: Annotated[str, typer.Argument(help="A study's name.")], out: Out = Path("runs")) -> None:
    """Write a study's page, OUT/NAME/report.html, from the MLflow store alone."""
    from snapsde_dashboards import publishing
    from snapsde_dashboards.tracking import database

    publishing.report(database.opened(_folder(out), name), path := _folder(out) / name / publishing.REPORT)
    print(f"Saved in {path}")


@app.command()
def ui(
    out: Out = Path("runs"),
    port: Annotated[int, typer.Option(min=1, max=65535)] = 5000,
    browser: Annotated[bool, typer.Option(help="Open a browser on it.")] = True,
) -> None:
    """Serve the MLflow UI on the sweeps' runs, to this machine only, behind a password that it prints."""
    from snapsde_dashboards.tracking.ui import serve

    serve(_folder(out), port, browser, lambda message: print(message, flush=True))


def _folder(out: Path) -> Path:
    from snapsde_cluster.session import output_path

    return output_path(str(out))
