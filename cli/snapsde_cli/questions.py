"""The commands that use a fit."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from snapsde.lists import assignments, items
from snapsde_cli.common import NO_ANSWER, Modules, prepare, unused

if TYPE_CHECKING:
    import pandas as pd

    from snapsde.analysis.states import States

app = typer.Typer()

Folder = Annotated[Path, typer.Argument(help="A fit's folder.")]
Clamp = Annotated[str | None, typer.Option(help="Coordinates or genes to hold at a value, as x=0,y=2.")]
Changes = Annotated[str | None, typer.Option("--set", help="Parameters to change, as k=2.")]


@app.command()
def predict(
    folder: Folder,
    times: Annotated[str, typer.Option(help="As 2,5, in the fit's unit of time.")],
    out: Annotated[Path, typer.Option(help="The table to write: CSV, or by its name TSV or Parquet.")],
    condition: Annotated[
        str | None, typer.Option(help="As dose=3, which need not have been measured. By default, each one that was.")
    ] = None,
    clamp: Clamp = None,
    changes: Changes = None,
    n: Annotated[float, typer.Option(help="Particles at each time.", metavar="N")] = 10_000,
    seed: int = 0,
    modules: Modules = None,
) -> None:
    """Simulate the population at other times, with the parameters' uncertainty."""
    import pandas as pd

    import snapsde
    from snapsde.errors import whole

    prepare(modules)
    fitted, out, perturbation = snapsde.load(folder), out.expanduser(), _changes(clamp, changes)
    _check_free(out, "time", "draw", "a prediction")
    result = fitted.perturb(*perturbation) if any(perturbation) and not fitted.findings.refusal else fitted
    print(
        *(f"{verdict}\n" for verdict in result.findings.verdicts), sep="\n", end="\n" * bool(result.findings.verdicts)
    )
    if result.findings.refusal:
        raise typer.Exit(NO_ANSWER)
    when, asked, design = _times(times, result.preparation.time_unit), _condition(condition), result.findings.conditions
    with _printing_warnings():
        table = result.predict(when, whole("--n", n, 1), seed, asked)
    factors = [*table.columns[1 : 1 + len(design.names)]]
    _write(table, out)
    with pd.option_context("display.float_format", "{:.5g}".format):
        moments = table.drop(columns="draw").groupby([*factors, "time"], sort=False).agg(["mean", "std"])
        print(pd.DataFrame(moments if factors else moments.T.unstack()).to_string(max_rows=20, max_cols=12), "\n")
    if any(perturbation):
        _print_shift(fitted.shift(when, *perturbation, condition=asked, seed=seed).drop(columns="kind"))
    else:
        heading = "The population's mean, its 95% band, and the share that lies outside the data:"
        _print(heading, result.bands(when, seed, asked))
    if draws := table["draw"].max():
        print(f"The rows follow {draws + 1} draws of the parameters from their error bars: see the column draw.")
    else:
        print("This fit has no error bars, so the rows show only the particles' own scatter. Fit with --bootstrap.")
    if max(when) > (last := max(result.findings.times)):
        print(f"The snapshots end at t = {last:g}. Later times trust that the same equation goes on holding.")
    for name, value in (design.checked(asked) if asked else {}).items():
        if value not in (known := design.values(name)):
            beyond = " It lies outside those that were, so it rests on the model's form."
            beyond *= not float(known[0]) < float(value) < float(known[-1])
            print(
                f"{name} = {value:g} was not measured.{beyond}"
                + " It starts as the nearest one did." * bool(design.starts[1:])
            )
    print(f"Saved in {out}")
    if not result.converged or result.findings.undetermined:
        raise typer.Exit(NO_ANSWER)


