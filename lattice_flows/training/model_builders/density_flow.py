"""The builder of a flow on a torus or sphere that is fitted to points, by maximum likelihood."""

from typing import Any

import numpy as np

from gauge import compiler
from lattice_flows.config.fit import FitConfig
from lattice_flows.manifolds.flow import Flow
from lattice_flows.manifolds.spaces import SPACES
from lattice_flows.manifolds.student_mixture import KernelMixture
from lattice_flows.training.density.kernels import MAX_KERNEL_DIMENSION, fit_kernels
from lattice_flows.training.density.mixture import fit_mixture
from lattice_flows.training.density.split import PointSplit, estimate_mean
from lattice_flows.training.losses.likelihood import LikelihoodLoss, create_likelihood_phase
from lattice_flows.training.model_builders.model_builder import (
    Architecture,
    ModelBuilder,
    TrainingPhase,
)
from lattice_flows.training.model_builders.target_flow import (
    build_manifold_flow,
    create_manifold_architecture,
)

_CHUNK_ROW_COUNT = 1024
# The initial mixture is close to optimal, so the noise of the steps hides their gain until the
# learning rate has decayed.
_MAX_STALLED_STEP_COUNT = 2500


def compute_log_q(flow: Flow, points: Any) -> Any:
    """Return log q `[row]` of `points` `[coordinate, row]`."""
    return flow.log_density(points)


def evaluate_log_q(flow: Flow, points: np.ndarray) -> np.ndarray:
    """Return `compute_log_q(flow, points)`, in chunks of one shape."""
    evaluate_chunk, row_count = compiler.compile_function(compute_log_q), points.shape[1]
    starts = range(0, row_count, _CHUNK_ROW_COUNT)
    chunks = (points.take(each + np.arange(_CHUNK_ROW_COUNT), 1, mode="wrap") for each in starts)
    return np.concatenate([evaluate_chunk(flow, chunk) for chunk in chunks])[:row_count]


class DensityFlowBuilder(ModelBuilder):
    """Fits a mixture by EM, trains it together with a flow, and then adds kernels if they help."""

    def __init__(self, config: FitConfig, split: PointSplit) -> None:
        self._config, self._split = config, split
        self._space = SPACES[config.target.space](config.target.dim)

    def initialise_model(self) -> tuple[Architecture, Flow]:
        config = self._config
        base = fit_mixture(self._space, self._split, config.model.base_components, config.seed)
        architecture = create_manifold_architecture(config) | {"mixture": base.component_count}
        bijection = build_manifold_flow(architecture, config.seed).bijection
        return architecture, Flow(base, bijection, train_base=True)

    def get_step_counts(self, architecture: Architecture) -> list[int]:
        return [self._config.resolved_defaults.steps]

    def create_phase(self, model: Flow, phase_index: int) -> TrainingPhase:
        defaults = self._config.resolved_defaults
        return create_likelihood_phase(
            model,
            LikelihoodLoss(compute_log_q),
            self._split.training,
            self._split.validation,
            learning_rate=defaults.learning_rate,
            batch_size=defaults.batch,
            max_stalled_step_count=_MAX_STALLED_STEP_COUNT,
        )

    def extend_model(
        self, architecture: Architecture, model: Flow, step_count: int
    ) -> tuple[Architecture, Flow]:
        """Add the kernels. The key `validation` is the mean log q and its error."""
        split, space = self._split, self._space
        log_q = evaluate_log_q(model, split.validation)
        is_enabled = self._config.model.kernels and space.dim <= MAX_KERNEL_DIMENSION
        if is_enabled and (fit := fit_kernels(space, split, log_q)):
            model, log_q = KernelMixture(model, fit.kernels, fit.weight), fit.validation_log_q
            architecture = architecture | {"kernels": fit.kernels.component_count}
        validation = estimate_mean(log_q, split.validation_groups[: len(log_q)])
        return architecture | {"validation": validation}, model

    def describe_model(self, architecture: Architecture) -> str:
        kind, count = architecture["kind"], architecture["mixture"]
        return f"{kind['layers']} × {kind['flow']} on a mixture of {count} components"
