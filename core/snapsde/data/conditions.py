"""The experimental design: which condition each snapshot belongs to, and which snapshot it follows."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from snapsde.errors import InputError, unknown

MAX_CONDITIONS = 200
_UNTREATED = re.compile(r"untreated|unstimulated|uninduced|control|ctrl|vehicle|dmso|mock|none|baseline", re.IGNORECASE)

Value = float | str
Level = tuple[Value, ...]
"""One condition's value in each column."""
Covariates = Mapping[str, Value]
"""What is constant within one experiment, such as a dose."""


@dataclass(frozen=True)
class Conditions:
    """The columns' `names`, and each condition's `levels`. With no names there is one condition.

    For each snapshot, `members` has its condition, and `parents` the snapshot before it, or None for a start.
    """

    names: tuple[str, ...] = ()
    levels: tuple[Level, ...] = ((),)
    members: tuple[int, ...] = ()
    parents: tuple[int | None, ...] = ()

    @classmethod
    def single(cls, snapshots: int) -> Self:
        return cls(members=(0,) * snapshots, parents=(None, *range(snapshots - 1)))

    @classmethod
    def of(cls, times: Sequence[float], given: Sequence[Covariates], shared: bool | None) -> tuple[Self, list[int]]:
        """With the snapshots' order: by start, by condition and then by time. `shared` overrules `_start`'s rule."""
        names = tuple(given[0])
        if len(given) != len(times) or any({*each} != {*names} for each in given):
            raise InputError("The conditions must be a mapping for each snapshot, all with the same names.")
        values = [*zip(*(_column([each[name] for each in given]) for name in names), strict=True)] or [()] * len(given)
        seen: dict[Level, list[int]] = {}
        for k in sorted(range(len(times)), key=lambda k: times[k]):
            seen.setdefault(values[k], []).append(k)
        if len(seen) > MAX_CONDITIONS:
            raise InputError(f"There are {len(seen):,} conditions and the limit is {MAX_CONDITIONS}.")
        first = {level: (times[own[0]], len(own)) for level, own in seen.items()}
        starts = {level: _start(level, first, shared) for level in seen}

        def rank(level: Level) -> tuple[object, ...]:
            return first[level][0], [not untreated(value) for value in level], level

        levels = sorted(seen, key=lambda level: (rank(starts[level]), level != starts[level], rank(level)[1:]))
        order, parents = list[int](), list[int | None]()
        for level in levels:
            parents.append(None if starts[level] == level else order.index(seen[starts[level]][0]))
            parents += range(len(order), len(order) + len(seen[level]) - 1)
            order += seen[level]
        return cls(names, (*levels,), tuple(levels.index(values[k]) for k in order), (*parents,)), order

    @cached_property
    def gaps(self) -> list[tuple[int, int]]:
        """Each snapshot that follows another, after that one. A gap's condition is that of its end."""
        return [(parent, k) for k, parent in enumerate(self.parents) if parent is not None]

    @cached_property
    def starts(self) -> list[int]:
        return [k for k, parent in enumerate(self.parents) if parent is None]

    @cached_property
    def origins(self) -> list[int]:
        """For each snapshot, which of the `starts` it comes from."""
        found: list[int] = []
        for k, parent in enumerate(self.parents):
            found.append(self.starts.index(k) if parent is None else found[parent])
        return found

    @cached_property
    def followed(self) -> list[int]:
        """The conditions under which some time passes. One that is only a shared start has no dynamics to show."""
        return sorted({self.members[k] for _, k in self.gaps}) or [0]

    def acting(self, condition: int) -> int:
        """Itself; or, for one that is only a shared start, the first that sets out from it."""
        first = self.members.index(condition)
        return (
            next((self.members[k] for parent, k in self.gaps if parent == first), condition)
            if condition not in self.followed
            else condition
        )

    @property
    def shared(self) -> bool:
        return any(self.members[a] != self.members[b] for a, b in self.gaps)

    @property
    def numeric(self) -> list[str]:
        return [name for name, value in zip(self.names, self.levels[0], strict=True) if not isinstance(value, str)]

    def values(self, name: str) -> list[Value]:
        """One column's, among the `followed`."""
        return sorted({self.levels[c][self.names.index(name)] for c in self.followed})

    def covariates(self, condition: int) -> dict[str, Value]:
        return dict(zip(self.names, self.levels[condition], strict=True))

    def label(self, covariates: Covariates) -> str:
        """As in `k[treated]`."""
        return ",".join(shown(covariates[name]) for name in self.names)

    def title(self, condition: int) -> str:
        return ", ".join(f"{name} = {shown(value)}" for name, value in self.covariates(condition).items())

    def checked(self, given: Mapping[str, object]) -> dict[str, Value]:
        """A condition that a user names. A number may be new, and a label may not."""
        if not isinstance(given, Mapping):
            raise InputError(f"A condition is a mapping, as in {{'dose': 3}}, not {given!r}.")
        known = {name.casefold(): name for name in self.names}
        for name in (name for name in given if str(name).casefold() not in known):
            raise unknown("condition", name, self.names)
        asked, found = {known[name.casefold()]: value for name, value in given.items()}, {}
        for name in self.names:
            if name not in asked and len(self.values(name)) > 1:
                raise InputError(
                    f"This fit depends on {name}. Give its value, as in --condition {name}="
                    f"{shown(self.values(name)[-1])} (in Python, condition=)."
                )
            (value,), labels = _column([asked.get(name, self.values(name)[0])]), [*map(str, self.values(name))]
            if name in self.numeric and isinstance(value, str):
                raise InputError(f"The condition {name} is a number, not {value!r}.")
            if name not in self.numeric and (value := str(asked.get(name, value)).strip()) not in labels:
                raise unknown(name, value, labels)
            found[name] = value
        return found

    def origin(self, covariates: Covariates) -> int:
        """Which of the `starts` a condition has."""
        return self.origins[self.snapshots(covariates)[0]]

    def snapshots(self, covariates: Covariates) -> list[int]:
        """Those of a condition. One that was not measured takes the nearest measured one's."""

        nearest = min(range(len(self.levels)), key=lambda condition: self.apart(condition, covariates))
        return [k for k, condition in enumerate(self.members) if condition == nearest]

    def apart(self, condition: int, covariates: Covariates) -> tuple[int, float]:
        """How many labels differ, and how far the numbers do, each as a share of the two."""
        pairs = [
            (value, covariates[name]) for name, value in self.covariates(condition).items() if value != covariates[name]
        ]
        numbers = [(a, b) for a, b in pairs if not isinstance(a, str) and not isinstance(b, str)]
        return len(pairs) - len(numbers), sum(abs(a - b) / (abs(a) + abs(b)) for a, b in numbers)


