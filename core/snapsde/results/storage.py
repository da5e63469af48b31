"""A fit's folder. docs/fitting.md describes the format."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import pandas as pd
import safetensors.torch
import torch
from torch import Tensor

from snapsde.data.conditions import Conditions
from snapsde.data.frame import Frame
from snapsde.data.particles import Particles
from snapsde.data.preparation import Preparation
from snapsde.errors import InputError
from snapsde.estimators.method import Method
from snapsde.inference.goodness import GoodnessOfFit
from snapsde.model.basis import Basis
from snapsde.model.dynamics import Dynamics
from snapsde.model.module import UserModule
from snapsde.model.sde import SDE
from snapsde.results import report
from snapsde.results.equation import Equation
from snapsde.results.findings import Findings, Parameter
from snapsde.results.folders import RESULT, TENSORS, TRACKS, inert, whole_fit
from snapsde.simulation.initial import Empirical, Generative, Learned, Mixture, Several, together

FORMAT = 6
"""Each format adds to the one before, so an earlier one is read with the defaults of what it lacks."""

_OBSERVED = (
    "noise",
    "measurement_noise",
    "window",
    "observation",
    "growth",
    "vary",
    "hidden",
    "walls",
    "periodic",
    "pair_potential",
    "counts",
    "sparse",
)
_APART = ("method", "parameters", "combinations", "test", "warnings", "columns", "conditions", "differences")
_PLAIN = [field.name for field in fields(Findings) if field.name not in _APART]
_ARRAYS = ("mean", "spread", "axes", "captured", "embedded")


@dataclass(frozen=True, eq=False, repr=False)
class Stored(Equation):
    """All that a fit's folder holds. `seen` is a sample (d, n) of each snapshot, in the frame."""

    sde: SDE
    initial: Empirical | Learned | Several
    findings: Findings
    preparation: Preparation
    seen: tuple[Tensor, ...]
    tracks: pd.DataFrame | None = None
    score: Tensor | None = None
    """The weights of the network that `flow` learned for ∇ log P."""
    errors: Tensor | None = None
    """Independent errors (p, r) of the named part of θ, along the directions that the data determine."""
    draws: Tensor | None = None
    """Of θ from a posterior, (R, size). Those with weights are in single precision."""


def encode(fit: Stored) -> dict[str, bytes]:
    sde, dynamics, initial, findings, tracks = fit.sde, fit.dynamics, fit.initial, fit.findings, fit.tracks
    frame, test, preparation = dynamics.frame, findings.test, dict(vars(fit.preparation))
    optional = {"score": fit.score, "errors": fit.errors, "draws": fit.draws}
    tensors = {"theta": fit.theta, "centre": frame.centre, "scale": frame.scale}
    tensors |= {name: value for name, value in optional.items() if value is not None}
    tensors |= {f"basis.{name}": value for name, value in (dynamics.basis.tensors if dynamics.basis else {}).items()}
    tensors |= {f"seen.{k}": cloud for k, cloud in enumerate(fit.seen)}
    arrays = {name: preparation.pop(name) for name in _ARRAYS}
    del preparation["others"]  # They matter only to a new fit.
    tensors |= {f"preparation.{name}": torch.tensor(x.copy()) for name, x in arrays.items() if x is not None}
    for k, law in enumerate(laws := initial.parts if isinstance(initial, Several) else [initial]):
        if isinstance(law, Empirical):
            own = {"points": law.cloud.x, "log_weights": law.cloud.log_weight}
        else:
            own = {"mixture" if isinstance(law, Mixture) else "generator": law.weights}
        tensors |= {name + f".{k}" * bool(k): value for name, value in own.items() if value is not None}
    for role, module in _modules(dynamics).items():  # Buffers and frozen weights are not in θ.
        tensors |= {f"{role}.{name}": value for name, value in module.state_dict().items()}
    blob = safetensors.torch.save({name: value.contiguous().clone() for name, value in tensors.items()})
    result = {
        "format": FORMAT,
        "method": findings.method.name,
        "parameters": {
            name: {**asdict(p), "identified": p.identified, "interval": _ends(findings.interval(name))}
            for name, p in findings.parameters.items()
        },
        "combinations": {name: asdict(p) for name, p in findings.combinations.items()},
        "differences": {name: asdict(p) for name, p in findings.differences.items()},
        "conditions": asdict(frame.conditions) if frame.conditions.names else None,
        "equation": None
        if findings.refusal
        else {"text": report.equation(dynamics, findings), "latex": report.typeset(dynamics, findings)},
        "goodness_of_fit": {"p_value": test.p_value, "rejected": test.rejected, **asdict(test)}
        if test
        else {"p_value": None},
        "warnings": findings.verdicts,
        "notes": findings.warnings,
        **{name: getattr(findings, name) for name in _PLAIN},
        "preparation": preparation,
        "settings": asdict(findings.method),
        "model": {
            "drift": sde.drift if isinstance(sde.drift, str) else None,
            "diffusion": sde.diffusion if isinstance(sde.diffusion, str) else None,
            **{name: getattr(sde, name) for name in _OBSERVED},
            "columns": frame.columns,
            "origin": frame.origin,
            "span": frame.span,
            "initial_time": initial.time,
            "other_initial_times": [law.time for law in laws[1:]],
            "floors": frame.floors,
            "counted": frame.counts,
            "sha256": hashlib.sha256(blob).hexdigest(),
        },
    }
    files = {} if tracks is None else {TRACKS: tracks.rename(columns=inert).to_csv(index=False).encode()}
    return files | {TENSORS: blob, RESULT: json.dumps(result, indent=2, allow_nan=False).encode() + b"\n"}


