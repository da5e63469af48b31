"""The few terms of a polynomial drift that the data need."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from snapsde.estimators.estimator import Estimator
from snapsde.estimators.likelihood import Likelihood
from snapsde.estimators.matching import Matching
from snapsde.estimators.moments import Moments
from snapsde.inference.error_bars import WRONG
from snapsde.inference.estimate import Estimate
from snapsde.inference.selection import Marks, Selection
from snapsde.rng import Stream

SLAB = 3.0
"""Beforehand, a term that belongs may be so many times as large as its coordinate's whole drift."""
ROUNDS = 5
NEAR = 30.0
"""For each term that is kept: a change in χ² over which the linear model holds."""


def _selected(
    by: Estimator, theta: Tensor, along: Tensor, design: Tensor, residual: Tensor, before: Marks | None = None
) -> tuple[Tensor, Marks, Tensor]:
    """The best θ with the likeliest terms, which those are, and each one's probability.

    The whitened `residual` at θ changes by the columns of the `design` for a step `along` each of some directions.
    """
    space, dynamics = by.space, by.space.dynamics
    slots, p, values = dynamics.slots[0], len(dynamics.names), dynamics.report(theta)
    to_values = torch.block_diag(dynamics.report_jacobian(theta), torch.eye(len(theta) - p).to(theta))
    from_values = torch.linalg.inv(to_values / (rows := to_values.abs().amax(1, keepdim=True))) / rows.T
    metric = torch.block_diag(space.metric(theta), torch.eye(len(theta) - p).to(theta))
    slab = SLAB * ((metric @ from_values) * from_values).sum(0).clamp(min=1e-300).rsqrt()
    sizes = space.field(dynamics.drift, theta[slots]).square().mean(0).sqrt().clamp(min=1)
    slab[slots] *= sizes.repeat_interleave(len(slots) // len(sizes))
    design = design @ torch.linalg.pinv(along) @ (from_values * slab)
    now = torch.zeros_like(theta).index_copy(0, slots, values[slots]) / slab
    optional = np.isin(np.arange(len(theta)), slots.cpu())
    problem = Selection.of(design.cpu().numpy(), (design @ now - residual).cpu().numpy(), optional)
    starts = [optional | True, ~optional, *([] if before is None else [before])]
    kept, chances = problem.sampled(starts, np.random.default_rng(int(by.seed.of(Stream.POSTERIOR))))
    step = theta.new_tensor(problem.weights(kept)) - now
    return space.clipped(theta + from_values @ (slab * step)), kept, theta.new_tensor(chances)


def _with_inclusion(found: Estimate, kept: Marks, chances: Tensor) -> Estimate:
    dynamics = found.experiment.dynamics
    terms = [(dynamics.names[i], float(chances[i]), bool(kept[i])) for i in dynamics.slots[0].tolist()]
    dropped = frozenset(name for name, _, own in terms if not own)
    inclusion = tuple((name, chance) for name, chance, _ in terms)
    return replace(found, inclusion=inclusion, dropped=dropped, undetermined=found.undetermined - dropped)


def _dropped(kept: Marks) -> list[int]:
    return np.flatnonzero(~kept).tolist()


class SparseMoments(Moments):
    enough = WRONG
    """The fit of all the terms need only come near."""

    def _finished(self, matching: Matching, theta: Tensor, misfit: float) -> Estimate:
        """The terms are chosen again from each new fit, since the linear model is truest near the answer."""
        kept, own = None, matching
        for _ in range(ROUNDS):
            along, design, residual = matching.linearised(theta, misfit)
            before, (moved, kept, chances) = kept, _selected(self, theta, along, design, residual, kept)
            own = replace(matching, space=(sparse := self.pinning(_dropped(kept))).space)
            if before is not None and (before == kept).all():
                theta = moved
                break
            near = (design @ torch.linalg.pinv(along) @ (moved - theta)).square().sum() < NEAR * kept.sum()
            misfit, theta = (misfit, moved) if near else own.search(moved)
        return _with_inclusion(Moments._finished(sparse, own, theta, misfit), kept, chances)  # type: ignore[arg-type]


class SparseLikelihood(Likelihood):
    def minimise(self, first: Sequence[Tensor]) -> Estimate:
        """The likelihood of all the terms is taken to be Gaussian."""
        if not (uncertainty := (whole := super().minimise(first)).uncertainty):
            return whole
        errors, p = torch.cat([uncertainty.known, uncertainty.vague], 1), len(whole.theta)
        along = errors if errors.shape[1] <= p else torch.linalg.qr(errors.T).R.T
        eye = torch.eye(along.shape[1]).to(along)
        theta, kept, chances = _selected(self, whole.theta, along, eye, 0 * eye[0])
        return _with_inclusion(Likelihood.minimise(self.pinning(_dropped(kept)), [theta]), kept, chances)
