"""The builder for `model.factory`, `train.loss` and `train.data`."""

from operator import attrgetter
from typing import Any

import numpy as np
from flax import nnx
from jax import Array

from lattice_flows.config import Config, TheoryConfig
from lattice_flows.targets.target import GaugeTarget, Target
from lattice_flows.targets.user_functions import UserFunction
from lattice_flows.training.losses.likelihood import LikelihoodLoss, create_likelihood_phase
from lattice_flows.training.losses.links import LinkLoss
from lattice_flows.training.losses.user import UserLoss
from lattice_flows.training.model_builders.model_builder import (
    Architecture,
    ModelBuilder,
    TrainingPhase,
)
from lattice_flows.training.training_data import TrainingData
from lattice_flows.training.user_model.loading import load_factory, serialise_fingerprint

_DEFAULT_STEP_COUNT, _DEFAULT_DATA_STEP_COUNT = 1000, 1000
_DEFAULT_LINK_LOSS = "path"
_LINKS_PER_STEP, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 8192, 8, 64
# The data phase ends after this fraction of its steps without a lower validation loss.
_STALLED_FRACTION = 0.25
# At the full learning rate, a later reverse or path loss drops the modes that the data taught.
_FINE_TUNING_FACTOR = 0.1


class CustomTrainingBuilder(ModelBuilder):
    """Fits the model to `train.data`, if that is set, and then trains it on `target`.

    `built_in` supplies whatever `config` leaves to it: the model, and the phases on the target.
    It is None only for a user's model of a theory.
    """

    def __init__(self, config: Config, target: Target, built_in: ModelBuilder | None) -> None:
        self._config, self._target, self._built_in = config, target, built_in
        self._architecture: Architecture = {}
        train = config.train
        self._loss: UserLoss | LinkLoss | None = None
        if train.loss_function:
            self._loss = UserLoss(UserFunction(train.loss_function))
        if isinstance(config, TheoryConfig):
            if not self._loss and (train.loss or not built_in):
                self._loss = LinkLoss(train.loss or _DEFAULT_LINK_LOSS)
            link_count = config.theory.link_count
            batch_size = np.clip(_LINKS_PER_STEP // link_count, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE)
            self._step_count = _DEFAULT_STEP_COUNT if train.steps is None else train.steps
            self._settings: dict[str, Any] = {
                "learning_rate": train.learning_rate,
                "batch_size": train.batch or int(batch_size),
                "sample_cost": target.proposal_cost // 32 + 1,
            }
        else:
            defaults = config.resolved_defaults
            self._step_count = defaults.steps
            self._settings = {"learning_rate": defaults.learning_rate, "batch_size": defaults.batch}
        self._data_step_count = (train.data_steps or _DEFAULT_DATA_STEP_COUNT) * bool(train.data)

    def initialise_model(self) -> tuple[Architecture, nnx.Module]:
        if self._config.model.factory:
            factory = load_factory(self._config)
            architecture = factory.describe_architecture()
            model: nnx.Module = factory.build_model(factory.lattice)
        else:
            assert self._built_in
            architecture, model = self._built_in.initialise_model()
        if isinstance(self._loss, UserLoss):
            architecture["loss"] = serialise_fingerprint(self._loss.function, np.empty(0))
        if self._config.train.data:
            architecture["data"] = TrainingData(self._config).describe_rows()
        return architecture, model

    def get_step_counts(self, architecture: Architecture) -> list[int]:
        """The first phase is that of the data, so it is empty without `train.data`."""
        self._architecture = architecture
        if not architecture.get("weight_count", 1):
            return []
        if self._loss or not self._built_in:
            return [self._data_step_count, self._step_count]
        step_counts = self._built_in.get_step_counts(architecture)
        return [self._data_step_count, *(each * bool(self._step_count) for each in step_counts)]

    def create_phase(self, model: Any, phase_index: int) -> TrainingPhase:
        if not phase_index:
            return create_likelihood_phase(
                model,
                LikelihoodLoss(self._compute_log_q),
                *TrainingData(self._config).split_points(self._architecture["data"]),
                max_stalled_step_count=int(_STALLED_FRACTION * self._data_step_count),
                **self._settings,
            )
        if self._loss:
            estimate_ess = attrgetter("ess_statistic")
            phase = TrainingPhase(
                model, self._target, self._loss, estimate_ess=estimate_ess, **self._settings
            )
        else:
            assert self._built_in
            phase = self._built_in.create_phase(model, phase_index - 1)
        factor = _FINE_TUNING_FACTOR if self._data_step_count else 1
        return phase._replace(learning_rate=factor * phase.learning_rate)

    def _compute_log_q(self, model: Any, points: Any) -> Array:
        if isinstance(self._target, GaugeTarget):
            return self._target.adapt_model(model).compute_log_q(points)
        return model.log_density(points)

    def describe_model(self, architecture: Architecture) -> str:
        if "factory" in architecture:
            description = f"{architecture['factory']}, of {architecture['weight_count']:,} weights"
        else:
            assert self._built_in
            description = self._built_in.describe_model(architecture)
        return description + ", first on train.data" * ("data" in architecture)

    def extend_model(
        self, architecture: Architecture, model: Any, step_count: int
    ) -> tuple[Architecture, Any]:
        if self._config.model.factory or not self._built_in:
            return architecture, model
        return self._built_in.extend_model(architecture, model, step_count)
