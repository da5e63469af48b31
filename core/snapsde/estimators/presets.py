"""Each method's settings, for a budget and a size of data."""

from dataclasses import replace

from snapsde.errors import unknown
from snapsde.estimators.method import LIKELIHOODS, METHODS, Method

BUDGETS = ("quick", "standard", "paper")
PUBLISHED_STEPS = 200_000

_SLICED = Method("sliced", start="learned", loss="sliced", optimiser="adam")
_AS_PUBLISHED = replace(
    _SLICED,
    transition="euler",
    step=0.01,
    steps=PUBLISHED_STEPS,
    batch=1000,
    projections=1000,
    learning_rate=1e-4,
    schedule="constant",
    memory=0.999,
    critic_rate=1e-4,
    critic_width=128,
    width=128,
    depth=3,
    activation="tanh",
    whiten=False,
    published=True,
)


def preset(name: str, parametric: bool, budget: str = "standard", points: float = 1e5, dim: int = 2) -> Method:
    """The settings of method `name` for a model with named parameters only, or for one with a network.

    `points` is the size of a snapshot. More data repay more training, up to 10⁷ points. A loss with no settings of
    its own here, such as a user's `module:Class`, has those of `mmd`.
    """
    if name not in METHODS and ":" not in str(name):
        raise unknown("method", name, METHODS)
    if budget not in BUDGETS:
        raise unknown("budget", budget, BUDGETS)
    if name == "sliced" and budget == "paper":
        return _AS_PUBLISHED
    if name.startswith("wgan") and budget == "paper":
        return replace(_AS_PUBLISHED, name=name, loss=name, momentum=0.5, memory=0.9)
    if name == "moments" and parametric:
        return Method("moments")
    if name in LIKELIHOODS:
        transition, optimiser = "refined" if name == "pairings" else "gaussian", "bfgs" if parametric else "adam"
        method = Method(name, "previous", loss=name, transition=transition, optimiser=optimiser, steps=300)
        steps = {"quick": 200, "standard": 1500, "paper": 15_000}[budget]
        return (
            method if parametric else replace(method, steps=steps, batch=512, learning_rate=0.02, schedule="constant")
        )
    more = (min(max(points, 1e4), 1e7) / 1e5) ** 0.15
    batch, harder = 128 * round(16 * more), (max(dim, 2) / 2) ** 0.2
    if name == "moments":
        order = 6 + 2 * (points >= 5e5) + 2 * (points >= 5e6)  # Only much data resolve the tails.
        method = Method(name, optimiser="adam", order=order, batch=batch, learning_rate=0.03, simplicity=2)
        steps = 1500 * max(more, 1) ** 2
    elif name == "transport":
        method = Method(
            name,
            "previous",
            loss=name,
            optimiser="adam",
            batch=256,
            effort=0.01,
            smoothness=0.001,
            width=64,
            whiten=False,
        )
        steps = 800
    elif name == "sliced":
        method = replace(_SLICED, batch=batch, projections=max(2 * dim, 8), learning_rate=0.03)
        steps = 2000 * more * harder
    elif name.startswith("wgan"):
        rate = max(0.003, 0.006 / harder**2)  # Any faster, and the equation outruns its critics.
        method = replace(_SLICED, name=name, loss=name, batch=256, learning_rate=rate, momentum=0.5, memory=0.9)
        method, steps = replace(method, critic_steps=2, critic_rate=0.003), 2400 * more * harder
    else:
        loss = "sinkhorn" if name == "flow" else name
        size = min(384 if loss == "sinkhorn" else 256, max(int(points), 4))  # Sinkhorn's transports have half of them.
        rate = 0.01 if name == "wasserstein" else 0.03
        method, steps = replace(_SLICED, name=name, loss=loss, batch=size, learning_rate=rate), 1500 * more
        if name == "flow":
            method = replace(method, start="previous", transition="flow")
    if budget == "quick":
        return replace(method, steps=300, batch=min(method.batch, 1024))
    return replace(method, steps=int(round(steps, -1)) * (10 if budget == "paper" else 1))