def _ends(interval: tuple[float, float] | None) -> list[float | None] | None:
    return None if interval is None else [end if math.isfinite(end) else None for end in interval]


def _modules(dynamics: Dynamics) -> dict[str, torch.nn.Module]:
    return {term.role: term.module for term in dynamics.terms if isinstance(term, UserModule)}


def read(folder: Path, drift: torch.nn.Module | None, diffusion: torch.nn.Module | None) -> Stored:
    try:
        folder = whole_fit(folder)
        result, blob = json.loads((folder / RESULT).read_bytes()), (folder / TENSORS).read_bytes()
        if result["format"] not in range(1, FORMAT + 1):
            raise InputError(
                f"{folder} has format {result['format']}, and this snapsde reads up to {FORMAT}. Upgrade it."
            )
        model, test = result["model"], result["goodness_of_fit"]
        if hashlib.sha256(blob).hexdigest() != model["sha256"]:
            raise InputError(f"{folder / TENSORS} is damaged, or belongs to another fit.")
        design = (
            _record(Conditions, result["conditions"])
            if result.get("conditions")
            else Conditions.single(len(result["times"]))
        )
        findings = _record(
            Findings,
            result,
            method=_record(Method, result["settings"]),
            parameters={name: _record(Parameter, p) for name, p in result["parameters"].items()},
            combinations={name: _record(Parameter, p) for name, p in result["combinations"].items()},
            differences={name: _record(Parameter, p) for name, p in result.get("differences", {}).items()},
            conditions=design,
            test=_record(GoodnessOfFit, test) if "chi2" in test else None,
            columns=tuple(model["columns"]),
            warnings=tuple(result["notes"]),
        )
        tracks = None
        if findings.linked is not None and (folder / TRACKS).exists():
            tracks = pd.read_csv(folder / TRACKS, skipinitialspace=True)
        specs: dict[str, Any] = {"drift": model["drift"] or drift, "diffusion": model["diffusion"] or diffusion}
        tensors, architecture = safetensors.torch.load(blob), findings.method.architecture
        frame = Frame(tuple(model["columns"]), tensors["centre"], tensors["scale"], model["origin"], model["span"])
        floors, counts = (tuple(model.get(name, ())) for name in ("floors", "counted"))
        frame = replace(frame, conditions=design, hidden=len(model.get("hidden", ())), floors=floors, counts=counts)
        arrays: dict[str, Any] = {
            name: tensors[key].numpy() for name in _ARRAYS if (key := f"preparation.{name}") in tensors
        }
        preparation = _record(Preparation, result["preparation"], **arrays)
        seen = tuple(tensors[f"seen.{k}"] for k in range(len(findings.times)))
    except (OSError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{folder} is not a whole snapsde fit: {error}") from error
    for role, spec in specs.items():
        if spec is None:
            raise InputError(f"This fit's {role} is your own module. Pass one like it: load(folder, {role}=module).")
    sde = SDE(**specs, **{name: model.get(name) for name in _OBSERVED})
    basis = {name.removeprefix("basis."): value for name, value in tensors.items() if name.startswith("basis.")}
    dynamics = sde.build(frame, architecture, findings.times, Basis(**basis) if basis else None)
    for role, module in _modules(dynamics).items():
        try:
            module.load_state_dict(
                {name.removeprefix(f"{role}."): value for name, value in tensors.items() if name.startswith(f"{role}.")}
            )
        except RuntimeError as error:
            raise InputError(f"The {role} module differs from the one that was fitted: {error}") from error
    laws: list[Empirical | Learned] = []
    for k, time in enumerate([model["initial_time"], *model.get("other_initial_times", ())]):
        points, weights, mixture = (
            tensors.get(name + f".{k}" * bool(k)) for name in ("points", "log_weights", "mixture")
        )
        if points is not None:
            laws.append(Empirical(time, Particles(points, weights)))
        elif mixture is not None:
            laws.append(Mixture(time, mixture, frame.measured))
        else:
            laws.append(Generative(time, tensors["generator"], frame.dim, architecture))
    # θ's named part is stored in the order of the parameters. SymPy may give a potential's in another.
    names, theta, errors = [*findings.parameters], tensors["theta"], tensors.get("errors")
    if {*dynamics.names} - {*names} or (sde.classes and len(names) != len(dynamics.names)):
        raise InputError(
            f"The model now has the parameters {', '.join(dynamics.names)}, and was fitted with {', '.join(names)}."
        )
    order = [*map(names.index, dynamics.names)]
    theta, errors = torch.cat([theta[order], theta[len(names) :]]), None if errors is None else errors[order]
    findings = replace(findings, parameters={name: findings.parameters[name] for name in dynamics.names})
    score, draws = tensors.get("score"), tensors.get("draws")
    draws = None if draws is None else torch.cat([draws[:, order], draws[:, len(names) :]], 1)
    return Stored(dynamics, theta, sde, together(laws), findings, preparation, seen, tracks, score, errors, draws)


def _record[Record](kind: type[Record], stored: dict[str, Any], **given: Any) -> Record:
    """A field that was not stored takes its default, so adding one leaves older folders readable."""
    names = {field.name for field in fields(kind)} & stored.keys()  # type: ignore[arg-type]
    return kind(**{name: _frozen(stored[name]) for name in names} | given)


def _frozen(value: Any) -> Any:
    """JSON's lists as the tuples that they were."""
    if isinstance(value, dict):
        return {name: _frozen(each) for name, each in value.items()}
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
