"""What the commands that make or use a fit share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from snapsde_sweeps.inputs import Kit, Module

NO_ANSWER = 3

Modules = Annotated[
    list[Path] | None, typer.Option("--module", help="A Python file of your own, to run for the classes in it.")
]


def prepare(modules: list[Path] | None) -> tuple["Kit", list["Module"]]:
    """This process, which is ours to change. Returns the modules, for any other that needs them."""
    from snapsde._accel.kernels import keep_freed_memory
    from snapsde._accel.processes import Forks
    from snapsde_sweeps.inputs import Kit

    keep_freed_memory()
    Forks.allowed = True
    kit = Kit()
    return kit, [kit.module(str(path.expanduser().resolve())) for path in modules or ()]


def unused(folder: Path) -> Path:
    """A default must not replace an earlier fit: x-fit, then x-fit-2, and so on."""
    number, candidate = 1, folder
    while candidate.exists():
        number += 1
        candidate = folder.with_name(f"{folder.name}-{number}")
    return candidate
