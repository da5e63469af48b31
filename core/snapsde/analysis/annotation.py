"""A fit's answers as entries of an AnnData, under the keys that scanpy, scVelo and CellRank read."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from snapsde.analysis.fate_map import FateMap
from snapsde.analysis.fates import COMMITTED
from snapsde.analysis.influence import Variables
from snapsde.data import embeddings
from snapsde.data.readers import Cells
from snapsde.errors import InputError
from snapsde.results.fit import Fitted

MOST_VALUES = 2**27
"""Of a layer of genes' velocities, which is dense."""
TERMINAL = 30
"""The cells that stand for each fate in CellRank, as many as it takes itself."""
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#56B4E9", "#CC79A7", "#000000")
LEDGER = "snapsde_written"

Entries = dict[tuple[str, str], Any]
"""By their part, such as obs, and their key."""


def of_motion(fit: Fitted, adata: Any, cells: Cells, key: str) -> Entries:
    """With no times, the drift is that at the first."""
    x, when = cells.points, cells.times
    drift, errors = np.empty(x.shape), np.empty(x.shape)
    for t in [None] if when is None else np.unique(when).tolist():
        rows = slice(None) if when is None else when == t
        drift[rows], errors[rows] = fit.drift(x[rows], t), fit.drift_stderr(x[rows], t)
    found: Entries = {
        ("obsm", f"X_{key}"): x,
        ("obsm", f"velocity_{key}"): drift,
        ("obsm", f"velocity_{key}_stderr"): errors,
        ("obs", f"{key}_growth"): fit.growth(x),
        ("obs", f"{key}_growth_stderr"): fit.growth_stderr(x),
    }
    scale = fit.dynamics.frame.scale.numpy().T
    for name in (name for name in embeddings.NAMES if f"X_{name}" in adata.obsm):
        places = np.asarray(adata.obsm[f"X_{name}"])
        found["obsm", f"{key}_velocity_{name}"] = embeddings.Embedding.of(x / scale, places).moves(
            x / scale, drift / scale
        )
    places = adata.var_names.str.strip().get_indexer_for(genes := fit.preparation.columns)
    if len(places) == len(genes) and (places >= 0).all() and adata.n_obs * adata.n_vars <= MOST_VALUES:
        layer = np.full(adata.shape, np.nan, np.float32)
        layer[:, places] = drift / scale @ Variables.of(fit, genes).outward.numpy().T
        found["layers", f"{key}_velocity"] = layer
    return found


def of_fates(fates: FateMap, key: str) -> Entries:
    """A cell after the time of the fates has none."""
    p, found = fates.probabilities, Entries()
    for name in p:
        label = f"{key}_fate_{name}".replace("/", "_")  # A slash would make a group in an h5ad file.
        found["obs", label], found["obs", f"{label}_stderr"] = p[name].to_numpy(), fates.stderr[name].to_numpy()
    tables = {"fates": p, "fates_low": fates.low, "fates_high": fates.high, "ancestors": fates.ancestors}
    found |= {
        ("obsm", f"{key}_{name}"): table.rename(columns=lambda name: name.replace("/", "_"))
        for name, table in tables.items()
    }
    found["obs", f"{key}_fate"] = pd.Categorical(p.idxmax(axis=1).where(p.max(axis=1) > 0.5), p.columns)
    return found | {("obs", f"{key}_commitment"): fates.commitment.to_numpy(), ("uns", f"{key}_drivers"): fates.drivers}


def of_cellrank(fates: FateMap) -> Entries:
    """Its terminal states are the latest cells that have committed. It needs fates that sum to 1."""
    p = fates.probabilities.loc[:, lambda table: table.any()]
    if not np.allclose(p.sum(axis=1), 1, atol=1e-3):
        return {}
    codes, values = np.full(len(p), -1), p.to_numpy()
    for k, own in enumerate(values.T):
        last = np.lexsort((own, fates.fates.when * (own > COMMITTED), own > COMMITTED))[-TERMINAL:]
        codes[last[values[last].argmax(1) == k]] = k
    return {
        ("obsm", "lineages_fwd"): values / values.sum(1, keepdims=True),
        ("obs", "term_states_fwd"): pd.Categorical.from_codes(codes, p.columns),
        ("uns", "term_states_fwd_colors"): np.resize(COLOURS, p.shape[1]),
    }


def write(adata: Any, own: Entries, shared: Entries, key: str, overwrite: bool) -> None:
    """All of `own` or nothing. The `shared` entries have other tools' names, and are left out if any is taken.

    What an earlier call wrote under this `key` is replaced.
    """
    ledger = dict(adata.uns.get(LEDGER, {}))
    before = {tuple(name.split(":", 1)) for name in ledger.get(key, ())}

    def taken(entries: Entries) -> str:
        there = [place for place in entries if place[1] in getattr(adata, place[0]) and place not in before]
        return ", ".join(f"{part}[{name!r}]" for part, name in there) * (not overwrite)

    if names := taken(own):
        raise InputError(f"The cells already have {names}. Choose another key=, or give overwrite=True.")
    if names := taken(shared):
        warnings.warn(
            f"The cells already have {names}, which were kept. To replace them, give overwrite=True.",
            RuntimeWarning,
            stacklevel=3,
        )
    entries = own if names else own | shared
    for part, name in before - entries.keys():
        if name in getattr(adata, part):
            del getattr(adata, part)[name]
    for (part, name), values in entries.items():
        getattr(adata, part)[name] = values
    written = [":".join(place) for place in entries]
    ledger = {other: [name for name in names if name not in written] for other, names in ledger.items()}
    adata.uns[LEDGER] = ledger | {key: written}
