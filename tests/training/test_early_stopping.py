import numpy as np
import pytest
from flax import nnx

from lattice_flows import Options, Stopped, load_config
from lattice_flows.job import start_job
from lattice_flows.storage.run_directory import RunDirectory
from lattice_flows.training.losses.likelihood import LikelihoodLoss, create_likelihood_phase
from lattice_flows.training.model_builders.model_builder import ModelBuilder
from lattice_flows.training.stage import train_model
from tests.helpers import SMALL, create_stopping_options

pytestmark = pytest.mark.usefixtures("quick_compiler")

TRAINING_MEAN, STEP_COUNT, MAX_STALLED_STEP_COUNT = 3.0, 1000, 100


class Gaussian(nnx.Module):
    def __init__(self):
        self.offset = nnx.Param(np.zeros(()))

    def compute_log_q(self, points):
        return -((points - self.offset.get_value()) ** 2) / 2


class GaussianBuilder(ModelBuilder):
    def __init__(self, validation_mean):
        self.validation_mean = validation_mean

    def initialise_model(self):
        return {}, Gaussian()

    def get_step_counts(self, architecture):
        return [STEP_COUNT]

    def create_phase(self, model, phase_index):
        spread = np.linspace(-1, 1, 37)
        return create_likelihood_phase(
            model,
            LikelihoodLoss(Gaussian.compute_log_q),
            TRAINING_MEAN + spread,
            self.validation_mean + spread,
            learning_rate=0.01,
            batch_size=8,
            max_stalled_step_count=MAX_STALLED_STEP_COUNT,
        )

    def describe_model(self, architecture):
        return "a Gaussian"


@pytest.fixture(autouse=True)
def gaussian_architecture(monkeypatch):
    monkeypatch.setattr(
        "lattice_flows.training.model_checkpoint.build_model", lambda *_: Gaussian()
    )


def train_gaussian(path, validation_mean, options=None):
    with start_job(
        load_config(SMALL), RunDirectory(path), options or Options(), lambda _: None
    ) as job:
        return train_model(job, builder=GaussianBuilder(validation_mean))


def test_training_keeps_the_minimum_of_the_validation_loss_and_resumes(tmp_path):
    expected = train_gaussian(tmp_path / "whole", 1.0)
    assert expected.weights["offset"] == pytest.approx(1, abs=0.1)
    best_step = expected.history[np.nanargmin(expected.history[:, 2]), 0]
    assert expected.get_latest_value("step") == best_step + MAX_STALLED_STEP_COUNT
    # The stop is after the minimum, so its parameters come from the checkpoint.
    with pytest.raises(Stopped):
        train_gaussian(
            tmp_path / "resumed", 1.0, create_stopping_options(len(expected.history) - 3)
        )
    actual = train_gaussian(tmp_path / "resumed", 1.0)
    assert actual.model_hash == expected.model_hash
    np.testing.assert_array_equal(actual.history[:, [0, 2]], expected.history[:, [0, 2]])


def test_the_initial_parameters_are_kept_if_no_step_improves_on_them(tmp_path):
    assert train_gaussian(tmp_path / "run", -1.0).weights["offset"] == 0
