"""The points in a job at which a user's model, loss and data are checked."""

import numpy as np

from lattice_flows.config import Config
from lattice_flows.targets.user_functions import UserFunction
from lattice_flows.training.model_checkpoint import ModelCheckpoint
from lattice_flows.training.training_data import TrainingData
from lattice_flows.training.user_model.loading import ModelFactory, check_fingerprint, load_factory


def check_training_inputs(config: Config) -> None:
    """Raise `InputError` if the data, the loss or the untrained model of `config` is invalid."""
    if config.train.data:
        TrainingData(config)
    if config.train.loss_function:
        UserFunction(config.train.loss_function)
    if config.model.factory:
        factory = load_factory(config)
        factory.verify_model(factory.lattice)
        # Each rank and each later job loads the file again, and must get the same model.
        ModelFactory(config, None).check_unchanged(factory.describe_architecture())


def check_code_unchanged(checkpoint: ModelCheckpoint, config: Config) -> None:
    """Raise `InputError` if the factory or the loss was edited since `checkpoint` was trained."""
    if config.model.factory:
        load_factory(config, checkpoint.architecture)
    if config.train.loss_function:
        loss = UserFunction(config.train.loss_function)
        check_fingerprint(loss, np.empty(0), checkpoint.architecture["loss"])


def verify_trained_model(checkpoint: ModelCheckpoint, config: Config) -> None:
    """Raise `InputError` if `checkpoint` holds a user's model that is invalid for `config`."""
    if config.model.factory:
        factory = load_factory(config, checkpoint.architecture)
        factory.verify_model(factory.lattice)
        factory.verify_model(factory.lattice, checkpoint.list_user_weights())
