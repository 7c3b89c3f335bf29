"""The builder of a coupling flow, for any dimension and gauge action."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from jax import Array

from gauge.actions import Action, WilsonAction
from gauge.actions.plaquette_polynomial import PolynomialTerm
from gauge.groups import GROUPS
from gauge.sectors import has_twist_sectors
from lattice_flows.config import TheoryConfig
from lattice_flows.models.coupling_flow import CouplingFlow, HaarModel
from lattice_flows.models.coupling_layers import CouplingLayers
from lattice_flows.models.layers import CouplingLayerConfig
from lattice_flows.models.plaquette_flow import PlaquetteFlow
from lattice_flows.models.twists import TwistMixture, select_twist_order
from lattice_flows.targets.builders import build_action
from lattice_flows.training.gradient import Batch, Metrics
from lattice_flows.training.losses.transport import TransportStep, compute_transport_loss
from lattice_flows.training.model_builders.model_builder import (
    Architecture,
    ModelBuilder,
    TrainingPhase,
    deserialise_coupling_layers,
)
from lattice_flows.training.model_builders.plaquette_flow import (
    PlaquetteFlowBuilder,
    build_plaquette_flow,
)
from lattice_flows.training.plaquette_products import PlaquetteProducts

_LINKS_PER_STEP = 4096
# Layers that correct a Wilson base for rectangles gain more from steps than from larger batches.
_LINKS_PER_CORRECTION_STEP = 1024
# By dimension. The receptive field is a few sites, so larger training extents gain nothing.
_TRAINING_EXTENTS = {2: 8, 3: 4, 4: 4}
_DEFAULT_STEP_COUNTS = {"plaquettes": 1000, "haar": 600, "haar in 2D": 4000}
# The best base β is a fraction `_BASE_SHIFT` (1 - plaquette) of the way to the mean-field value.
# The constant is empirical.
_BASE_SHIFT = 1.3
# Above this strength the learning rate scales as 1 / strength, to keep the flow stable.
_MAX_FULL_RATE_STRENGTH = 0.02


def build_coupling_flow(architecture: Architecture, seed: int = 0) -> CouplingFlow:
    """Build the coupling flow of `architecture`, with its layers initialised from `seed`."""
    group, base = GROUPS[architecture["group"]], architecture["base"]
    twists = architecture.get("twists")
    return CouplingFlow(
        build_plaquette_flow(base) if base else HaarModel(group),
        CouplingLayers(group, deserialise_coupling_layers(architecture["couplings"]), seed),
        architecture["strength"],
        twists and TwistMixture(group, twists["order"], twists["plaquette_beta"]),
    )


def build_training_action(config: TheoryConfig) -> Action:
    """Return the action of `config.theory`, with its extents capped at `_TRAINING_EXTENTS`.

    Fermions and users' terms may depend on the extents, so they keep theirs.
    """
    action = build_action(config.theory)
    if not action.is_loop_sum:
        return action
    max_extent = _TRAINING_EXTENTS[len(action.lattice)]
    return dataclasses.replace(action, lattice=tuple(min(n, max_extent) for n in action.lattice))


def create_transport_phase(
    config: TheoryConfig,
    trainable_module: nnx.Module,
    loss_inputs: Any,
    loss: Any,
    layer_config: CouplingLayerConfig,
    links_per_step: int = _LINKS_PER_STEP,
) -> TrainingPhase:
    """Return the phase for a `loss` whose metric is var(log w) per link.

    Its ESS estimate is exp(-var(log w)) on the lattice of `config.theory`.
    """
    training_action, link_count = (
        build_training_action(config),
        build_action(config.theory).link_count,
    )
    return TrainingPhase(
        trainable_module,
        loss_inputs,
        loss,
        config.train.learning_rate,
        lambda metrics: math.exp(-link_count * metrics.loss),
        config.train.batch or min(max(links_per_step // training_action.link_count, 2), 32),
        sample_cost=training_action.link_count
        * layer_config.sweep_count
        * training_action.group.dimension
        // 8
        + 1,
    )


class _CouplingLossInputs(NamedTuple):
    base: HaarModel | PlaquetteFlow
    actions: tuple[Action, Action]
    """The action that `base` approximates, which is easier to differentiate, and the target."""
    transport_step: TransportStep


def _compute_coupling_loss(
    coupling_layers: CouplingLayers, loss_inputs: _CouplingLossInputs, batch: Batch, _: Array
) -> tuple[Array, Metrics]:
    base, actions, transport_step = loss_inputs
    links = base.sample_links(batch.streams, actions[0].lattice)[0]
    return compute_transport_loss(coupling_layers, links, actions, transport_step, batch)


class CouplingFlowBuilder(ModelBuilder):
    """Trains the plaquette-flow base, if there is one, and then the coupling layers.

    `base_coefficients` are those of a `PolynomialTerm`, which replaces the base's Wilson action.
    """

    def __init__(self, config: TheoryConfig, base_coefficients: np.ndarray | None = None) -> None:
        self._config, self._action = config, build_action(config.theory).loop_action
        self._base_coefficients, self._base_beta, self._base_builder = base_coefficients, 0.0, None
        if base_coefficients is not None:
            self._base_builder = PlaquetteFlowBuilder(config, base_coefficients)
        elif config.model.has_plaquette_base(config.theory):
            self._base_beta = self._select_base_beta()
            self._base_builder = PlaquetteFlowBuilder(config, self._base_beta)

    def initialise_model(self) -> tuple[Architecture, CouplingFlow]:
        config, group = self._config, self._action.group
        architecture = {
            "group": group.name,
            "base": None,
            "couplings": config.coupling_layer_config,
            "strength": self._estimate_strength(),
        }
        if has_twist_sectors(action := self._action):
            architecture["twists"] = {
                "order": select_twist_order(group, len(action.lattice)),
                "plaquette_beta": action.beta
                * action.loop_weights["plaquette"]
                / action.plaquette_count,
            }
        flow = build_coupling_flow(architecture, config.seed)
        if self._base_builder:
            architecture["base"], flow.base = self._base_builder.initialise_model()
        return architecture, flow

    def get_step_counts(self, architecture: Architecture) -> list[int]:
        steps, is_2d = self._config.train.steps, len(self._action.lattice) == 2
        kind = "plaquettes" if self._base_builder else "haar in 2D" if is_2d else "haar"
        layer_step_counts = [_DEFAULT_STEP_COUNTS[kind] if steps is None else steps]
        return (
            [*self._base_builder.get_step_counts(architecture["base"]), *layer_step_counts]
            if self._base_builder
            else layer_step_counts
        )

    def create_phase(self, model: CouplingFlow, phase_index: int) -> TrainingPhase:
        if self._base_builder and phase_index == 0:
            return self._base_builder.create_phase(model.base, 0)
        action = build_training_action(self._config)
        base_action = WilsonAction(action.group, action.lattice, self._base_beta)
        if self._base_coefficients is not None:
            terms = *base_action.terms, PolynomialTerm(self._base_coefficients)
            base_action = dataclasses.replace(base_action, terms=terms)
        transport_step = TransportStep(self._base_beta, action.beta, model.strength)
        loss_inputs = _CouplingLossInputs(model.base, (base_action, action), transport_step)
        phase = create_transport_phase(
            self._config,
            model.coupling_layers,
            loss_inputs,
            _compute_coupling_loss,
            model.coupling_layers.layer_config,
            _LINKS_PER_CORRECTION_STEP
            if self._base_builder and action.is_loop_sum
            else _LINKS_PER_STEP,
        )
        rate_factor = _MAX_FULL_RATE_STRENGTH / max(
            abs(self._estimate_strength()), _MAX_FULL_RATE_STRENGTH
        )
        return phase._replace(learning_rate=rate_factor * phase.learning_rate)

    def describe_model(self, architecture: Architecture) -> str:
        config = deserialise_coupling_layers(architecture["couplings"])
        layers = (
            f"{config.sweep_count * config.dimension_count * config.colour_count} coupling layers"
        )
        if not self._base_builder:
            return layers
        base = self._base_builder.describe_model(architecture["base"])
        if self._base_coefficients is not None:
            return f"{base} for a fitted plaquette action, then {layers}"
        return f"{base} for the Wilson action at beta = {self._base_beta:.4g}, then {layers}"

    def _select_base_beta(self) -> float:
        """Return `model.base_beta`, or else the β of the Wilson action that the base samples.

        For improved actions it lies between β, which is optimal for long wavelengths, and the
        mean-field value, which is optimal for short ones.
        """
        action, configured_beta = self._action, self._config.model.base_beta
        rectangle = self._config.theory.rectangle_coefficient
        if configured_beta is not None or not rectangle:
            return action.beta if configured_beta is None else configured_beta
        plaquette = PlaquetteProducts(action.group, action.beta).mean_plaquette
        excess = rectangle * (4 * plaquette - 8)
        return action.beta * (1 + excess * min(_BASE_SHIFT * (1 - plaquette), 1))

    def _estimate_strength(self) -> float:
        """Return the weight of a plaquette's staple, summed over the sweeps, at leading order."""
        action = self._action
        strength = action.loops[0][0] * action.beta / (8 * action.group.dimension)
        if not self._config.theory.is_pure_gauge:
            strength = max(strength, _MAX_FULL_RATE_STRENGTH)
        if self._base_builder:
            rectangle = action.loops[-1][0] if len(action.loops) > 1 else 0
            strength = min(strength, np.clip(-rectangle / 4, -0.1, 0.1) or 0.02)
        return float(min(strength, 0.5 / (len(action.lattice) - 1) ** 2))
