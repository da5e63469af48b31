"""What the commands that make or use a fit share."""

from pathlib import Path
from typing import Annotated

import typer

NO_ANSWER = 3

Modules = Annotated[
    list[Path] | None, typer.Option("--module", help="A Python file of your own, to run for the classes in it.")
]


def prepare(modules: list[Path] | None) -> None:
    """This process, which is ours to change."""
    from snapsde._accel.kernels import keep_freed_memory
    from snapsde_sweeps.inputs import Kit

    keep_freed_memory()
    for path in modules or ():
        Kit().module(str(path.expanduser().resolve()))


def unused(folder: Path) -> Path:
    """A default must not replace an earlier fit: x-fit, then x-fit-2, and so on."""
    number, candidate = 1, folder
    while candidate.exists():
        number += 1
        candidate = folder.with_name(f"{folder.name}-{number}")
    return candidate