def shown(value: Value) -> str:
    if isinstance(value, str):  # A label must not steer a terminal.
        return "".join(letter if letter.isprintable() else "\ufffd" for letter in value)
    return f"{value:.10g}"


def untreated(value: Value) -> bool:
    return bool(_UNTREATED.fullmatch(value)) if isinstance(value, str) else value == 0


def _column(values: Sequence[object]) -> list[Value]:
    """Numbers, if they all are; and otherwise text."""
    try:
        numbers = [float(str(value)) + 0.0 for value in values]
    except ValueError:
        return [str(value).strip() for value in values]
    if not all(map(math.isfinite, numbers)):
        raise InputError("A condition has no value, or is infinite.")
    return [*numbers]


def _start(level: Level, first: Mapping[Level, tuple[float, int]], shared: bool | None) -> Level:
    """The condition whose first snapshot this one sets out from. `first` has each one's first time and its count.

    That is its own, unless the earliest time has its untreated counterpart; or has one snapshot alone, which either
    of the two conditions would be useless without.
    """
    begin = min(time for time, _ in first.values())
    earliest = [other for other, (time, _) in first.items() if time == begin]
    if level in earliest or shared is False:
        return level
    controls = [other for other in earliest if all(a == b or untreated(a) for a, b in zip(other, level, strict=True))]
    if controls:
        return max(controls, key=lambda other: sum(a == b for a, b in zip(other, level, strict=True)))
    if len(earliest) == 1 and (shared or 1 in (first[level][1], first[earliest[0]][1])):
        return earliest[0]
    if shared:
        raise InputError(f"At t = {begin:g} there are {len(earliest)} conditions, so none is the one shared start.")
    return level
