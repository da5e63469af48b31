"""Error bars and a test of the model, from the curvature of the likelihood.

The information is what known pairs would give, less the variance of their score over the pairings (Louis, 1982).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Self

import torch
from torch import Tensor

from snapsde.inference.goodness import GoodnessOfFit
from snapsde.inference.uncertainty import Uncertainty
from snapsde.linalg import whitener
from snapsde.losses.pairings import covariance, doubtful
from snapsde.objectives.block import Block, lost
from snapsde.objectives.likelihood import Known, Unknown
from snapsde.objectives.transition_density import Gaussians, TransitionDensity, Transitions, features
from snapsde.rng import Seed, Stream

PAIRS = 16
"""Antithetic pairs of paths from each start, which measure how far the true transition is from Gaussian."""
ENTRIES = 2**22
"""Of the slopes that are held at once."""
TRANSITIONS_PER_PROBE = 30
"""With fewer, chance in the observed information makes the test reject too often."""
NEW = 1e-4
"""A probe with less than this share of its information outside the model's reach tests nothing."""
DRAWS_PER_FRESH = 2
"""So many of the chain's pairings are worth an independent one. Their noise counts in the score's variance."""
FAINT = 0.05
"""Newton's method takes no direction to have less than this share of the information of known pairs."""
NULL = 1e-6
"""Every direction is granted this share of its parameters' information, so that one with none is seen to be vague."""
VAGUE = 10
"""A direction is determined if it has the information of this many known transitions."""


