"""The best pairing alone, in place of the sum over them: Hathcock et al., eq. 10."""

import torch
from torch import Tensor

from snapsde.losses.pairings import Beliefs, Links

PRECISION = 1e-4
"""Costs are whole multiples of this, because the solver can circle for long among nearly equal ones."""


def best(links: Links, log_odds: Tensor, messages: Tensor | None = None) -> Beliefs:
    """A linear assignment, in which each row may also take a column of its own, at even odds."""
    from scipy.sparse import csr_array  # Slow to import.
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    (n, m), useful = links.shape, log_odds > 0
    gains, own = torch.cat([log_odds[useful], log_odds.new_zeros(n)]), torch.arange(n)
    places = (
        torch.cat([links.rows[useful], own]).int().numpy(),
        torch.cat([links.columns[useful], m + own]).int().numpy(),
    )
    costs = csr_array((((gains.max() - gains) / PRECISION).round().numpy() + 1, places), (n, m + n))
    partners = torch.from_numpy(min_weight_full_bipartite_matching(costs)[1])
    chosen = partners[links.rows] == links.columns
    return Beliefs(float(log_odds[chosen].sum()), chosen.double(), log_odds[:0])
