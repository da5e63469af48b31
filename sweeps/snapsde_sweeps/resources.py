"""What each trial reserves on a node, and whether any node can give that."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from snapsde import InputError
from snapsde.folds import MOST_POINTS
from snapsde_sweeps.study import Running
from snapsde_sweeps.trial import Trial

GIB = 2**30
BASE = 0.6 * GIB
"""Python, PyTorch and a fit of little data."""
PER_VALUE = 20
"""Bytes for each coordinate of each point: the data as made, in the frame, and shuffled."""
PER_LINKED_POINT = 4000
MOST_FOR_LINKS = 4 * GIB
PER_PAIR = 48
"""Bytes for each two points of a batch, in each snapshot, in a loss that holds a matrix of them."""
GIB_PER_GPU = 4
"""A trial gets a share of a GPU in proportion to its memory, and a whole one from this size."""

Node = Mapping[str, float]


@dataclass(frozen=True)
class Share:
    cpus: int
    gpus: float
    gib: float

    @classmethod
    def of(cls, trial: Trial, asked: Running, nodes: Sequence[Node], alone: bool = False) -> Self:
        """One that is to run `alone` takes all of the largest node's memory."""
        gib = _memory(trial) if asked.memory is None else asked.memory
        able = trial.device != "cpu" and not trial.cpu_only
        wanted = able and (trial.device == "cuda" or any(node.get("GPU") for node in nodes))
        gpus = wanted * min(_memory(trial) / GIB_PER_GPU, 1) if asked.gpus is None else asked.gpus * able
        able_nodes = [node for node in nodes if cls(trial.threads, gpus, gib).slots([node])] if alone else []
        return cls(
            trial.threads, gpus, max([gib, *(math.floor(100 * node["memory"] / GIB) / 100 for node in able_nodes)])
        )

    @property
    def bundle(self) -> dict[str, float]:
        every = {"CPU": self.cpus, "GPU": self.gpus, "memory": int(self.gib * GIB)}
        return {name: amount for name, amount in every.items() if amount}

    def slots(self, nodes: Sequence[Node]) -> int:
        """How many such trials the nodes can run at once."""
        return sum(min(int(node.get(name, 0) / each + 1e-6) for name, each in self.bundle.items()) for node in nodes)

    def check(self, nodes: Sequence[Node]) -> None:
        """Ray would wait for ever."""
        if not self.slots(nodes):
            sizes = {_words(node.get("CPU", 0), node.get("GPU", 0), node.get("memory", 0) / GIB) for node in nodes}
            raise InputError(
                f"A trial needs {_words(self.cpus, self.gpus, self.gib)}, and no node has that. Nodes have "
                f"{'; '.join(sorted(sizes))}. Change resources or device, or use less data."
            )


def _words(cpus: float, gpus: float, gib: float) -> str:
    return f"{cpus:g} CPUs, {gpus:g} GPUs and {gib:.3g} GiB of memory"


def _memory(trial: Trial) -> float:
    """In GiB, and a power of two, because Tune reuses a worker only for an equal request."""
    method, points = trial.method, trial.n * trial.times
    links = min(PER_LINKED_POINT * points, MOST_FOR_LINKS) if method.likelihood else 0
    pairs = PER_PAIR * method.batch**2 * trial.times * method.pairwise
    pairs += PER_PAIR * min(trial.n, MOST_POINTS) ** 2 * (trial.leave_out is not None)
    return 2 ** math.ceil(math.log2((BASE + PER_VALUE * points * trial.dim + links + pairs) / GIB))
