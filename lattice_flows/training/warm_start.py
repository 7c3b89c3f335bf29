"""`train.start`: the weights of another run's model as the initial weights of training."""

import copy
import dataclasses

from lattice_flows.config import Config, TheoryConfig
from lattice_flows.config.method_selection import select_model
from lattice_flows.errors import InputError
from lattice_flows.runtime.progress import log_message
from lattice_flows.storage.run_directory import RunDirectory
from lattice_flows.training.model_checkpoint import ModelCheckpoint
from lattice_flows.training.model_reuse import load_trained_checkpoint

# Serialised names. A plaquette flow under coupling layers has the prefix "base.".
_LAYER_PREFIX, _SPLIT_PREFIX, _EFFECTIVE_BETAS = "couplings.", "split.flow.", "split.couplings"


def check_warm_start(config: Config, run_directory: RunDirectory) -> None:
    """Validate `train.start`, unless `run_directory` already has a model or checkpoints."""
    if not (run_directory.model.exists() or run_directory.checkpoints.exists()):
        _load_source_checkpoint(config)


def apply_warm_start(checkpoint: ModelCheckpoint, config: Config) -> ModelCheckpoint:
    """Return the untrained `checkpoint` with the weights of `train.start`, if that is set.

    The weights of coupling layers are in units that scale with β, so they transfer between
    couplings.
    """
    if not (source := _load_source_checkpoint(config)):
        return checkpoint
    if "factory" in source.architecture:
        return _copy_user_weights(checkpoint, source)
    layer_weights = {
        name: array for name, array in source.weights.items() if name.startswith(_LAYER_PREFIX)
    }
    checkpoint = dataclasses.replace(checkpoint, weights=checkpoint.weights | layer_weights)
    return _copy_split_flow(checkpoint, source)


def _copy_user_weights(checkpoint: ModelCheckpoint, source: ModelCheckpoint) -> ModelCheckpoint:
    expected, actual = (
        [array.size for array in each.list_user_weights()] for each in (checkpoint, source)
    )
    if actual != expected:
        log_message("The model starts untrained, since the weights of train.start differ in size.")
        return checkpoint
    weights = {
        name: source.weights[name].reshape(array.shape)
        for name, array in checkpoint.weights.items()
    }
    return dataclasses.replace(checkpoint, weights=weights)


def _copy_split_flow(checkpoint: ModelCheckpoint, source: ModelCheckpoint) -> ModelCheckpoint:
    """Copy the closure's network, and set `warm_start` in the plaquette flow's architecture.

    The products that it learns at one β include distributions like those of any lower β. At a
    higher β it extrapolates, which is a worse start than the identity map.
    """
    architecture = copy.deepcopy(checkpoint.architecture)
    prefix = "base." * ("couplings" in architecture)
    flow, source_flow = (
        each.get("base") if prefix else each for each in (architecture, source.architecture)
    )
    if not (flow and source_flow):
        return checkpoint
    beta, source_beta = (
        each.weights[prefix + _EFFECTIVE_BETAS][1] for each in (checkpoint, source)
    )
    is_covered = flow["closure"] <= source_flow["closure"] and beta <= source_beta
    if not (is_covered and flow["kind"] == source_flow["kind"]):
        log_message(
            "The plaquette flow starts from the identity, since that of train.start has a lower "
            "beta, a smaller closure or another [model]."
        )
        return checkpoint
    flow["warm_start"] = True
    weights = {
        name: array
        for name, array in source.weights.items()
        if name.startswith(prefix + _SPLIT_PREFIX)
    }
    return dataclasses.replace(
        checkpoint, architecture=architecture, weights=checkpoint.weights | weights
    )


def _load_source_checkpoint(config: Config) -> ModelCheckpoint | None:
    if not (isinstance(config, TheoryConfig) and config.train.start):
        return None
    source = load_trained_checkpoint(RunDirectory(config.train.start))
    if config.sample.method == "annealing" or "path" in source.architecture:
        raise InputError(
            "train.start does not support annealing, in either run. Remove train.start."
        )
    if config.model.factory or "factory" in source.architecture:
        if source.architecture.get("factory") != config.flatten_values()["model.factory"]:
            raise InputError(
                f"train.start: the model of {config.train.start} has another model.factory. "
                "Start from a run with the same one."
            )
        return source
    if select_model(config) == "fermion-flow" or "fermions" in source.architecture:
        raise InputError(
            "train.start does not support U(1) with fermions, in either run. Remove train.start."
        )
    expected = {"group": config.theory.group, "sweeps": 0, **config.coupling_layer_config}
    actual = {
        "group": source.architecture.get("group"),
        "sweeps": 0,
        **source.architecture.get("couplings", {}),
    }
    if differing_keys := [key for key in expected if expected[key] != actual.get(key)]:
        raise InputError(
            f"train.start: the model of {config.train.start} has {differing_keys[0]} = "
            f"{actual.get(differing_keys[0])}, and this one {expected[differing_keys[0]]}. "
            "Start from a model with the same group, dimension and [model]."
        )
    return source
