"""The construction and training phases of the model for each kind of config."""

from collections.abc import Callable
from typing import Any

from lattice_flows.config import Config, TheoryConfig
from lattice_flows.config.method_selection import apply_method, select_model
from lattice_flows.targets.builders import build_target
from lattice_flows.targets.target import EnergyTarget, Target
from lattice_flows.training.model_builders.annealing import AnnealerBuilder, build_annealer
from lattice_flows.training.model_builders.coupling_flow import (
    CouplingFlowBuilder,
    build_coupling_flow,
)
from lattice_flows.training.model_builders.custom_training import CustomTrainingBuilder
from lattice_flows.training.model_builders.fermion_flow import (
    FermionFlowBuilder,
    build_fermion_flow,
)
from lattice_flows.training.model_builders.fitted_flow import (
    create_fitted_flow_builder,
    needs_plaquette_fit,
)
from lattice_flows.training.model_builders.model_builder import Architecture, ModelBuilder
from lattice_flows.training.model_builders.plaquette_flow import (
    PlaquetteFlowBuilder,
    build_plaquette_flow,
)
from lattice_flows.training.model_builders.target_flow import (
    ManifoldFlowBuilder,
    build_manifold_flow,
)

MODEL_BUILDERS: dict[str, Callable[[TheoryConfig], ModelBuilder]] = {
    "plaquette-flow": lambda config: PlaquetteFlowBuilder(config, config.theory.beta),
    "coupling-flow": CouplingFlowBuilder,
    "fermion-flow": FermionFlowBuilder,
    "annealer": AnnealerBuilder,
}
"""By the result of `select_model`."""


def create_model_builder(config: Config, target: Target) -> ModelBuilder:
    """Return the builder of the model that `config` selects for `target`."""
    train, is_theory = config.train, isinstance(config, TheoryConfig)
    has_custom_loss = train.loss if is_theory else train.loss_function
    if not (config.model.factory or train.data or has_custom_loss):
        return _create_built_in_builder(config, target)
    if is_theory and config.model.factory:
        return CustomTrainingBuilder(config, target, None)
    built_in_config = _reset_step_count(config)
    if train.data and not is_theory:
        # Tempering would take the flow back to its base distribution.
        untempered = built_in_config.train.model_copy(update={"tempering": 0.0})
        built_in_config = config.model_copy(update={"train": untempered})
    built_in = _create_built_in_builder(built_in_config, target)
    return CustomTrainingBuilder(config, target, built_in)


def build_default_model(config: Config) -> Any:
    """Return the untrained built-in model of `config`, for use in a `model.factory`.

    The keys of `config.model` shape it as usual. 64-bit mode must be on, as it is in a factory.
    """
    model_keys = config.model.model_copy(update={"factory": None, "parameters": None})
    config = apply_method(
        _reset_step_count(config.model_copy(update={"model": model_keys})), "flow"
    )
    return _create_built_in_builder(config, build_target(config)).initialise_model()[1]


def _reset_step_count(config: Config) -> Config:
    """At train.steps = 0, a plaquette flow would not fit its tables to beta."""
    train = config.train.model_copy(update={"steps": config.train.steps or None})
    return config.model_copy(update={"train": train})


def _create_built_in_builder(config: Config, target: Target) -> ModelBuilder:
    if isinstance(config, TheoryConfig):
        model_name = select_model(config)
        if model_name in ("plaquette-flow", "coupling-flow") and needs_plaquette_fit(config):
            return create_fitted_flow_builder(config)
        return MODEL_BUILDERS[model_name](config)
    assert isinstance(target, EnergyTarget)
    return ManifoldFlowBuilder(config, target)


def build_model(architecture: Architecture) -> Any:
    """Build a model of `architecture`, with initial values in its arrays."""
    if "path" in architecture:
        return build_annealer(architecture)
    if "fermions" in architecture:
        return build_fermion_flow(architecture)
    if "couplings" in architecture:
        return build_coupling_flow(architecture)
    return (
        build_plaquette_flow(architecture)
        if "group" in architecture
        else build_manifold_flow(architecture)
    )
