"""A fit that is interrupted, and goes on from its checkpoint, is the unbroken fit bit for bit."""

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
    unbroken, losses = {}, []
    whole = snapsde.fit(data, sde, method=method, progress=lambda now: unbroken.update({now.step: now.loss}))
    keeper = Interrupting(str(tmp_path), "fit", 0, pytest.fail)
    for _ in range(whole.findings.steps // keeper.every):
        with pytest.raises(KeyboardInterrupt):
            snapsde.fit(data, sde, method=method, checkpoint=keeper, progress=lambda now: losses.append(now.loss))
    resumed = snapsde.fit(data, sde, method=method, checkpoint=keeper, progress=lambda now: losses.append(now.loss))
    assert losses == list(unbroken.values())
    assert torch.equal(resumed.theta, whole.theta)
    assert replace(resumed.findings, seconds=0) == replace(whole.findings, seconds=0)


def test_a_damaged_checkpoint_or_an_unwritable_place_costs_only_a_warning(tmp_path):
    warnings = []
    (tmp_path / "fit.safetensors").write_bytes(b"torn")
    assert Keeper(str(tmp_path), "fit", 0, warnings.append).load() is None
    Keeper(str(tmp_path / "fit.safetensors"), "fit", 0, warnings.append).save({"a": torch.ones(1)})
    assert ["cannot be read" in warnings[0], "cannot be written" in warnings[1]] == [True, True]
