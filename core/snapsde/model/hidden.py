"""Coordinates that are not measured: their units, and where they start."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from snapsde.data.frame import Frame
from snapsde.errors import InputError
from snapsde.model import naming, syntax
from snapsde.model.formula import Formulas

Hidden = tuple[tuple[str, str | None], ...]
"""Each one's name, and the formula that it starts at, if that is not to be learned."""


def extended(frame: Frame, hidden: Hidden, sizes: Sequence[float] = ()) -> Frame:
    """With them after the columns. Each is taken to lie between 0 and twice its size, by default the columns' own."""
    names = tuple(name for name, _ in hidden)
    if not names or (frame.columns[-len(names) :] == names and frame.hidden):
        return frame
    for name in {*names} & {*frame.columns, *frame.conditions.names}:
        raise InputError(f"{name} is measured, so it cannot be hidden. To leave its column out, use --columns.")
    usual = float(frame.centre.hypot(frame.scale).log().mean().exp())
    size = frame.centre.new_tensor(sizes or [usual] * len(names))[:, None]
    centre, scale = torch.cat([frame.centre, size]), torch.cat([frame.scale, size / 2])
    return replace(frame, columns=frame.columns + names, centre=centre, scale=scale, hidden=len(names))


def start_terms(frame: Frame, hidden: Hidden, taken: Sequence[str]) -> tuple[Formulas, Formulas]:
    """The mean and the standard deviation of their start, given the measured coordinates.

    That of a learned p is Gaussian, with the mean p_start + p_start_x x + ... and the deviation p_start_sd.
    """
    means, spreads, own = list[str](), list[str](), list[str]()
    for name, formula in hidden:
        if formula is not None:
            (tree,) = (naming.resolved(each, frame.columns) for each in syntax.trees(formula))
            if {*syntax.names(tree)} & {*map(naming.identifier, frame.columns[frame.measured :])}:
                raise InputError(f"The start of {name} can depend on measured columns, and not on a hidden one.")
            means, spreads = [*means, formula], [*spreads, "0"]
            continue
        columns = frame.columns[: frame.measured]
        slopes = {f"{name}_start_{c if c.isidentifier() else i + 1}": c for i, c in enumerate(columns)}
        means.append(" + ".join([f"{name}_start", *(f"{slope}*{naming.written(c)}" for slope, c in slopes.items())]))
        spreads.append(f"{name}_start_sd")
        own += [f"{name}_start", *slopes, spreads[-1]]
    for name in {*own} & {*taken, *frame.columns}:
        raise InputError(f"The name {name} belongs to the learned start of a hidden coordinate. Use another.")
    return Formulas("; ".join(means), frame, "start", own), Formulas("; ".join(spreads), frame, "start spread", own)
