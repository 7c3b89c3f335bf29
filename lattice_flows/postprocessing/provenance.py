"""A run's config with the defaults that its job resolved."""

import json
from typing import Any

from lattice_flows.config import TargetConfig, TheoryConfig
from lattice_flows.sampling.integration_plan import IntegrationPlan
from lattice_flows.storage.ensemble import Ensemble


def resolve_config(ensemble: Ensemble) -> dict[str, Any]:
    """Return the values by dotted key, without the keys that are unset or unused by the method."""
    config, attributes = ensemble.config, ensemble.attributes
    architecture = json.loads(attributes.get("model", "{}"))
    if isinstance(config, TargetConfig):
        defaults = {
            f"{section}.{key}": value
            for key, value in config.resolved_defaults._asdict().items()
            for section in ("model", "train")
        }
    else:
        defaults = _resolve_model_keys(architecture) | _resolve_chain_keys(config, ensemble)
    if "factory" in architecture:
        defaults = {key: each for key, each in defaults.items() if not key.startswith("model.")}
    is_used = {
        "model": bool(architecture),
        "train": bool(architecture),
        "path": bool(ensemble.integration_data or ensemble.annealing_weights),
        "heatbath": bool(ensemble.chain_count or ensemble.annealing_weights),
        "hmc": "step_size" in attributes,
        "pressure": False,
    }
    values = {
        key: defaults.get(key) if value is None else value
        for key, value in (config.flatten_values() | {"sample.method": ensemble.method}).items()
        if is_used.get(key.partition(".")[0], True)
    }
    return {key: value for key, value in values.items() if value is not None}


def _resolve_model_keys(architecture: dict[str, Any]) -> dict[str, Any]:
    plaquette_flow = architecture.get("base") or architecture
    kind, layers = plaquette_flow.get("kind", {}), architecture.get("couplings") or {}
    return {
        "model.base": "plaquettes" if kind else "haar",
        "model.flow": kind.get("flow"),
        "model.width": kind.get("width"),
        "model.closure": plaquette_flow.get("closure"),
        "model.sweeps": layers.get("sweeps", 0),
        "model.coupling_width": layers.get("width"),
        "model.rectangles": layers.get("rectangles"),
        "train.steps": architecture.get("steps"),
        "path.over_relaxations": architecture.get("path", {}).get("over_relaxations"),
    }


def _resolve_chain_keys(config: TheoryConfig, ensemble: Ensemble) -> dict[str, Any]:
    values = {
        f"heatbath.{key}": int(ensemble.attributes[key])
        for key in ("chains", "thermalisation")
        if key in ensemble.attributes
    }
    if integration := ensemble.integration_data:
        values["path.nodes"] = len(integration.rule.betas)
        values["path.over_relaxations"] = IntegrationPlan(config).passes_per_sweep - 1
    if annealing := ensemble.annealing_weights:
        values["path.steps"] = int(annealing.step_counts.sum())
        values.setdefault("heatbath.chains", len(annealing.directions["reverse"].hot_start_flags))
    return values
