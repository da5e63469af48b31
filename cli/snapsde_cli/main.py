"""The `snapsde` command, and its exit status."""

import atexit
import gc
import signal
import sys

import typer

from snapsde_cli import cluster, examples, fits, questions, studies
from snapsde_cluster.nodes import ClusterError

FAILED, BAD_INPUT = 1, 2

app = typer.Typer(
    help="Learn a stochastic differential equation from snapshots of a population.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(fits.app)
app.add_typer(questions.app)
app.add_typer(examples.app)
app.add_typer(studies.app)
app.add_typer(cluster.app, name="cluster")


def main(arguments: list[str] | None = None) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):  # Clean up and exit with 130, in a script's background too.
        signal.signal(stop, signal.default_int_handler)
    gc.set_threshold(20_000)  # Otherwise the garbage collector takes a third of the time, on the libraries' objects.
    atexit.register(gc.freeze)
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
