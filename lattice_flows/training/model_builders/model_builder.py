"""The interface between the training stage and each kind of model."""

from abc import ABC, abstractmethod
from typing import Any

from flax import nnx

from lattice_flows.manifolds.kinds import FlowConfig
from lattice_flows.models.layers import CouplingLayerConfig
from lattice_flows.training.phase import TrainingPhase
from lattice_flows.training.serialised_names import (
    COUPLING_LAYER_NAMES,
    FLOW_KIND_NAMES,
    Architecture,
    deserialise_fields,
)


def deserialise_flow_kind(architecture: Architecture) -> FlowConfig:
    """Return the `FlowConfig` stored under the key `kind` of `architecture`."""
    return FlowConfig(**deserialise_fields(FLOW_KIND_NAMES, architecture["kind"]))


def deserialise_coupling_layers(entry: dict[str, Any]) -> CouplingLayerConfig:
    """Return the config stored as `entry` under an architecture's key `couplings`."""
    return CouplingLayerConfig(**deserialise_fields(COUPLING_LAYER_NAMES, entry))


class ModelBuilder(ABC):
    """Builds a config's model and its training phases, resolving target-dependent defaults."""

    @abstractmethod
    def initialise_model(self) -> tuple[Architecture, nnx.Module]:
        """Return the architecture and the untrained model."""

    @abstractmethod
    def get_step_counts(self, architecture: Architecture) -> list[int]:
        """Return the number of optimiser steps in each phase."""

    @abstractmethod
    def create_phase(self, model: Any, phase_index: int) -> TrainingPhase:
        """Return the phase at `phase_index`, which trains `model` or a submodule of it."""

    @abstractmethod
    def describe_model(self, architecture: Architecture) -> str:
        """Return a description of the model, to follow "Training" in the log."""

    def calibrate_model(self, model: Any) -> None:  # noqa: B027
        """Set, in place, the arrays of `model` that are measured after training."""

    def extend_model(
        self, architecture: Architecture, model: Any, step_count: int
    ) -> tuple[Architecture, Any]:
        """Return the architecture and model to save, after `calibrate_model`.

        `step_count` is the total number of training steps.
        """
        return architecture, model
