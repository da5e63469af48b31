"""Sums over pairings, against brute force."""

from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from snapsde.losses import pairings
from snapsde.losses.assignment import best
from snapsde.losses.markov_chain import draws
from snapsde.losses.pairings import Links, bethe, covariance, likeliest

seeds = st.integers(0, 10**6)


def links_of(mask):
    rows, columns = torch.tensor(np.array(np.nonzero(mask)))
    return Links(rows, columns, tuple(torch.zeros(size, dtype=torch.long) for size in mask.shape))


def enumerated(odds):
    """The sum over all partial pairings, and each link's chance."""
    (n, m), total, chances = odds.shape, 0.0, np.zeros_like(odds)
    for partners in set(permutations([*range(m), *[-1] * n], n)):
        pairs = [(i, j) for i, j in enumerate(partners) if j >= 0]
        total += (weight := np.prod([odds[pair] for pair in pairs]))
        for pair in pairs:
            chances[pair] += weight
    return total, chances / total


def permanent(matrix):
    return matrix[np.arange(len(matrix)), list(permutations(range(len(matrix))))].prod(1).sum()


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(pairings, "SETTLED", 1e-13)
    monkeypatch.setattr(pairings, "MOST_ROUNDS", 2000)


@given(seeds, st.integers(2, 6), st.floats(0.1, 3))
def test_the_bethe_permanent_lies_within_its_proven_bounds(seed, n, spread):
    """perm / √2ⁿ <= Bethe <= perm (Gurvits; Anari and Rezaei). Large odds leave no point unpaired."""
    logs = np.random.default_rng(seed).normal(0, spread, (n, n))
    found = bethe(links_of(np.ones((n, n))), torch.tensor(logs.ravel() + 40)).log_sum - 40 * n
    assert -0.05 < np.log(permanent(np.exp(logs))) - found < n * np.log(2) / 2 + 0.05


def test_the_bethe_permanent_of_equal_entries_has_its_closed_form():
    n = 7
    found = bethe(links_of(np.ones((n, n))), torch.full((n * n,), 40.0).double()).log_sum - 40 * n
    assert found == pytest.approx(n * np.log(n) + n * (n - 1) * np.log(1 - 1 / n), abs=1e-3)


@pytest.mark.parametrize(("shape", "level"), [((4, 4), 9.0), ((4, 3), 3.0), ((3, 4), 0.0)])
def test_the_chain_draws_each_link_as_often_as_brute_force_says(shape, level):
    """Many copies of one small problem run side by side. At the highest level, every point is paired."""
    rng, copies = np.random.default_rng(0), 200
    odds = np.exp(rng.normal(level, 1, shape)) * (rng.random(shape) < 0.85)
    links, log_odds = links_of(np.kron(np.eye(copies), odds > 0)), torch.tensor(np.tile(np.log(odds[odds > 0]), copies))
    drawn = draws(links, log_odds, best(links, log_odds).chances.nonzero()[:, 0], 220, 6, rng)[20:].flatten()
    seen = (drawn[drawn < len(log_odds)] % (odds > 0).sum()).bincount() / (200 * copies)
    np.testing.assert_allclose(seen, enumerated(odds)[1][odds > 0], atol=0.015)


def test_on_a_tree_the_sum_is_exact(patient):
    mask = np.array([[1, 1, 0, 0], [0, 1, 1, 1], [0, 0, 0, 1]])
    odds = mask * np.random.default_rng(0).lognormal(1, 2, mask.shape)
    found, (total, chances) = bethe(links_of(mask), torch.tensor(odds[mask > 0]).log()), enumerated(odds)
    assert found.log_sum == pytest.approx(np.log(total))
    np.testing.assert_allclose(found.chances, chances[mask > 0], atol=1e-9)


@pytest.mark.parametrize(("dim", "move"), [(3, 0.8), (8, 1.5)])
def test_chances_are_nearer_the_exact_ones_than_sinkhorn_s_or_the_best_pairing_s(dim, move):
    rng, errors, n = np.random.default_rng(0), [], 7
    for _ in range(20):
        x = rng.normal(size=(n, dim))
        kernel = np.exp(-((x[:, None] - rng.normal(x, move)) ** 2).sum(2) / (2 * move**2))
        minors = [[permanent(np.delete(np.delete(kernel, i, 0), j, 1)) for j in range(n)] for i in range(n)]
        scaled, links, logs = kernel.copy(), links_of(kernel), torch.tensor(np.log(kernel).ravel() + 60)
        for _ in range(500):
            scaled = (scaled / scaled.sum(1, keepdims=True)).T
        found = bethe(links, logs).chances.numpy(), scaled.ravel(), best(links, logs).chances.numpy()
        errors.append([np.abs(each - (kernel * minors).ravel() / permanent(kernel)).sum() / n for each in found])
    ours, sinkhorn, assigned = np.mean(errors, 0)
    assert ours < min(0.25, 0.85 * sinkhorn, assigned / 2), (ours, sinkhorn, assigned)


def test_chances_and_covariance_are_the_sum_s_derivatives(patient):
    rng, links = np.random.default_rng(1), links_of(np.ones((6, 8)))
    logs, scores = torch.tensor(rng.normal(1, 1.5, 48)), torch.tensor(rng.normal(size=(48, 3)))

    def log_sum(theta):
        return bethe(links, logs + scores @ torch.tensor(theta)).log_sum

    chances, h = bethe(links, logs).chances, 1e-3 * np.eye(3)
    curvature = [[log_sum(a + b) - log_sum(a - b) - log_sum(b - a) + log_sum(-a - b) for a in h] for b in h]
    np.testing.assert_allclose(chances @ scores, [(log_sum(a) - log_sum(-a)) / 2e-3 for a in h], atol=1e-5)
    np.testing.assert_allclose(covariance(links, chances, scores), np.array(curvature) / 4e-6, atol=1e-4)


@given(seeds, st.integers(1, 9), st.integers(1, 9))
def test_the_best_pairing_is_scipy_s_dense_one(seed, n, m):
    logs = np.random.default_rng(seed).normal(1, 2, (n, m))
    gains = logs.clip(min=0)
    found = best(links_of(np.ones((n, m))), torch.tensor(logs.ravel()))
    assert found.log_sum == pytest.approx(gains[linear_sum_assignment(-gains)].sum(), abs=1e-3)


@given(seeds, st.integers(1, 9), st.integers(1, 9))
def test_the_likeliest_links_are_the_greedy_ones(seed, n, m):
    links = links_of(np.ones((n, m)))
    chances = bethe(links, torch.tensor(np.random.default_rng(seed).normal(2, 2, n * m))).chances
    unpaired, greedy = 1 - chances.view(n, m).sum(1), []
    for e in chances.argsort(descending=True).tolist():
        if chances[e] > unpaired[e // m] and all(e // m != other // m and e % m != other % m for other in greedy):
            greedy.append(e)
    assert sorted(likeliest(links, chances).tolist()) == sorted(greedy)
