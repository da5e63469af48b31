"""Feature means of simulated particles, on fixed noise and in chunks, with their sampling covariance."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from snapsde.losses.covariance import Covariance, weighted_covariance, whitener
from snapsde.losses.features import FeatureLoss, means
from snapsde.methods.task import Task
from snapsde.model.stepping import Grid, chunk_size, generator

COVARIANCE_PATHS = 2**18
LEVEL_PILOT = 2**13
LEVEL_NOISE = 0.02
"""The share of the sampling variance that each correction for the step may add."""
LEVEL_NEGLIGIBLE = 0.5
"""A correction's χ². All later ones sum to a third of its size, so they move no estimate by 0.25 standard errors."""
MOST_LEVELS = 6
WARY = 0.25
"""The share of the data's own covariance in a test, so that no single point far out can reject a model."""


@dataclass(frozen=True, eq=False)
class Correction:
    """What shorter steps add to the feature means, that estimate's covariance, and the finest grid used."""

    change: Tensor
    covariance: Tensor
    grid: Grid
    resolved: bool


@dataclass(frozen=True, eq=False)
class Ensemble:
    """At least `paths` paths, shared equally among as many of `starts` (..., d, n) as that allows.

    `anchor` is as for `Task.march`.
    """

    task: Task
    loss: FeatureLoss
    starts: Tensor
    paths: int
    seed: int
    anchor: Tensor | None = None

    @property
    def used(self) -> int:
        return min(self.starts.shape[-1], self.paths)

    @property
    def repeats(self) -> int:
        return math.ceil(self.paths / self.used)

    def _chunks(self, theta: Tensor, grid: Grid, size: int) -> Iterator[Iterator[Tensor]]:
        rng, width = generator(self.seed, theta.device), max(1, size // self.repeats)
        large = self.task.stepper.repays_compiling(self.paths, grid)
        for starts in self.starts[..., : self.used].split(width, -1):
            fused = large and starts.shape[-1] == width
            yield self.task.march(theta, starts.tile(self.repeats), grid, rng, fused, self.anchor)

    def means(self, theta: Tensor, grid: Grid, together: int = 1) -> Tensor:
        """(B, size) -> (B, K), stepping `together` rows of θ at a time. That number sets the noise too."""
        size = chunk_size(self.task.dynamics.frame.dim * together, theta.device)
        sums = [
            sum((self.loss.sums(clouds) for clouds in self._chunks(rows, grid, size)), theta.new_zeros(()))
            for rows in theta.split(together)
        ]
        return means(torch.cat(sums, 1))

    def crossed_means(self, theta: Tensor, grid: Grid, together: int) -> Tensor:
        """On the noise of `means`, with θ's first row standing in as in `Features.crossed_sums`: (2, 2, B, K)."""
        size, found = chunk_size(self.task.dynamics.frame.dim * together, theta.device), list[Tensor]()
        for rows in theta[1:].split(together - 1):
            chunks = self._chunks(torch.cat([theta[:1], rows]), grid, size)
            total = sum(map(self.loss.crossed_sums, chunks), theta.new_zeros(()))
            found.append(total[:, :, bool(found) :])
        return torch.cat(found, 2) / (self.used * self.repeats)

    def _clouds(self, theta: Tensor, grid: Grid) -> Iterator[list[Tensor]]:
        for clouds in self._chunks(theta[None], grid, chunk_size(self.task.dynamics.frame.dim, theta.device) // 4):
            yield [cloud[0] for cloud in clouds]

    def covariances(self, theta: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
        """Ω, of the means less the data's: with the data's part from the model, and from the data themselves.

        Each start's mean over its paths is an independent draw, so the spread of those counts both the sample of starts
        and the simulation, and it correlates the times. If the data's particles set out from these very starts, only
        the variance given a start is left. If they are the same particles from a learned law, the data's part
        correlates the times too.
        """
        loss, same = self.loss, self.task.method.start == "previous"
        repeats = max(self.repeats, 1 + same)
        used = min(self.used, max(COVARIANCE_PATHS // repeats, 2))
        heavy: list[Tensor] | None = [] if self.task.sample_weights and self.task.law is None else None
        across_times = heavy is not None or (self.task.same and not same)
        blocks = [] if across_times else [phi.size for phi in loss.features]
        per_start, per_path, inside = Covariance(), Covariance(blocks=blocks), Covariance()
        for clouds in replace(self, starts=self.starts[..., :used], paths=used * repeats)._clouds(theta, grid):
            values = loss.values(clouds)
            per_start.add(each := values.unflatten(1, (repeats, -1)).mean(1))
            if heavy is not None:
                heavy.append(each)
            per_path.add(values)
            if self.task.fades:
                inside.add(torch.stack([cloud[-1] > 0 for cloud in clouds]))
        n, given = self.starts.shape[-1], per_path.scatter / per_path.count - per_start.scatter / per_start.count
        starts = per_start.value / self.used
        if heavy:  # A repeated row is one draw, though each copy has its own noise.
            more = (self.task.sample_weights[0] - 1 / self.used).clamp(min=0)
            starts += weighted_covariance(torch.cat(heavy, 1), more) - given / max(repeats - 1, 1) * more.mean()
        if same:
            given = given * repeats / (repeats - 1) * (1 + n / self.used / self.repeats)
            return loss.sampling_covariance(
                given + per_start.value * (n / self.used - 1)
            ), starts + loss.data_covariance
        modelled = loss.sampling_covariance(per_path.value, inside.mean if inside.count else 1, self.task.same)
        modelled = modelled if loss.uneven is None else loss.uneven @ modelled @ loss.uneven.T
        return starts + modelled, starts + loss.data_covariance

    def _halving(self, theta: Tensor, grid: Grid, white: Tensor) -> tuple[Tensor, Tensor]:
        """What halving the step adds to the means, and that estimate's covariance.

        The two grids share their Brownian paths, so few paths suffice (multilevel Monte Carlo, after Giles 2008).
        """
        coarse, fine = grid.coupled()
        pilot, change = replace(self, paths=LEVEL_PILOT), Covariance()
        for a, b in zip(pilot._clouds(theta, coarse), pilot._clouds(theta, fine), strict=True):
            change.add(self.loss.values(b) - self.loss.values(a))
        needed = float((white @ change.value @ white.T).trace().nan_to_num()) / (LEVEL_NOISE * len(white))
        if needed <= LEVEL_PILOT:
            return change.mean, change.value / LEVEL_PILOT
        enough = replace(self, paths=math.ceil(min(needed, self.paths / 8)))
        return (enough.means(theta[None], fine) - enough.means(theta[None], coarse))[0], change.value / enough.paths

    def correction(self, theta: Tensor, grid: Grid, white: Tensor) -> Correction:
        """Halves the step until that changes nothing that `white` could detect, unless the method fixes the step."""
        total, omega = torch.zeros_like(self.loss.target), torch.zeros_like(self.loss.data_covariance)
        resolved = self.task.method.step is not None
        for level in range(MOST_LEVELS):
            if resolved:
                break
            change, noise = replace(self, seed=self.task.stream(1, self.seed, level))._halving(theta, grid, white)
            total, omega, grid = total + change, omega + noise, grid.halved()
            chance = white @ noise @ white.T
            resolved = bool((white @ change).square().sum() < LEVEL_NEGLIGIBLE + chance.trace() + 4 * chance.norm())
        return Correction(total, omega, grid, resolved)


@dataclass(frozen=True, eq=False)
class Forecast:
    """The model's feature means, the whitener of their difference from the data's, and the finest grid used.

    `wary` is the whitener for a test.
    """

    means: Tensor
    white: Tensor
    wary: Tensor
    grid: Grid
    resolved: bool

    def chi2(self, loss: FeatureLoss) -> float:
        return float((self.white @ (self.means - loss.target)).square().sum())


def forecast(ensemble: Ensemble, theta: Tensor, grid: Grid, misfit: float | None) -> Forecast:
    """The means with the step's error taken out. `misfit` is the χ² per degree of freedom of a model that is wrong.

    Without it, the model gives the data's covariance: better than the data do, and independently of their means. With
    it, the data's own is used, and less precision is needed.
    """
    modelled, own = ensemble.covariances(theta, grid)
    omega = own if misfit else modelled
    wary = omega if ensemble.task.same else omega.lerp(own, WARY)
    finer = ensemble.correction(theta, grid, whitener(omega) / (misfit or 1) ** 0.5)
    means = ensemble.means(theta[None], grid)[0] + finer.change
    return Forecast(
        means, whitener(omega + finer.covariance), whitener(wary + finer.covariance), finer.grid, finer.resolved
    )
