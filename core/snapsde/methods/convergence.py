"""Whether a run of Adam had settled when its steps ran out."""

import torch
from torch import Tensor

CREEP = 0.01
"""In the frame: a steady move this large over the second half of a run means that it was cut short."""
SWING = 0.2
"""In the frame: far more than chance moves a variable that has settled."""


def creeping(trail: Tensor) -> bool:
    """Whether a variable moved one way in every late stage, along a valley too flat to show in the loss."""
    moves = trail[len(trail) // 2 :].diff(dim=0)
    return bool((((moves > 0).all(0) | (moves < 0).all(0)) & (moves.sum(0).abs() > CREEP)).any())


def swinging(trail: Tensor) -> bool:
    """Whether a variable still ranged widely in the second half of a run, as against a critic that it outruns."""
    late = trail[len(trail) // 2 :]
    return bool((late.amax(0) - late.amin(0) > SWING).any())


def levelled(losses: Tensor, slack: float) -> bool:
    """Whether the last fifth of the run gained at most `slack` times chance and 1% of what the whole run gained."""
    fifth = len(losses) // 5
    if fifth < 20:
        return False
    before, last = losses[-2 * fifth : -fifth], losses[-fifth:]
    chance = 2 * torch.sqrt((before.var() + last.var()) / fifth)
    return bool(before.mean() - last.mean() <= slack * (chance + 0.01 * (losses[:5].mean() - last.mean())))
