"""The construction, fingerprint and verification of the model that `model.factory` builds."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gauge.groups import GROUPS
from lattice_flows.config import Config, TheoryConfig
from lattice_flows.errors import InputError
from lattice_flows.manifolds.spaces import SPACES
from lattice_flows.runtime.progress import log_message
from lattice_flows.targets.user_functions import Fingerprint, UserFunction
from lattice_flows.training.serialised_names import Architecture
from lattice_flows.training.user_model.adapters import UserFlow, UserLinkModel, UserModel
from lattice_flows.training.user_model.geometry import (
    Geometry,
    LinkGeometry,
    SpaceGeometry,
    is_built_in,
)
from lattice_flows.training.user_model.verification import (
    MAX_JACOBIAN_DIMENSION,
    ModelVerifier,
    VerificationError,
)

type Lattice = tuple[int, ...]
"""Empty for a `[target]`."""

# Each is a period whose divisors a reduced extent shares with the original, and a minimum extent.
_LATTICE_REDUCTIONS = (24, 4), (12, 4), (4, 2)
# Above this dimension, the statistical test on the run's lattice costs more than a few batches.
_MAX_NORMALISATION_DIMENSION = 1 << 16
_latest_factory: list["ModelFactory"] = []


class ModelFactory:
    """The user's factory for `config`. It is called once per lattice; 64-bit mode must be on.

    A trained model's `architecture` supplies the seed and beta with which it was first built.
    """

    def __init__(self, config: Config, architecture: Architecture | None) -> None:
        assert config.model.factory
        self.config, self._function = config, UserFunction(config.model.factory)
        self.lattice = config.theory.lattice if isinstance(config, TheoryConfig) else ()
        self.inputs = architecture["inputs"] if architecture else _get_inputs(config)
        self._models: dict[Lattice, UserModel] = {}
        self._verified_keys: set[tuple[Lattice, bytes | None]] = set()

    def describe_architecture(self) -> Architecture:
        """Return the architecture of a new model, which identifies the code that builds it."""
        model = self.build_model(self.lattice)
        values = ModelVerifier(self._get_geometry(self.lattice)).compute_fingerprint_values(model)
        return {
            "factory": os.path.basename(self._function.location),
            "weight_count": sum(variable.size for variable in model.weights),
            "inputs": self.inputs,
            "lattice": list(self.lattice),
            "fingerprint": serialise_fingerprint(self._function, values),
        }

    def check_unchanged(self, architecture: Architecture) -> None:
        """Raise `InputError` unless this is the code that built `architecture`."""
        values = np.array(architecture["fingerprint"]["values"])
        self.build_model(self.lattice)
        check_fingerprint(self._function, values, architecture["fingerprint"])
        if architecture["lattice"] == list(self.lattice):
            values = np.array(self.describe_architecture()["fingerprint"]["values"])
            check_fingerprint(self._function, values, architecture["fingerprint"])

    def build_model(self, lattice: Lattice) -> UserModel:
        """Return a copy of the factory's untrained model for `lattice`."""
        if lattice not in self._models:
            config = self.config.replace_seed(self.inputs["seed"])
            if isinstance(config, TheoryConfig):
                keys = {"beta": self.inputs["beta"], "lattice": lattice}
                config = config.model_copy(update={"theory": config.theory.model_copy(update=keys)})
            model = self._function.call_function(config, **config.model.parameters or {})
            geometry = self._get_geometry(lattice)
            self._models[lattice] = (
                UserLinkModel(model, self._function, geometry.group)
                if isinstance(geometry, LinkGeometry)
                else UserFlow(model, self._function, geometry.space)
            )
        return self._models[lattice].copy_with_weights()

    def restore_model(self, lattice: Lattice, weights: list[np.ndarray]) -> UserModel:
        """Return the model for `lattice` with the trained `weights`, whose shapes must fit it."""
        if not (model := self.build_model(lattice)).accepts_weights(weights):
            raise self._function.create_input_error(
                f"builds weights whose shapes differ from the trained ones on "
                f"{self._get_geometry(lattice)}. Train a new model for it"
            )
        return model.copy_with_weights(weights)

    def verify_model(self, lattice: Lattice, weights: list[np.ndarray] | None = None) -> None:
        """Raise `InputError` unless the model on `lattice` passes the tests of `ModelVerifier`.

        It has the trained `weights`, or else perturbed initial ones. If `lattice` is too large
        for a dense Jacobian, the density is tested on a smaller one.
        """
        key = lattice, None if weights is None else b"".join(each.tobytes() for each in weights)
        if key in self._verified_keys:
            return
        geometry = self._get_geometry(lattice)
        small_lattice = self.reduce_lattice(lattice)
        if weights is not None:
            self.restore_model(lattice, weights)
        with self._prepare_test(lattice, weights) as (verifier, model):
            verifier.check_round_trip(model)
            is_custom = not is_built_in(model.unwrap_model())
            if is_custom and small_lattice == lattice:
                verifier.check_density(model, is_trained=weights is not None)
            elif is_custom and geometry.dimension <= _MAX_NORMALISATION_DIMENSION:
                verifier.check_normalisation(model)
        if is_custom and small_lattice != lattice:
            self._verify_on_smaller_lattice(small_lattice, weights)
        state = "perturbed initial" if weights is None else "trained"
        log_message(f"The model passes its tests on {geometry}, with {state} weights.")
        self._verified_keys.add(key)

    def _verify_on_smaller_lattice(
        self, lattice: Lattice, weights: list[np.ndarray] | None
    ) -> None:
        """Use the trained `weights` if their shapes do not depend on the lattice."""
        try:
            fits = weights is not None and self.build_model(lattice).accepts_weights(weights)
            self.verify_model(lattice, weights if fits else None)
        except InputError as error:
            raise InputError(
                f"{error} The Jacobian test replaces a large lattice by {list(lattice)}, so the "
                "factory must support that config.theory.lattice too."
            ) from None

    @contextlib.contextmanager
    def _prepare_test(
        self, lattice: Lattice, weights: list[np.ndarray] | None
    ) -> Iterator[tuple[ModelVerifier, Any]]:
        """Yield the verifier and the model, and convert a failed test to `InputError`."""
        geometry, model = self._get_geometry(lattice), self.build_model(lattice)
        verifier = ModelVerifier(geometry)
        if weights is None:
            state, tested_model = "perturbed initial", verifier.perturb_weights(model)
        else:
            state, tested_model = "trained", model.copy_with_weights(weights)
        try:
            yield verifier, tested_model
        except VerificationError as error:
            raise self._function.create_input_error(
                f"gives a model that is refused on {geometry}, with {state} weights: {error}"
            ) from None

    def reduce_lattice(self, lattice: Lattice) -> Lattice:
        """Return `lattice`, or smaller extents that masks of the same periods fit."""
        candidate = lattice
        for period, min_extent in _LATTICE_REDUCTIONS:
            if self._get_geometry(candidate).dimension > MAX_JACOBIAN_DIMENSION:
                candidate = tuple(_reduce_extent(each, period, min_extent) for each in lattice)
        return candidate

    def _get_geometry(self, lattice: Lattice) -> Geometry:
        if isinstance(config := self.config, TheoryConfig):
            return LinkGeometry(GROUPS[config.theory.group], lattice)
        return SpaceGeometry(SPACES[config.target.space](config.target.dim))


