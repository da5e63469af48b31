"""The test of a model against the snapshots, as a whole and at each time and coordinate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from snapsde.linalg import colouring, whitener
from snapsde.losses.features import Features

JOINT = -1
"""In place of a coordinate: how the coordinates vary together."""


@dataclass(frozen=True)
class GoodnessOfFit:
    """A χ² test. Against the scatter of replicates, which has `between` degrees of freedom, chi2 / dof is an F ratio.

    `places` are (snapshot, coordinate, p-value, chi2 / dof). `edge` is the p-value of a sharp edge in the data that the
    model passes, if that is decisive.
    """

    chi2: float
    dof: int
    between: int = 0
    places: tuple[tuple[int, int, float, float], ...] = ()
    edge: float = 1.0

    LEVEL = 0.05

    @property
    def p_value(self) -> float | None:
        return None if (p := self._p_value) is None else min(p, self.edge)

    @property
    def _p_value(self) -> float | None:
        if self.dof < 1:
            return None
        if self.between:
            from scipy.special import fdtrc  # Slow to import.

            return float(fdtrc(self.dof, self.dof * self.between, self.chi2 / self.dof))
        half_dof, half_chi2 = torch.tensor([self.dof, self.chi2], dtype=torch.float64) / 2
        return float(torch.special.gammaincc(half_dof, half_chi2))

    @property
    def rejected(self) -> bool:
        return self.p_value is not None and self.p_value < self.LEVEL

    @property
    def misfit(self) -> float:
        """The factor by which variances are widened."""
        return max(self.chi2 / self.dof, 1.0) if self.rejected else 1.0

    def __str__(self) -> str:
        if self.p_value is None:
            return "no degrees of freedom are left to test the model"
        p = f"p = {self.p_value:.2g}" if self.p_value > 1e-15 else "p < 1e-15"
        if self.p_value != self._p_value:
            return f"by the data's sharp edges, {p}"
        if self.between:
            dofs = f"{self.dof} and {self.dof * self.between}"
            return f"F = {self.chi2 / self.dof:,.2f} against the replicates' scatter, on {dofs} degrees of freedom, {p}"
        return f"chi-squared {self.chi2:,.1f} on {self.dof} degrees of freedom, {p}"


def tested(chi2: float, dof: int, deviations: Tensor | None) -> GoodnessOfFit:
    """Of a whitened residual, whose covariance the outer products of the replicates' `deviations` (G, K) sum to.

    A few replicates cannot give that matrix, but they give its trace, and about how many directions share it (Box,
    1954, with the correction of Huynh and Feldt, 1976).
    """
    if deviations is None or dof < 1:
        return GoodnessOfFit(chi2, dof)
    gram, between = deviations @ deviations.T, len(deviations) - 1
    total = max(float(gram.trace()), 1e-100)
    seen = total**2 / max(float(gram.square().sum()), 1e-200)
    directions = ((between + 1) * seen - 2) / max(between - seen, 1e-9) if between > 1 else 1
    directions = round(min(max(directions, 1), dof))
    return GoodnessOfFit(chi2 / total * directions, directions, between)


def located(
    test: GoodnessOfFit,
    features: Sequence[Features],
    white: Tensor,
    residual: Tensor,
    deviations: Tensor | None,
    snapshots: Sequence[int],
    dim: int,
) -> GoodnessOfFit:
    """With a test of each coordinate's own features in each snapshot, and of what the products add to those.

    The features are of those `snapshots`, which have `dim` coordinates. Nothing here is whitened.
    """
    root, places = colouring(white).T, []
    each = torch.arange(len(residual), device=residual.device).split([phi.size for phi in features])
    for j, (phi, own) in enumerate(zip(features, each, strict=True)):
        own = own[: phi.size - phi.counted]
        singles, omega = len(phi.kept), root[:, own].T @ root[:, own]
        eye, single = torch.eye(len(own)).to(omega), whitener(omega[:singles, :singles])
        views = {i: eye[:singles][phi.kept % dim == i] for i in range(dim)}
        if singles < len(own):
            views[JOINT] = eye[singles:] - omega[singles:, :singles] @ single.T @ single @ eye[:singles]
        for i, view in views.items():
            view = whitener(view @ omega @ view.T) @ view
            part = tested(
                float((view @ residual[own]).square().sum()),
                len(view),
                None if deviations is None else deviations[:, own] @ view.T,
            )
            if part.p_value is not None and part.p_value >= 0:
                places.append((snapshots[j], i, part.p_value, part.chi2 / part.dof))
    return replace(test, places=tuple(places))
