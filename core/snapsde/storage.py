"""A fit's folder. docs/fitting.md describes the format."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path

import pandas as pd
import safetensors.torch
import torch
from torch import Tensor

from snapsde.errors import InputError
from snapsde.findings import Findings, Parameter
from snapsde.methods.presets import Method
from snapsde.methods.task import GoodnessOfFit
from snapsde.model.dynamics import Dynamics
from snapsde.model.frame import Frame
from snapsde.model.initial import Empirical, Generative, InitialLaw, Mixture
from snapsde.model.module import UserModule
from snapsde.model.sde import SDE

FORMAT = 1
RESULT, TENSORS, REPORT, TRACKS = "result.json", "model.safetensors", "report.html", "tracks.csv"

_OBSERVED = ("noise", "measurement_noise", "window")
_PLAIN = [field.name for field in fields(Findings) if field.name not in ("method", "parameters", "test", "warnings")]


def encode(
    sde: SDE,
    dynamics: Dynamics,
    theta: Tensor,
    initial: InitialLaw,
    findings: Findings,
    tracks: pd.DataFrame | None,
    score: Tensor | None,
) -> dict[str, bytes]:
    frame, test = dynamics.frame, findings.test
    tensors = {"theta": theta, "centre": frame.centre, "scale": frame.scale} | (
        {} if score is None else {"score": score}
    )
    if isinstance(initial, Empirical):
        tensors["points"] = initial.points
    else:
        tensors["mixture" if isinstance(initial, Mixture) else "generator"] = initial.weights
    for role, module in _modules(dynamics).items():  # Buffers and frozen weights are not in θ.
        tensors |= {f"{role}.{name}": value for name, value in module.state_dict().items()}
    blob = safetensors.torch.save({name: value.contiguous().clone() for name, value in tensors.items()})
    result = {
        "format": FORMAT,
        "method": findings.method.name,
        "parameters": {name: {**asdict(p), "identified": p.identified} for name, p in findings.parameters.items()},
        "goodness_of_fit": {"p_value": test.p_value, "rejected": test.rejected, **asdict(test)}
        if test
        else {"p_value": None},
        "warnings": findings.verdicts,
        "notes": findings.warnings,
        **{name: getattr(findings, name) for name in _PLAIN},
        "settings": asdict(findings.method),
        "model": {
            "drift": sde.drift if isinstance(sde.drift, str) else None,
            "diffusion": sde.diffusion if isinstance(sde.diffusion, str) else None,
            **{name: getattr(sde, name) for name in _OBSERVED},
            "columns": frame.columns,
            "origin": frame.origin,
            "span": frame.span,
            "initial_time": initial.time,
            "sha256": hashlib.sha256(blob).hexdigest(),
        },
    }
    files = {} if tracks is None else {TRACKS: tracks.rename(columns=inert).to_csv(index=False).encode()}
    return files | {TENSORS: blob, RESULT: json.dumps(result, indent=2, allow_nan=False).encode() + b"\n"}


def inert(cell: object) -> object:
    """A spreadsheet would run `-k*x` as its own formula. A leading space keeps it text, and reads back the same."""
    return f" {cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def _modules(dynamics: Dynamics) -> dict[str, torch.nn.Module]:
    terms = {"drift": dynamics.drift, "diffusion": dynamics.diffusion}
    return {role: term.module for role, term in terms.items() if isinstance(term, UserModule)}


def check_free(folder: Path) -> None:
    """Refuses a folder that cannot be written, or that holds something other than a fit."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write to {folder}: {nearest} is not a writable folder.")
    names = {path.name for path in folder.glob("[!.]*")}
    if names and not {RESULT, TENSORS} <= names:
        raise InputError(f"{folder} holds something other than a fit. Choose another folder.")


def write(folder: Path, files: Mapping[str, bytes]) -> None:
    """Replaces nothing until every file has been written whole."""
    check_free(folder)
    stale = TRACKS not in files and _has_tracks(folder)
    if TRACKS in files and (folder / TRACKS).exists() and not _has_tracks(folder):
        raise InputError(f"{folder / TRACKS} is not from the fit beside it. Move it, or choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    drafts = {name: folder / f".{name}.{os.getpid()}" for name in files}
    try:
        for name, draft in drafts.items():
            draft.write_bytes(files[name])
        for name, draft in drafts.items():
            draft.replace(folder / name)
        if stale:
            (folder / TRACKS).unlink(missing_ok=True)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def _has_tracks(folder: Path) -> bool:
    """Whether the folder holds a fit that wrote them."""
    try:
        return json.loads((folder / RESULT).read_bytes())["linked"] is not None
    except (OSError, ValueError, KeyError, TypeError):
        return False


def read(
    folder: Path, drift: torch.nn.Module | None, diffusion: torch.nn.Module | None
) -> tuple[Dynamics, Tensor, SDE, InitialLaw, Findings, pd.DataFrame | None, Tensor | None]:
    try:
        result, blob = json.loads((folder / RESULT).read_bytes()), (folder / TENSORS).read_bytes()
        if result["format"] != FORMAT:
            raise InputError(
                f"{folder} has format {result['format']}, and this snapsde reads format {FORMAT}. Upgrade it."
            )
        model, test = result["model"], result["goodness_of_fit"]
        if hashlib.sha256(blob).hexdigest() != model["sha256"]:
            raise InputError(f"{folder / TENSORS} is damaged, or belongs to another fit.")
        findings = Findings(
            method=Method(**result["settings"]),
            parameters={name: Parameter(p["value"], p["stderr"]) for name, p in result["parameters"].items()},
            test=GoodnessOfFit(test["chi2"], test["dof"]) if "chi2" in test else None,
            warnings=tuple(result["notes"]),
            **{
                name: tuple(result[name]) if isinstance(result[name], list) else result[name]
                for name in _PLAIN
                if name in result
            },  # type: ignore[arg-type]
        )
        tracks = None
        if findings.linked is not None and (folder / TRACKS).exists():
            tracks = pd.read_csv(folder / TRACKS, skipinitialspace=True)
        specs = {"drift": model["drift"] or drift, "diffusion": model["diffusion"] or diffusion}
        tensors, architecture = safetensors.torch.load(blob), findings.method.architecture
        frame = Frame(tuple(model["columns"]), tensors["centre"], tensors["scale"], model["origin"], model["span"])
    except (OSError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{folder} is not a whole snapsde fit: {error}") from error
    for role, spec in specs.items():
        if spec is None:
            raise InputError(f"This fit's {role} is your own module. Pass one like it: load(folder, {role}=module).")
    sde = SDE(**specs, **{name: model.get(name) for name in _OBSERVED})  # type: ignore[arg-type]
    dynamics = sde.build(frame, architecture)
    for role, module in _modules(dynamics).items():
        try:
            module.load_state_dict(
                {name.removeprefix(f"{role}."): value for name, value in tensors.items() if name.startswith(f"{role}.")}
            )
        except RuntimeError as error:
            raise InputError(f"The {role} module differs from the one that was fitted: {error}") from error
    initial: InitialLaw
    if "points" in tensors:
        initial = Empirical(model["initial_time"], tensors["points"])
    elif "mixture" in tensors:
        initial = Mixture(model["initial_time"], tensors["mixture"], frame.dim)
    else:
        initial = Generative(model["initial_time"], tensors["generator"], frame.dim, architecture)
    return dynamics, tensors["theta"], sde, initial, findings, tracks, tensors.get("score")
