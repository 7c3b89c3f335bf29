"""The builder of a plaquette flow, for a 2D action of single plaquettes."""

import math
from typing import Any

import numpy as np
from jax import Array

from gauge.actions.plaquette_polynomial import PlaquetteCoupling
from gauge.groups import GROUPS, SU3_DIAGONAL
from lattice_flows.config import TheoryConfig
from lattice_flows.models.closure import compute_capacity
from lattice_flows.models.plaquette_flow import PlaquetteFlow
from lattice_flows.models.split_flow import SplitFlow
from lattice_flows.training.gradient import Batch, Metrics
from lattice_flows.training.losses.split import (
    SplitLossInputs,
    build_split_inputs,
    compute_split_loss,
)
from lattice_flows.training.model_builders.model_builder import (
    Architecture,
    ModelBuilder,
    TrainingPhase,
    deserialise_flow_kind,
)
from lattice_flows.training.plaquette_products import PlaquetteProducts
from lattice_flows.training.serialised_names import FLOW_KIND_NAMES

_DEFAULT_BATCH_SIZE, _WARM_START_STEP_COUNT = 256, 300


def build_plaquette_flow(architecture: Architecture, seed: int = 0) -> PlaquetteFlow:
    """Build the plaquette flow of `architecture`, with its networks initialised from `seed`."""
    flow_config = deserialise_flow_kind(architecture)
    flow = PlaquetteFlow(GROUPS[architecture["group"]], architecture["closure"], flow_config, seed)
    # The table is padded, so that nearby sizes share programs. Older files lack the key.
    if capacity := architecture.get("capacity"):
        flow.split.effective_betas.set_value(np.zeros(capacity))
    return flow


class PlaquetteFlowBuilder(ModelBuilder):
    """Fits the tables of a plaquette flow at `beta`, and trains its split flow."""

    def __init__(self, config: TheoryConfig, beta: PlaquetteCoupling) -> None:
        self._config, self._group = config, GROUPS[config.theory.group]
        # In two dimensions every plaquette is temporal.
        beta = beta * config.theory.anisotropy
        self._products = PlaquetteProducts(self._group, 0.0 if config.train.steps == 0 else beta)

    def initialise_model(self) -> tuple[Architecture, PlaquetteFlow]:
        """Return the architecture and an untrained flow whose tables are fitted by quadrature."""
        model_config, products = self._config.model, self._products
        # The plaquettes of an open lattice are independent.
        is_open = self._config.theory.boundary == "open"
        closure_size = model_config.closure or (1 if is_open else products.select_closure_size())
        capacity = compute_capacity(closure_size)
        architecture = {
            "group": self._group.name,
            "closure": closure_size,
            "capacity": capacity,
            "kind": model_config.model_dump(include=set(FLOW_KIND_NAMES.values()))
            | {
                "flow": model_config.flow or "spline",
                "width": model_config.width or 16 * self._group.rank,
            },
        }
        flow = build_plaquette_flow(architecture, self._config.seed)
        flow.bulk.fit_boltzmann_factor(products.beta)
        flow.split.flow.fit_tables()
        flow.split.effective_betas.set_value(products.compute_effective_betas(capacity - 1))
        return architecture, flow

    def get_step_counts(self, architecture: Architecture) -> list[int]:
        closure_size, steps = architecture["closure"], self._config.train.steps
        if closure_size == 1:
            return [0]
        default_count = min(200 * closure_size, 100 * round(10 * math.sqrt(closure_size)))
        # A spline starts at the identity, and converges sooner than a mixture.
        if architecture["kind"]["flow"] == "spline":
            default_count //= 2 if self._group == SU3_DIAGONAL else 3
        if architecture.get("warm_start"):
            # The network is from a larger β; see `training/warm_start.py`.
            default_count = min(default_count, _WARM_START_STEP_COUNT)
        return [default_count if steps is None else steps]

    def create_phase(self, model: Any, phase_index: int) -> TrainingPhase:
        max_ess = 1 / (1 + self._products.compute_closure_loss(model.closure_size))
        loss_inputs = build_split_inputs(
            self._products, model.closure_size, self._config.site_count, self._config.seed
        )
        learning_rate, batch_size = (
            self._config.train.learning_rate,
            self._config.train.batch or _DEFAULT_BATCH_SIZE,
        )
        return TrainingPhase(
            model.split,
            loss_inputs,
            _compute_loss,
            learning_rate,
            lambda metrics: max_ess * math.exp(-metrics.ess_statistic),
            batch_size,
        )

    def describe_model(self, architecture: Architecture) -> str:
        return f"a closure of {architecture['closure']} plaquettes"


def _compute_loss(
    flow: SplitFlow, loss_inputs: SplitLossInputs, batch: Batch, _: Array
) -> tuple[Array, Metrics]:
    return compute_split_loss(flow, loss_inputs, batch.streams)
