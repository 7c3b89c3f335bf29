"""Reuse of a trained model on another lattice."""

from lattice_flows.config import Config, TheoryConfig
from lattice_flows.config.capabilities import METHOD_CAPABILITIES, require_coupling_layer_support
from lattice_flows.config.sections import INTEGRATION_METHODS
from lattice_flows.errors import InputError
from lattice_flows.storage.run_directory import RunDirectory
from lattice_flows.training.model_builders.model_builder import Architecture
from lattice_flows.training.model_checkpoint import ModelCheckpoint


def load_trained_checkpoint(run_directory: RunDirectory) -> ModelCheckpoint:
    """Read the final model of `run_directory`. Raise `InputError` if it has none."""
    if not run_directory.model.exists():
        if (method := run_directory.read_config().sample.method) in INTEGRATION_METHODS:
            raise InputError(
                f"{run_directory.path} is a run of {method}, which has no model. "
                'Train one in another directory, with sample.method = "flow".'
            )
        raise InputError(
            f"{run_directory.path} has no trained model. Finish `lattice-flows train` first."
        )
    return ModelCheckpoint.from_file(run_directory.model)


def check_lattice_compatibility(architecture: Architecture, config: Config) -> None:
    """Raise `InputError` unless the layers of `architecture` support `config.theory.lattice`."""
    if isinstance(config, TheoryConfig):
        dimension_count = (architecture.get("path") or architecture.get("couplings") or {}).get(
            "dimensions", 2
        )
        if "factory" in architecture:
            dimension_count = len(architecture["lattice"])
        if len(config.theory.lattice) != dimension_count:
            raise InputError(
                f"theory.lattice = {list(config.theory.lattice)}: the model is for "
                f"{dimension_count} dimensions. Train a new model for this lattice."
            )
        METHOD_CAPABILITIES["flow"].require_support(config.theory)
        require_coupling_layer_support(config.theory, architecture.get("couplings"))
