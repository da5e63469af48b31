"""A fit that is interrupted, and goes on from its checkpoint, is the unbroken fit bit for bit."""

from contextlib import suppress
from dataclasses import replace

import pytest
import torch

import snapsde
from snapsde.problems import problem
from snapsde_sweeps.checkpoints import Keeper

STEPS = 40


class Interrupting(Keeper):
    """Saves every so many steps, and is then interrupted."""

    every, calls = 7, 0

    def due(self):
        self.calls += 1
        return self.calls % self.every == 0

    def save(self, state):
        super().save(state)
        raise KeyboardInterrupt


def assert_unchanged_by_interruptions(folder, data, sde, **options):
    unbroken, told, keeper = [], {}, Interrupting(str(folder), "fit", 0, pytest.fail)
    whole = snapsde.fit(data, sde, progress=lambda now: unbroken.append((now.step, now.loss)), **options)
    for _ in range(99):
        with suppress(KeyboardInterrupt):
            resumed = snapsde.fit(
                data, sde, checkpoint=keeper, progress=lambda now: told.update({now.step: now.loss}), **options
            )
            break
    assert keeper.calls >= 3 * keeper.every
    assert list(told.items()) == unbroken
    assert torch.equal(resumed.theta, whole.theta)
    assert replace(resumed.findings, seconds=0) == replace(whole.findings, seconds=0)
    return keeper.calls, whole


@pytest.mark.parametrize(
    ("name", "drift", "settings"),
    [
        ("wgan", "cubic", {"bound": 2.0}),
        ("wgan-conditional", "neural", {}),
        ("moments", "neural", {"order": 3}),
        ("sliced", "neural", {"published": True, "step": 0.1}),
    ],
)
def test_interruptions_change_no_number(name, drift, settings, tmp_path):
    data, sde = problem("double-well").observe(300, 0), snapsde.SDE(drift)
    method = replace(snapsde.preset(name, sde.parametric), steps=STEPS, batch=64, **settings)
    assert assert_unchanged_by_interruptions(tmp_path, data, sde, method=method)[0] == STEPS, "no step is done twice"


def test_pairings_goes_on_from_its_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(Interrupting, "every", 19)
    data = problem("rough-wells", fields={"snapshots": 8}).observe(12, 0, True)
    options = {"method": "pairings", "same_particles": True, "steps": 120, "settings": {"batch": 32}}
    calls, whole = assert_unchanged_by_interruptions(tmp_path, data, snapsde.SDE("neural"), **options)
    assert (calls, whole.findings.refusal) == (71, "")  # One step is by BFGS.


def test_a_fit_that_runs_adam_twice_resumes_each_run_from_its_own_state(tmp_path):
    """The second run holds a parameter at its bound."""
    data, options = (
        problem("drifting-brownian").observe(300, 0),
        {"method": "sliced", "steps": 21, "bounds": {"a": (-1, 0.2)}},
    )
    calls, whole = assert_unchanged_by_interruptions(tmp_path, data, snapsde.SDE("a", "s"), **options)
    assert (calls, whole.params["a"]) == (42, pytest.approx(0.2))


@pytest.mark.parametrize(
    ("name", "n", "sde", "options"),
    [
        ("oscillator", 200, snapsde.SDE("x2; m*(1 - x1^2)*x2 - k*x1"), {}),
        ("drifting-brownian", 200, snapsde.SDE("gp"), {}),
        ("rough-wells", 15, snapsde.SDE("linear"), {"same_particles": True}),
    ],
    ids=["Gauss-Newton", "line search", "BFGS"],
)
def test_every_optimiser_goes_on_from_its_checkpoint(name, n, sde, options, tmp_path, monkeypatch, few_paths):
    monkeypatch.setattr(Interrupting, "every", 1 if options else 3)
    data = problem(name, fields={"snapshots": 8} if options else {}).observe(n, 0, bool(options))
    calls, whole = assert_unchanged_by_interruptions(tmp_path, data, sde, **options)
    assert calls == whole.findings.steps, "no step is done twice"


def test_a_damaged_checkpoint_or_an_unwritable_place_costs_only_a_warning(tmp_path):
    warnings = []
    (tmp_path / "fit.safetensors").write_bytes(b"torn")
    assert Keeper(str(tmp_path), "fit", 0, warnings.append).load() is None
    Keeper(str(tmp_path / "fit.safetensors"), "fit", 0, warnings.append).save({"a": torch.ones(1)})
    assert ["cannot be read" in warnings[0], "cannot be written" in warnings[1]] == [True, True]
