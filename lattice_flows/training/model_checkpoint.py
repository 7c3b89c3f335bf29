"""Models and optimiser states in HDF5 files."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import jax
import numpy as np
from flax import nnx
from jax.tree_util import KeyPath

from lattice_flows.config import Config
from lattice_flows.manifolds.quantiles import DerivedTable
from lattice_flows.storage.hdf5 import open_hdf5, store_array
from lattice_flows.storage.identity import create_run_file
from lattice_flows.storage.training_history import HISTORY_COLUMNS
from lattice_flows.training.model_builders import build_model
from lattice_flows.training.model_builders.model_builder import Architecture
from lattice_flows.training.optimiser import TrainState
from lattice_flows.training.serialised_names import (
    TRAIN_STATE_NAMES,
    deserialise_fields,
    serialise_path,
)
from lattice_flows.training.user_model.loading import load_factory


@dataclass(frozen=True)
class ModelCheckpoint:
    """A model as NumPy arrays by serialised name, with its training history.

    `optimiser_arrays` is empty once training is complete.
    """

    architecture: Architecture
    weights: dict[str, np.ndarray]
    history: np.ndarray
    """Rows of `HISTORY_COLUMNS`."""
    optimiser_arrays: dict[str, np.ndarray]

    @classmethod
    def from_model(
        cls,
        architecture: Architecture,
        model: nnx.Module,
        history: np.ndarray,
        optimiser_arrays: dict[str, np.ndarray] | None = None,
    ) -> "ModelCheckpoint":
        """Copy the arrays of `model` to the host."""
        weights = _name_arrays(_select_saved_weights(model), _format_weight_path)
        return cls(architecture, weights, history, optimiser_arrays or {})

    @classmethod
    def from_file(cls, path: Path) -> "ModelCheckpoint":
        """Read `path` and verify its `model_hash`. Raise `InputError` if it is corrupt."""
        with open_hdf5(path) as file:
            checkpoint = cls(
                json.loads(file.attrs["architecture"]),
                _read_arrays(file["weights"]),
                file["history"][...],
                _read_arrays(file["optimiser"]),
            )
            if checkpoint.model_hash != file.attrs["model_hash"]:
                raise ValueError("the weights do not match their hash, model_hash")
            return checkpoint

    def write_file(self, path: Path, run_path: Path | None = None) -> None:
        """Write to `path`, with the config of the run at `run_path` (default: `path.parent`)."""
        with create_run_file(path, run_path or path.parent) as file:
            file.attrs.update(
                architecture=json.dumps(self.architecture), model_hash=self.model_hash
            )
            store_array(file, "history", self.history)
            for section, arrays in (
                ("weights", self.weights),
                ("optimiser", self.optimiser_arrays),
            ):
                group = file.create_group(section)
                for name, values in arrays.items():
                    store_array(group, name, values)

    def restore_model(self, config: Config | None = None) -> Any:
        """Build the model of `architecture`, and load `weights` into it.

        A user's model needs the run's `config`, and its `model.factory` is executed.
        """
        if "factory" in self.architecture:
            assert config
            factory = load_factory(config, self.architecture)
            return factory.restore_model(factory.lattice, self.list_user_weights())
        model = build_model(self.architecture)
        state = _select_saved_weights(model)
        nnx.update(model, _fill_arrays(state, self.weights, _format_weight_path))
        return model

    def list_user_weights(self) -> list[np.ndarray]:
        """Return the arrays of a user's model, in the order of `UserModel.weights`."""
        return [self.weights[f"weights.{index}"] for index in range(len(self.weights))]

    @property
    def model_hash(self) -> str:
        """The SHA-256 of `architecture` and `weights`."""
        digest = hashlib.sha256(json.dumps(self.architecture, sort_keys=True).encode())
        for name in sorted(self.weights):
            digest.update(name.encode() + self.weights[name].tobytes())
        return digest.hexdigest()

    def get_latest_value(self, column: str) -> float:
        """Return `column`, one of `HISTORY_COLUMNS`, from the last row of `history`."""
        return float(self.history[-1, HISTORY_COLUMNS.index(column)])


def serialise_train_state(state: TrainState) -> dict[str, np.ndarray]:
    """Return the arrays of `state` by serialised name, without its parameters."""
    return _name_arrays(_select_saved_fields(state), _format_key_path)


def restore_train_state(initial_state: TrainState, arrays: dict[str, np.ndarray]) -> TrainState:
    """Return `initial_state` with the `arrays` from `serialise_train_state` loaded into it."""
    saved = _fill_arrays(_select_saved_fields(initial_state), arrays, _format_key_path)
    return initial_state._replace(**deserialise_fields(TRAIN_STATE_NAMES, saved))


def _select_saved_weights(model: nnx.Module) -> dict[str, Any]:
    return nnx.to_pure_dict(nnx.state(model, nnx.Not(DerivedTable)))


def _select_saved_fields(state: TrainState) -> dict[str, Any]:
    return {name: getattr(state, field) for field, name in TRAIN_STATE_NAMES.items()}


def _name_arrays(tree: Any, format_path: Callable[[KeyPath], str]) -> dict[str, np.ndarray]:
    return {format_path(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def _fill_arrays(
    tree: Any, arrays: dict[str, np.ndarray], format_path: Callable[[KeyPath], str]
) -> Any:
    """The inverse of `_name_arrays`, given a `tree` with the same structure and shapes."""
    return jax.tree.map_with_path(
        lambda path, leaf: arrays[format_path(path)].reshape(leaf.shape), tree
    )


def _format_weight_path(path: KeyPath) -> str:
    return ".".join(map(str, serialise_path(path)))


def _format_key_path(path: KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _read_arrays(group: h5py.Group) -> dict[str, np.ndarray]:
    return {name: group[name][...] for name in group}
