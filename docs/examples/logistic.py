"""A drift of your own: each coordinate grows logistically, at the rate r, towards the capacity K."""

import snapsde


class Logistic(snapsde.Term):
    names = ("r", "K")

    def bind(self, theta, covariates):
        r, capacity = theta.T[..., None, None]  # θ is (B, 2), for B trial values at once.
        return lambda x, t, population: r * x * (1 - x / capacity)  # x is (B, d, n).