def load_factory(config: Config, architecture: Architecture | None = None) -> ModelFactory:
    """Return the factory of `config`, after checking that it built `architecture`, if given.

    Each public function loads its own `Config` object. The steps of one call therefore share
    their classes and compiled code, and the next call reads the user's file again.
    """
    inputs = architecture["inputs"] if architecture else _get_inputs(config)
    if not any(each.config is config and each.inputs == inputs for each in _latest_factory):
        _latest_factory[:] = [ModelFactory(config, architecture)]
    (factory,) = _latest_factory
    if architecture:
        factory.check_unchanged(architecture)
    return factory


def serialise_fingerprint(function: UserFunction, values: np.ndarray) -> dict[str, Any]:
    """Return the JSON values that identify `function`, whose results at probes are `values`."""
    fingerprint = function.create_fingerprint(values)
    return {name: getattr(fingerprint, name) for name in ("code", "values", "dependencies")}


def check_fingerprint(function: UserFunction, values: np.ndarray, saved: Mapping[str, Any]) -> None:
    """Raise `InputError` if `function` differs from `saved`, from `serialise_fingerprint`."""
    if difference := function.create_fingerprint(values).find_difference(Fingerprint(**saved)):
        raise InputError(
            f"{function.location} has been edited since its model's training was started: "
            f"{difference} differs. Undo the edit, seed any random numbers in the file, or train "
            "a new run with another --out."
        )


def _get_inputs(config: Config) -> dict[str, Any]:
    """The values that `sample --out` may change, while the model must stay the same."""
    beta = {"beta": config.theory.beta} if isinstance(config, TheoryConfig) else {}
    return {"seed": config.seed, **beta}


def _reduce_extent(extent: int, period: int, min_extent: int) -> int:
    candidates = itertools.count(min(min_extent, extent))
    return next(each for each in candidates if math.gcd(each, period) == math.gcd(extent, period))