@dataclass(frozen=True, eq=False)
class Information:
    """Along the named parameters' directions, the turnover, and then some probes.

    `complete` is the information with known pairs and `observed` with these. `variance` is the score's. `bias` is the
    score that the fitted equation's own paths would have, because its transition is not quite Gaussian.
    """

    complete: Tensor
    observed: Tensor
    variance: Tensor
    score: Tensor
    bias: Tensor

    @classmethod
    def of(
        cls, pairing: Known, density: TransitionDensity, x: Tensor, basis: Tensor, turnover: bool, seed: Seed
    ) -> Self:
        rng, q, d = seed.of(Stream.TRANSITION_BIAS).on(x.device), basis.shape[1], pairing.transitions.z.shape[1]
        end = float((pairing.transitions.t + pairing.transitions.gap).max())
        earlier = pairing.earlier(density, x).nan_to_num(0, 0, 0)
        width = q + 1 + _probes(pairing.transitions[:1], earlier[:1], end).shape[2]
        complete, missing, noise, products = torch.zeros(4, width, width, dtype=torch.float64)
        score, bias = torch.zeros(2, width, dtype=torch.float64)
        # Beside a wall the law is far from Gaussian, so only simulation gives the variance of known pairs' score.
        reflected = density.domain.walled and isinstance(pairing, Unknown)

        def chunks(transitions: Transitions, ahead: Gaussians, earlier: Tensor) -> Iterator[tuple[slice, Tensor]]:
            """Some transitions with their slopes, after adding what needs no links."""
            size, by_model = max(1, ENTRIES // (width * d * (d + 3) // 2)), density.slopes(x, basis, transitions)
            for rows in transitions.cuts(size):
                own, part = torch.nn.functional.pad(by_model(rows), (0, 1)), transitions[rows]
                slopes = torch.cat([own, _probes(part, earlier[rows], end)], 2)
                weighted = (slopes * part.weight[:, None, None]).flatten(0, 1)
                complete.add_(weighted.T @ slopes.flatten(0, 1))
                score.add_(ahead[rows].expected_features(part).flatten() @ weighted)
                if not density.exact:
                    for ends in islice(density.simulated(x, part, rng), PAIRS):
                        phi = features(ahead[rows].whitened(ends)).nan_to_num(0, 0, 0)
                        bias.add_(phi.mean(0).flatten() @ weighted / PAIRS)
                        if reflected:
                            each = (phi[0, :, None] @ slopes)[:, 0]
                            products.add_(each.T * part.weight @ each / PAIRS)
                yield rows, slopes

        if not isinstance(pairing, Unknown):
            ahead = density.at(x, transitions := pairing.transitions)
            for rows, slopes in chunks(transitions, ahead, earlier):
                each = (ahead[rows].expected_features(transitions[rows])[:, None] @ slopes)[:, 0]
                products += each.T @ each
            return cls(complete + (idle := torch.eye(width)[q].diag()), complete + idle, products, score, bias)
        for block, residuals in pairing.by_block(earlier).items():
            ahead, unsure = density.at(x, block.transitions), doubtful(chances := block.chances)
            links = block.links[unsure]
            u, parts = block.deviations(ahead, links), []
            for rows, slopes in chunks(block.transitions, ahead, residuals):
                mine = (links.rows >= rows.start) & (links.rows < rows.stop)
                parts.append(_along(features(u[mine]), links.rows[mine] - rows.start, slopes))
            scores, (slope, information, gain) = torch.cat(parts), _turnover(block, x[-1])
            scores[:, q], complete[q, q] = (
                turnover * (slope[block.gap_of] * block.present)[links.rows],
                complete[q, q] + information,
            )
            score[q], products[q, q] = score[q] + turnover * gain, complete[q, q]
            if block.drawn is None:
                missing += covariance(links, chances[unsure], scores)
            else:
                missing += (spread := _drawn(block, unsure, scores))
                noise += spread * DRAWS_PER_FRESH / len(block.drawn)
        return cls(complete, complete - missing, (products if reflected else complete) - missing + noise, score, bias)

    def newton(self, held: Tensor) -> tuple[Tensor, float]:
        """The best step along the turnover and what is not `held`, and its square in standard errors."""
        own, free = slice(len(held) + 1), ~torch.nn.functional.pad(held, (0, 1))
        white = whitener(self.complete[own, own] * free.outer(free), 1e-12, scaled=True) * free
        shares, axes = torch.linalg.eigh(white @ self.observed[own, own] @ white.T)
        step = white.T @ axes @ (axes.T @ white @ self.score[own] / shares.clamp(min=FAINT))
        return step, float(step @ self.score[own])

    def uncertainty(self, directions: Tensor, transitions: int) -> Uncertainty:
        """`directions` (p, q) are those of this information. The Gaussian transition's bias is one more error."""
        own, faint = slice(directions.shape[1] + 1), min(VAGUE / transitions, 0.1)
        complete = self.complete[own, own]
        white = whitener(complete + NULL * complete.diagonal().diag(), 0, scaled=True)
        shares, axes = torch.linalg.eigh(white @ self.observed[own, own] @ white.T)
        known, along = shares > faint, torch.nn.functional.pad(directions, (0, 1)) @ white.T
        pull = axes.T[known] @ white / shares[known, None]
        variances, mixed = torch.linalg.eigh(pull @ self.variance[own, own] @ pull.T)
        chance = along @ axes[:, known] @ mixed * variances.clamp(min=0).sqrt()
        return Uncertainty(
            torch.column_stack([chance, along @ white @ self.bias[own]]), along @ axes[:, ~known] / faint**0.5
        )

    def test(self, q: int, transitions: int) -> GoodnessOfFit:
        """Rao's score test: whether the likelihood would rise along the probes, after refitting the q directions."""
        each = self._standardised(q, transitions, slice(1, 1 + transitions // TRANSITIONS_PER_PROBE))
        return GoodnessOfFit(float(each.square().sum()), len(each))

    def serial(self, q: int, transitions: int) -> float:
        """The correlation of a particle's successive residuals, in standard errors."""
        return float(self._standardised(q, transitions, slice(1)).sum())

    def _standardised(self, q: int, transitions: int, which: slice) -> Tensor:
        """Independent combinations of some probes' scores. None falls with the first probe's."""
        own, scale = slice(q + 1), self.complete.diagonal().clamp(min=1e-300).rsqrt()
        probes = scale.diag()[q + 1 :][which]

        def beyond(rows: Tensor, metric: Tensor) -> Tensor:
            white = whitener(metric[own, own], 1e-12, scaled=True)
            return rows - torch.nn.functional.pad(rows @ metric[:, own] @ white.T @ white, (0, len(metric) - q - 1))

        new = beyond(probes, self.complete)
        white = whitener(new @ self.complete @ new.T)
        new = beyond(white[white.square().sum(1) < 1 / NEW] @ new, self.observed)
        shares, axes = torch.linalg.eigh(new @ self.variance @ new.T)
        white = whitener(self.complete, scaled=True)
        score = self.score - self.observed @ white.T @ white @ self.bias
        kept = shares > min(VAGUE / transitions, 0.1)
        rows = axes.T[kept] @ new / shares[kept, None].sqrt()
        return rows @ score * torch.where(rows[:, q + 1] < 0, -1, 1)

    def bias_size(self, q: int) -> float:
        """The bias that the Gaussian transition leaves in the first q directions, in squared standard errors."""
        white = whitener(self.complete[:q, :q], scaled=True)
        return float((white @ self.bias[:q]).square().sum()) - len(white) / PAIRS


def lost_at_edges(pairing: Unknown, density: TransitionDensity, x: Tensor) -> GoodnessOfFit:
    """Whether particles are lost at random, and not at the data's edges: Fisher's combination of their ranks."""
    own = pairing.transitions[torch.cat([block.present for block in pairing.blocks])]
    ahead, (low, high) = density.at(x, own), own.z.aminmax(dim=0)
    margin = ((ahead.mean - low).minimum(high - ahead.mean) * ahead.white.diagonal(0, 1, 2)).amin(1)
    missing, rank = (1 - own.weight).clamp(min=0), (margin.argsort().argsort() + 1) / len(own)
    return GoodnessOfFit(float(-2 * missing @ rank.log().double()), 2 * math.ceil(missing.sum()))


def _probes(transitions: Transitions, earlier: Tensor, end: float) -> Tensor:
    """Slopes that a right model has no use for, (n, features, 1 + 10 d).

    The first shifts a whitened residual by the particle's `earlier` one. The rest shift each coordinate by a cubic of
    its start, by its two neighbours and by the time. They change its variance by a quadratic.
    """
    u, d, eye = (transitions.z / 2).tanh(), transitions.z.shape[1], torch.eye(transitions.z.shape[1])
    one, when = torch.ones_like(u), (transitions.t / end)[:, None].expand_as(u)
    both = [(one, u, u**2, u**3, u.roll(1, 1), u.roll(-1, 1), when), (one, u, u**2)]
    shifts, spreads = (torch.cat([shape[:, None] * eye for shape in shapes], 2) for shapes in both)
    pad, shifts = torch.nn.functional.pad, torch.cat([earlier[..., None], shifts], 2)
    return torch.cat([pad(shifts, (0, 0, 0, d * (d + 1) // 2)), pad(spreads, (0, 0, d, d * (d - 1) // 2))], 2)


def _along(phi: Tensor, rows: Tensor, slopes: Tensor) -> Tensor:
    """phi[e] @ slopes[rows[e]] for each link, without copying the slopes."""
    from scipy.sparse import bsr_array  # Slow to import.

    n, count, width = slopes.shape
    if not len(rows):
        return torch.zeros(0, width)
    blocks = bsr_array((phi[:, None].float().numpy(), rows.numpy(), range(len(rows) + 1)), (len(rows), n * count))
    return torch.from_numpy(blocks @ slopes.flatten(0, 1).float().numpy())


def _turnover(block: Block, turnover: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """By the logarithm of the share lost: the slope of a link's log odds in each gap, the information and the score."""
    (before, after), change = block.sizes, block.sizes.amin(0) * lost(turnover)
    kept = block.sizes.amin(0) - change
    curvature = 1 / kept + 1 / (before - kept) + 1 / (after - kept)
    return (
        -curvature * change,
        curvature @ change**2,
        curvature * change @ (kept - block.kept),
    )


def _drawn(block: Block, unsure: Tensor, scores: Tensor) -> Tensor:
    """As `covariance`, from the block's drawn pairings. Gaps are independent, so each has its own sums."""
    assert block.drawn is not None
    places = torch.full((len(unsure) + 1,), len(scores))
    places[:-1][unsure], scores = torch.arange(len(scores)), torch.nn.functional.pad(scores, (0, 0, 0, 1))
    empty = scores.new_zeros(block.sizes.shape[1], scores.shape[1])
    sums = torch.stack([empty.index_add(0, block.gap_of, scores[places[draw]]) for draw in block.drawn]).double()
    deviations = (sums - sums.mean(0)).flatten(0, 1)
    return deviations.T @ deviations / (len(sums) - 1)
