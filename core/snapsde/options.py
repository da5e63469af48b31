"""A fit's options by name, as the command and a study give them. They are the keywords of `read`, `SDE` and `fit`."""

from collections.abc import Callable, Mapping
from inspect import Parameter, signature
from typing import Any

from snapsde.data.readers import read
from snapsde.errors import InputError
from snapsde.fitting import fit
from snapsde.lists import assignments, items, limits
from snapsde.model.sde import SDE

_FOR_PROGRAMS = ("source", "data", "sde", "settings", "progress", "checkpoint", "executor")
READING, MODEL, FITTING = (
    {name: own for name, own in signature(taker).parameters.items() if name not in _FOR_PROGRAMS}
    for taker in (read, SDE, fit)
)
_LISTS: dict[str, Callable[[list[str]], object]] = {
    **dict.fromkeys(("columns", "times", "condition", "snapshot_weights"), list),
    **{"init": assignments, "bounds": limits},
}


def chosen(given: Mapping[str, Any], among: Mapping[str, Parameter]) -> dict[str, Any]:
    """Those of some options that one of the three takes, as Python spells them. Defaults are left out.

    >>> chosen({"columns": "a, b", "log1p": False, "seed": 1}, READING)
    {'columns': ['a', 'b']}
    """
    values = {name: _value(own, given[name]) for name, own in among.items() if given.get(name) is not None}
    return {name: value for name, value in values.items() if value != among[name].default and value not in ([], {})}


def _value(option: Parameter, value: Any) -> Any:
    if option.name in _LISTS and isinstance(value, str | int | float):
        return _LISTS[option.name](items(str(value)))
    if option.annotation in (bool, bool | None) and not isinstance(value, bool):
        raise InputError(f"{option.name} must be true or false, not {value!r}.")
    return str(value) if option.annotation in (str, str | None) else value
