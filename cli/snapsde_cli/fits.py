"""The commands that fit a user's data."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer

from snapsde_cli.common import NO_ANSWER, Modules, prepare, unused

app = typer.Typer()


@app.command("compare", help="Weigh several models of one data set. Repeat --drift, --diffusion or --noise.")
@app.command("validate", help="Leave out each inner time or condition in turn, and see how well the rest predict it.")
@app.command("fit", help="Fit an equation to snapshots.")
def fit(
    context: typer.Context,
    data: Annotated[
        list[Path],
        typer.Argument(
            help="A table with a row for each particle and time, as text, Parquet, xlsx, h5ad, zarr, "
            "FCS, npz, npy or MATLAB. Or a file for each snapshot, or a folder of those."
        ),
    ],
    drift: Annotated[
        list[str] | None,
        typer.Option(
            help="gp (a Gaussian process), gp-potential, formulas split by ';', linear, cubic, poly:K, "
            "potential:FORMULA, neural, neural-time, neural-potential, or your own module:Class.",
            show_default="gp",
        ),
    ] = None,
    diffusion: Annotated[
        list[str] | None,
        typer.Option(
            help="Formulas split by ';', a matrix of them, scalar, diagonal, bidiagonal, full, neural, or "
            "reactions for the noise of the drift's terms. auto is diagonal, unless a gp drift shows that coordinates "
            "share their noise.",
            show_default="auto",
        ),
    ] = None,
    sparse: Annotated[
        bool, typer.Option("--sparse", help="Of linear, cubic or poly:K, keep only the terms that the data need.")
    ] = False,
    growth: Annotated[
        str | None,
        typer.Option(
            help="Birth less death: auto, none, gp or a formula. By default, auto with gp and otherwise none."
        ),
    ] = None,
    sizes: Annotated[
        str | None,
        typer.Option(help="The population at each time, as 1,1.8,3.1; or rows, if the rows are in proportion to it."),
    ] = None,
    growth_prior: Annotated[
        str | None, typer.Option(help="The column of a rough growth rate for each row, such as a proliferation score.")
    ] = None,
    time: Annotated[str, typer.Option(help="The column of times.")] = "time",
    columns: Annotated[str | None, typer.Option(help="The coordinates, as A,B. By default, all other columns.")] = None,
    times: Annotated[
        str | None, typer.Option(help="The time of each file, as 0,1,3, in place of their names and any time column.")
    ] = None,
    part: Annotated[
        str | None,
        typer.Option(help="A workbook's sheet, an array, or an AnnData's raw or a key of its obsm or layers."),
    ] = None,
    log1p: Annotated[bool, typer.Option("--log1p", help="Fit log(1 + x), as for counts.")] = False,
    arcsinh: Annotated[
        float | None,
        typer.Option(help="Fit arcsinh(x / C), as for cytometry: 150 is usual, or 5 for mass.", metavar="C"),
    ] = None,
    sep: Annotated[str | None, typer.Option(help="What splits a text's cells: one character, tab or space.")] = None,
    decimal: Annotated[str | None, typer.Option(help="The decimal mark, . or , and the other marks thousands.")] = None,
    pca: Annotated[int | None, typer.Option(help="Fit this many principal components.", metavar="K")] = None,
    standardize: Annotated[
        bool, typer.Option("--standardize", help="Scale columns to unit variance, for --pca and for distances.")
    ] = False,
    weight: Annotated[str | None, typer.Option(help="The column of each row's relative weight.")] = None,
    replicate: Annotated[
        str | None, typer.Option(help="The column of batches, whose variation the error bars and the test count.")
    ] = None,
    condition: Annotated[
        str | None, typer.Option(help="Columns that are constant within a population, such as a dose, as A,B.")
    ] = None,
    shared_start: Annotated[
        bool | None,
        typer.Option(
            help="Whether conditions that begin later set out from the earliest snapshot. "
            "By default, if it is untreated."
        ),
    ] = None,
    vary: Annotated[str | None, typer.Option(help="Parameters with a value for each condition, as k,s.")] = None,
    hold_out: Annotated[
        str | None, typer.Option(help="What validate leaves out: time (the default) or condition.")
    ] = None,
    hidden: Annotated[
        str | None, typer.Option(help="Unmeasured coordinates, as p=0.05,q. One with no start has it learned.")
    ] = None,
    walls: Annotated[str | None, typer.Option(help="Reflecting boundaries, as x=0:1,y=0:.")] = None,
    periodic: Annotated[str | None, typer.Option(help="Coordinates that wrap round, as theta=0:2*pi.")] = None,
    pair_potential: Annotated[
        str | None, typer.Option(help="Between each two particles: a formula of their distance r, or gp.")
    ] = None,
    counts: Annotated[
        str, typer.Option(help="The columns that count molecules: auto (small whole numbers), none, or A,B.")
    ] = "auto",
    method: Annotated[
        str,
        typer.Option(
            help="auto, moments, transport, pairings, assignment, flow, sliced, wgan, wgan-conditional, mmd, sinkhorn "
            "or wasserstein. Or your own loss, as module:Class."
        ),
    ] = "auto",
    same_particles: Annotated[
        bool, typer.Option("--same-particles", help="Every snapshot shows the same particles, unlabelled.")
    ] = False,
    id: Annotated[str | None, typer.Option(help="The column that labels particles that were followed.")] = None,
    transition: Annotated[
        str | None,
        typer.Option(help="refined, gaussian, fokker-planck, platen or euler, in place of the method's own."),
    ] = None,
    snapshot_weights: Annotated[
        str | None, typer.Option(help="One for each time, as 1,1,2, for sinkhorn, wasserstein and flow.")
    ] = None,
    noise: Annotated[
        list[str] | None,
        typer.Option(help="brownian, or levy:ALPHA for symmetric stable jumps.", show_default="brownian"),
    ] = None,
    measurement_noise: Annotated[
        str | None,
        typer.Option(
            help="The standard deviation of each measured coordinate: a number, or a name to learn. "
            "Or poisson, for sampled counts."
        ),
    ] = None,
    window: Annotated[
        str | None,
        typer.Option(help="Where particles can be seen, as 'x1 < 0.5', or one for each snapshot, split by ';'."),
    ] = None,
    observation: Annotated[
        str | None, typer.Option(help="How particles are measured, as your own module:Class.")
    ] = None,
    modules: Modules = None,
    t0: Annotated[
        float | None, typer.Option(help="The time of a learned initial distribution. By default, the first snapshot's.")
    ] = None,
    init: Annotated[str | None, typer.Option(help="Starting values, as a=1,b=2.")] = None,
    bounds: Annotated[str | None, typer.Option(help="Limits on parameters, as a=0:10,b=0:.")] = None,
    bootstrap: Annotated[
        int, typer.Option(help="Take the error bars from so many refits to resampled data.", metavar="N")
    ] = 0,
    budget: Annotated[str, typer.Option(help="quick, standard or paper.")] = "standard",
    steps: Annotated[
        float | None, typer.Option(help="The optimiser's steps, in place of the budget's.", metavar="N")
    ] = None,
    seed: int = 0,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    cluster: Annotated[
        bool,
        typer.Option(
            "--cluster",
            help="Share the fits of validate, compare or --bootstrap among a Ray cluster's cores: the job's, the one "
            "that is up, or else this machine's.",
        ),
    ] = False,
    out: Annotated[
        Path | None, typer.Option(help="The folder to write. By default, a new one named after DATA.")
    ] = None,
) -> None:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    import snapsde
    from snapsde._accel.processes import Forks
    from snapsde.options import FITTING, MODEL, READING, chosen
    from snapsde.results.folders import check_free

    given, own_code = context.params, prepare(modules)
    kind = {"validate": "validation", "compare": "comparison"}.get(str(context.info_name), "fit")
    stem = data[0].resolve().stem if len(data) == 1 else "snapshots"
    check_free(folder := out.expanduser() if out else unused(Path(f"{stem}-{kind}")))
    if hold_out and kind != "validation":
        raise snapsde.InputError("--hold-out is an option of validate.")
    if cluster and kind == "fit" and not bootstrap:
        raise snapsde.InputError("One fit cannot be shared out. --cluster is for validate, compare and --bootstrap.")
    shared: Any = chosen(given | {"drift": None, "diffusion": None, "noise": None}, MODEL)
    choices = [*product(drift or ["gp"], diffusion or ["auto"], noise or ["brownian"])]
    choices = choices if kind == "comparison" else choices[-1:]
    polynomial = [own[0].startswith(("linear", "cubic", "poly:")) for own in choices]
    models = [
        snapsde.SDE(*own, **shared | {"sparse": sparse and (can or not any(polynomial))})
        for own, can in zip(choices, polynomial, strict=True)
    ]
    options, snapshots = chosen(given, FITTING), snapsde.read(data if data[1:] else data[0], **chosen(given, READING))
    if cluster:
        from snapsde_sweeps import pool
    with (
        pool.cluster(*own_code, device == "cuda") if cluster else nullcontext(Forks.available("fit")) as executor,
        Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar,
    ):
        task = bar.add_task("Fitting", total=None)

        def announce(what: float | str) -> None:
            doing = "Fitting" if kind == "comparison" else "Leaving out"
            bar.reset(task, description=escape(f"{doing} {what if isinstance(what, str) else f't = {what:g}'}"))

        commands: dict[str, Callable[..., snapsde.Fit | snapsde.Validation | snapsde.Comparison]] = {
            "fit": partial(snapsde.fit, snapshots, models[0]),
            "validation": partial(snapsde.validate, snapshots, models[0], announce, hold_out or "time"),
            "comparison": partial(snapsde.compare, snapshots, models, announce),
        }
        result = commands[kind](
            **options,
            executor=executor,
            progress=lambda state: bar.update(task, completed=state.step, total=state.steps),
        )
    try:  # The report takes seconds to draw, so the summary comes first.
        heading = [f"{snapshots}", *snapshots.preparation.notes, ""] * (kind != "fit")
        print(*heading, result, "", sep="\n", flush=True)
    finally:  # Neither a closed pipe nor a full disk may lose both.
        result.save(folder)
    print(f"Saved in {folder}")
    if isinstance(result, snapsde.Fit) and (not result.converged or result.findings.undetermined):
        raise typer.Exit(NO_ANSWER)
