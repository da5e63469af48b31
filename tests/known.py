"""Fits of equations that are known exactly, for what is asked of a fit afterwards."""

from dataclasses import replace

import numpy as np
import torch

import snapsde
from conftest import CPU
from snapsde.data.frame import Frame
from snapsde.data.particles import Particles
from snapsde.data.preparation import Preparation
from snapsde.estimators.presets import preset
from snapsde.results.findings import Findings, Parameter
from snapsde.simulation.initial import Empirical


def known(sde, start, times=(0.0, 2.0), columns="xyz", preparation=None, counts=(), **parameters):
    """Each parameter is (value, standard error). Its snapshots are its own, and its frame is not the data's units."""
    start = np.asarray(start, float).reshape(len(start), -1)
    d, method = start.shape[1], preset("moments", "standard")
    centre, scale = (torch.linspace(a, b, d).double()[:, None] for a, b in ((0.2, 0.5), (0.8, 1.4)))
    frame = Frame(tuple(columns[:d]), centre, scale, times[0], times[-1] - times[0], floors=counts, counts=counts)
    dynamics = sde.build(frame, method.architecture, times)
    theta, errors = torch.tensor([parameters[name] for name in dynamics.names]).double().view(-1, 2).T
    values = {name: Parameter(*parameters[name]) for name in dynamics.names}
    sizes = (len(start),) * len(times)
    findings = Findings(method, "", "standard", 0, str(CPU), times, sizes, True, 1, 0.1, 0, values, None, ())
    findings = replace(findings, columns=frame.columns, conditions=frame.conditions.single(len(times)))
    initial, preparation = Empirical(0.0, Particles(frame.inward(start))), preparation or Preparation(frame.columns)
    fit = snapsde.Fit(
        dynamics, theta, sde, initial, findings, preparation, (), errors=errors.diag() if values else None
    )
    return replace(fit, seen=tuple(frame.inward(x).float() for x in fit.simulate(start, times)))


def cloud(mean, spread, n=400):
    return np.random.default_rng(0).normal(mean, spread, (n, np.size(mean)))
