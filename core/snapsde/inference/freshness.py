"""Whether snapshots that are said to show the same particles scatter like fresh samples instead."""

import torch
from torch import Tensor

from snapsde.inference.error_bars import Minimum
from snapsde.inference.goodness import GoodnessOfFit
from snapsde.linalg import whitener

FLOOR = 0.01
"""The share of a fresh sample's variance that is allowed for the simulation's own errors."""
EVIDENCE = 7
"""The logarithm of a likelihood ratio."""
LEVEL = 1e-3
"""They must pass a χ² test as fresh ones at this level, and fail one as the same ones at a tenth of it."""
FRESH = (
    "These look like different particles at each time, so no parameter is given: the snapshots scatter about the "
    "model as independent snapshots would. Leave out --same-particles. If they are the same particles, then the model "
    "is wrong."
)


def looks_fresh(minimum: Minimum) -> bool:
    """By the likelihood of the features' residual under either covariance, with the parameters refitted to each."""
    residual, jacobian = minimum.residual, minimum.model.slopes(minimum.theta).halves.mean(0)
    given_starts, afresh, _ = minimum.ensemble.covariances(minimum.theta)
    loose = whitener(afresh)
    shares, axes = torch.linalg.eigh(loose @ given_starts @ loose.T)
    shares = shares.clamp(FLOOR, 1)

    def chi2(white: Tensor) -> float:
        r, reach = white @ residual, torch.linalg.qr(white @ jacobian).Q
        return float(r @ r - (r @ reach).square().sum())

    fresh, same = chi2(loose), chi2((axes / shares.sqrt()).T @ loose)
    as_fresh, as_same = (GoodnessOfFit(each, len(loose) - jacobian.shape[1]).p_value or 0 for each in (fresh, same))
    return as_fresh > LEVEL > 10 * as_same and (same - fresh + float(shares.log().sum())) / 2 > EVIDENCE