@app.command()
def fates(
    folder: Folder,
    out: Annotated[
        Path,
        typer.Option(help="The table to write: CSV, or by its name TSV or Parquet. Or a new h5ad file, for --data's."),
    ],
    until: Annotated[str | None, typer.Option(help="The time of the fates. By default, the last snapshot's.")] = None,
    data: Annotated[
        Path | None, typer.Option(help="The cells, in a file like the fit's. By default, those that it has kept.")
    ] = None,
    region: Annotated[
        list[str] | None, typer.Option(help="A fate, as 'A=x > y'. Repeat it for more. By default, the attractors.")
    ] = None,
    types: Annotated[
        str | None, typer.Option(help="The column of --data whose cell types at that time are the fates.")
    ] = None,
    condition: Annotated[str | None, typer.Option(help="As dose=3, if the fit has conditions.")] = None,
    clamp: Clamp = None,
    changes: Changes = None,
    seed: int = 0,
    modules: Modules = None,
    report: Annotated[Path | None, typer.Option(help="A folder for a page of fate maps, and the drivers.")] = None,
) -> None:
    """Give each cell's probability of each fate, with its interval."""
    import snapsde
    from snapsde.analysis.fate_map import COMMITMENT
    from snapsde.data.readers.clock import typed
    from snapsde.results.folders import check_free, replacing

    prepare(modules)
    fitted, out, perturbation = snapsde.load(folder), out.expanduser(), _changes(clamp, changes)
    _check_free(out, "cell", COMMITMENT, "a table of fates")
    if report:
        check_free(report.expanduser())
    cells = _annotated(data) if out.suffix.lower() == ".h5ad" else data
    if fitted.findings.refusal:
        print(fitted.findings.refusal)
        raise typer.Exit(NO_ANSWER)
    fitted = fitted.under(_condition(condition))
    changed = fitted.perturb(*perturbation) if any(perturbation) else fitted
    end = None if until is None else typed(until, fitted.preparation.time_unit or "")
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # The summary has them.
        found = fitted.fate_map(cells, None, end, _regions(region), types, seed=seed)
        shown = changed.fate_map(cells, None, end, found, seed=seed) if any(perturbation) else found
        print(shown, "", sep="\n")
        if not (region or types):
            _print_attractors(fitted.states(None if fitted.dynamics.breaks else found.fates.until))
        if any(perturbation):
            shift = fitted.shift(found.fates.until, *perturbation, found, seed=seed)
            _print_shift(shift[shift.kind == "fate"].drop(columns="kind"))
    if out.suffix.lower() == ".h5ad":
        with _printing_warnings():
            changed.annotate(cells, fates=shown)
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as draft:
            cells.write_h5ad(draft)  # type: ignore[union-attr]
    else:
        _write((shown.table if data else shown.table.rename(index="sampled-{}".format)).reset_index(), out)
        print(
            "The rows are a shuffled sample that the fit kept. For your own rows and labels, give --data.\n"
            * (not data),
            end="",
        )
    if report:
        shown.save(report)
    print(f"Saved in {out}" + f" and {report}" * bool(report))
    if not fitted.converged or fitted.findings.undetermined:
        raise typer.Exit(NO_ANSWER)


def _annotated(data: Path | None) -> Any:
    """The cells that are to be written to another file."""
    import anndata

    from snapsde import InputError

    try:
        return anndata.read_h5ad((data or Path()).expanduser())
    except Exception as error:  # Each library has its own errors for a damaged file.
        raise InputError("To write an h5ad file, give the cells as one too: --data cells.h5ad.") from error


def _regions(texts: list[str] | None) -> dict[str, str] | None:
    pairs = [re.fullmatch(r"([^=<>]*[^=<>\s])\s*=(.+)", text.strip(), re.DOTALL) for text in texts or ()]
    found = {pair[1]: pair[2] for pair in pairs if pair}
    if len(found) < len(pairs):
        raise typer.BadParameter("expected each --region as 'A=x > y', with a name of its own.")
    return found or None


