"""The builder of a flow on a torus or sphere, for a user's energy."""

from operator import attrgetter
from typing import Any

import numpy as np
from jax import Array
from scipy.special import softmax

from gauge import compiler
from lattice_flows.config import TargetConfig
from lattice_flows.errors import InputError
from lattice_flows.manifolds.distributions import (
    Distribution,
    Mixture,
    ProjectedNormal,
    Uniform,
    VonMises,
    VonMisesFisher,
    WrappedNormal,
)
from lattice_flows.manifolds.flow import Flow
from lattice_flows.manifolds.modes import ModeMixture
from lattice_flows.manifolds.spaces import SPACES, Space, Sphere
from lattice_flows.manifolds.student_mixture import KernelMixture, StudentMixture
from lattice_flows.runtime.progress import log_message
from lattice_flows.targets.mode_search import (
    compile_energy_gradient,
    compute_gradients,
    generate_probe_uniforms,
    search_missed_modes,
)
from lattice_flows.targets.target import EnergyTarget
from lattice_flows.training.losses.energy import EnergyLoss, Tempering
from lattice_flows.training.model_builders.model_builder import (
    Architecture,
    ModelBuilder,
    TrainingPhase,
    deserialise_flow_kind,
)
from lattice_flows.training.serialised_names import FLOW_KIND_NAMES

_MIN_MODE_ESS = 0.01
# This fraction of the mixture weight is uniform, to sample low-mass modes and the flow's tails.
_EQUAL_WEIGHT_FRACTION = 0.05


def build_manifold_flow(architecture: Architecture, seed: int = 0) -> Flow:
    """Build the flow of `architecture` from `seed`, with any `modes` or `kernels` that it lists.

    The key `mixture` is the component count of the trainable base of a fit to points.
    """
    space = SPACES[architecture["space"]](architecture["dim"])
    bijection = deserialise_flow_kind(architecture).build_bijection(
        space, seed, coupling=architecture["coupling"]
    )
    if "mixture" in architecture:
        base = StudentMixture.create_uniform(space, architecture["mixture"])
        flow = Flow(base, bijection, train_base=True)
        if "kernels" not in architecture:
            return flow
        return KernelMixture(flow, StudentMixture.create_uniform(space, architecture["kernels"]), 0)
    flow = Flow(_build_base_distribution(space, architecture["base"]), bijection)
    return ModeMixture(flow, architecture["modes"]) if "modes" in architecture else flow


def create_manifold_architecture(config: TargetConfig) -> Architecture:
    """Return the architecture of the flow that `config` describes."""
    defaults = config.resolved_defaults
    return {
        "space": config.target.space,
        "dim": config.target.dim,
        "coupling": defaults.coupling,
        "kind": {name: getattr(defaults, name) for name in FLOW_KIND_NAMES.values()},
        "base": config.model.model_dump(mode="json")["base"],
    }


class ManifoldFlowBuilder(ModelBuilder):
    """Trains a flow on the energy of `target`, then adds the modes that it misses."""

    def __init__(self, config: TargetConfig, target: EnergyTarget) -> None:
        self._config, self._target = config, target
        self._resolved_defaults = config.resolved_defaults

    def initialise_model(self) -> tuple[Architecture, Flow]:
        architecture = create_manifold_architecture(self._config)
        return architecture, build_manifold_flow(architecture, self._config.seed)

    def get_step_counts(self, architecture: Architecture) -> list[int]:
        return [self._resolved_defaults.steps]

    def create_phase(self, model: Flow, phase_index: int) -> TrainingPhase:
        target, train, loss_kind = self._target, self._config.train, self._resolved_defaults.loss
        points = compiler.compile_function(model.base.transform_uniforms)(
            generate_probe_uniforms(model.base.uniform_count)
        )
        energies = np.asarray(compiler.compile_function(target.compute_action)(points))
        if loss_kind != "forward" and not (
            np.isfinite(energies).all() and _has_gradient(target, points)
        ):
            problem = f"{target.energy_location} has no finite gradient at some points"
            if train.loss:
                raise InputError(f'{problem}. Set train.loss = "forward", in a new run.')
            log_message(
                f"{problem}, so the forward loss is used, which is noisier in high dimensions."
            )
            loss_kind = "forward"
        tempering, loss = (
            Tempering.from_energies(train.tempering, energies),
            EnergyLoss(target.compute_action, loss_kind),
        )
        learning_rate = self._resolved_defaults.learning_rate
        return TrainingPhase(
            model, tempering, loss, learning_rate, attrgetter("ess_statistic"), train.batch
        )

    def extend_model(
        self, architecture: Architecture, model: Flow, step_count: int
    ) -> tuple[Architecture, Flow]:
        """Mix a trained `model` with a density for each mode that it misses."""
        if not step_count:
            return architecture, model
        config = self._config
        search_result = search_missed_modes(
            model, self._target, config.seed, step_count * config.train.batch
        )
        if not (modes := [mode for mode in search_result.modes if mode.ess > _MIN_MODE_ESS]):
            return architecture, model
        fractions = softmax([search_result.covered_log_mass, *(mode.log_mass for mode in modes)])
        log_message(
            f"The flow misses {1 - fractions[0]:.2g} of the mass, in {len(modes)} mode(s), "
            "which are added to the model."
        )
        mixture = ModeMixture(model, len(modes))
        weights = (1 - _EQUAL_WEIGHT_FRACTION) * fractions + _EQUAL_WEIGHT_FRACTION / len(fractions)
        mixture.set_modes([mode.density for mode in modes], weights)
        return architecture | {"modes": len(modes)}, mixture

    def describe_model(self, architecture: Architecture) -> str:
        kind = architecture["kind"]
        return f"{kind['layers']} × {kind['flow']} on a {architecture['space']}"


def _has_gradient(target: EnergyTarget, points: Array) -> bool:
    """Whether the energy has a finite gradient at all `points`.

    The norm of a zero vector has none, nor has a `while_loop` or a callback.
    """
    gradients = compute_gradients(compile_energy_gradient(target), points)
    return gradients is not None and bool(np.isfinite(gradients).all())


def _build_base_distribution(space: Space, components: list[dict[str, Any]]) -> Distribution:
    distributions = [_build_base_component(space, component) for component in components] or [
        Uniform(space)
    ]
    weights = [component["weight"] for component in components]
    return Mixture(distributions, weights) if len(distributions) > 1 else distributions[0]


def _build_base_component(space: Space, component: dict[str, Any]) -> Distribution:
    match component["kind"]:
        case "von-mises-fisher":
            distribution_type = VonMisesFisher if isinstance(space, Sphere) else VonMises
            return distribution_type(component["mean"], component["concentration"])
        case "wrapped-normal":
            return WrappedNormal(component["mean"], component["scale"])
        case "projected-normal":
            return ProjectedNormal(component["mean"], component["scale"] ** 2)
    return Uniform(space)