def _print_attractors(states: "States") -> None:
    points, cycles = states.fixed_points(), states.limit_cycles()
    points = points[points.stable].drop(columns=["stable", "kind", "rates"]).astype({"outside": float})
    for heading, table in (("Stable states:", points), ("Limit cycles:", cycles.drop(columns="orbit"))):
        if len(table):
            _print(heading, table.rename(columns={"probability": "P(it exists)"}).reset_index(names=""))


@app.command()
def design(
    folder: Folder,
    times: Annotated[str, typer.Option(help="Those to choose among, as 0.5,1,2,4, in the fit's unit of time.")],
    condition: Annotated[
        list[str] | None,
        typer.Option(
            help="One to choose among, as dose=3. Repeat it for more. By default, each one that was measured."
        ),
    ] = None,
    n: Annotated[float, typer.Option(help="Particles in the new snapshot.", metavar="N")] = 1000,
    seed: int = 0,
    modules: Modules = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder to write. By default, a new one beside the fit's.")
    ] = None,
) -> None:
    """Say which snapshot to measure next, and the errors to expect."""
    import snapsde
    from snapsde.errors import whole
    from snapsde.results.folders import check_free

    prepare(modules)
    fitted, place = snapsde.load(folder), folder.expanduser().resolve()
    check_free(out := out.expanduser() if out else unused(place.with_name(f"{place.name}-design")))
    when, asked = _times(times, fitted.preparation.time_unit), [*map(_condition, condition or ())]
    print(result := snapsde.design(fitted, when, whole("--n", n, 1), asked, seed), "", sep="\n")
    result.save(out)
    print(f"Saved in {out}")


def _times(text: str, unit: str | None) -> list[float]:
    from snapsde.data.readers.clock import typed

    return [typed(t, unit or "") for t in items(text)]


def _condition(text: str | None) -> dict[str, str]:
    return {name.strip(): value for name, _, value in (pair.partition("=") for pair in items(text or ""))}


def _changes(clamp: str | None, changes: str | None) -> tuple[dict[str, float], dict[str, float]]:
    return assignments(items(clamp or "")), assignments(items(changes or ""))


@contextmanager
def _printing_warnings() -> Iterator[None]:
    with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as caught:
        yield
    for message in dict.fromkeys(str(each.message) for each in caught):
        print(f"{message}\n")


def _print(heading: str, table: "pd.DataFrame") -> None:
    shown = table.dropna(axis=1, how="all").to_string(
        max_rows=30, max_cols=14, index=False, formatters={"outside": "{:.0%}".format}, float_format="{:.5g}".format
    )
    print(heading, shown, "", sep="\n")


def _print_shift(table: "pd.DataFrame") -> None:
    heading = (
        "If the whole population is changed from the start: the shift, its 95% band, and the share outside the data:"
    )
    _print(heading, table)


def _check_free(out: Path, first: str, last: str, what: str) -> None:
    """Only a table of the same kind, known by its first and last columns, may be replaced."""
    from snapsde import InputError

    head = b""
    if out.is_file():
        with out.open("rb") as file:
            head = file.readline(10**6).strip()
    if head.startswith(b"PAR1"):
        from pyarrow.parquet import read_schema

        head = ",".join(read_schema(out).names).encode()
    ours = head.startswith(first.encode()) and head.replace(b"\t", b",").endswith(f",{last}".encode())
    if out.is_dir() or (out.exists() and out.stat().st_size and not ours):
        raise InputError(f"{out} holds something other than {what}. Choose another file.")


def _write(table: "pd.DataFrame", out: Path) -> None:
    from snapsde.results.folders import inert, replacing

    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as draft:
        if out.suffix.lower() == ".parquet":
            table.to_parquet(draft, index=False)
        else:
            texts = {str(name): table[name].map(inert) for name in table.select_dtypes(exclude="number")}
            delimiter = "\t" if out.suffix.lower() == ".tsv" else ","
            table.assign(**texts).rename(columns=inert).to_csv(draft, sep=delimiter, index=False)
