"""The config schema: keys, defaults and limits. It imports no JAX, so validation is fast."""

import hashlib
import json
from typing import Any, Self

from pydantic import Field, model_validator

from lattice_flows.config.heatbath import HeatBathConfig
from lattice_flows.config.hmc import HmcConfig
from lattice_flows.config.link_model import LinkModel, LinkTrain
from lattice_flows.config.observables import Observables
from lattice_flows.config.path import CouplingPath
from lattice_flows.config.pressure import Pressure
from lattice_flows.config.sections import (
    EXPONENTIAL_MAPS,
    PORTABLE_CONTEXT,
    Integer,
    Sample,
    Section,
)
from lattice_flows.config.target import (
    MAX_EXPONENTIAL_MAP_DIMENSION,
    SpaceModel,
    SpaceTrain,
    Target,
)
from lattice_flows.config.target_defaults import ResolvedDefaults, resolve_defaults
from lattice_flows.config.theory import Theory

# Limit of train.batch * model.sweeps: backpropagation stores link fields per sample and sweep.
_MAX_FIELDS_PER_STEP = 4096
# Size of a derived seed: collisions are negligible, and float64 JSON readers represent it exactly.
_SEED_BYTE_COUNT = 5


class _SeededConfig(Section):
    seed: Integer = Field(
        1,
        ge=0,
        lt=2**63,
        description="of every random stream; by default, a hash of the theory or target",
        examples=[1],
    )
    """If the source omits it, `load_config` sets it to `derive_seed()`."""

    def derive_seed(self, salt: Any = None) -> int:
        """Hash the JSON value `salt`, such as a parent's seed, and the distribution into a seed.

        Keys at their defaults are excluded, so adding a key to the schema changes no seed.
        """
        keys = self.model_dump(
            mode="json",
            include={"theory", "target"},
            exclude={"target": {"observables"}},
            exclude_defaults=True,
            context=PORTABLE_CONTEXT,
        )
        digest = hashlib.sha256(json.dumps([salt, keys], sort_keys=True).encode()).digest()
        return int.from_bytes(digest[:_SEED_BYTE_COUNT])

    @property
    def has_default_seed(self) -> bool:
        return self.seed == self.derive_seed()

    def replace_seed(self, seed: int) -> Self:
        """Return a copy with `seed`."""
        return self.model_copy(update={"seed": seed})


class TheoryConfig(_SeededConfig):
    """The config of a gauge theory, with one attribute per TOML section."""

    theory: Theory
    model: LinkModel = LinkModel()
    train: LinkTrain = LinkTrain()
    sample: Sample = Sample()
    path: CouplingPath = CouplingPath()
    heatbath: HeatBathConfig = HeatBathConfig()
    hmc: HmcConfig = HmcConfig()
    observables: Observables = Observables()
    pressure: Pressure = Pressure()

    @property
    def site_count(self) -> int:
        return self.theory.site_count

    @property
    def coupling_layer_config(self) -> dict[str, Any]:
        return self.model.resolve_coupling_layer_config(
            self.theory, annealing=self.sample.method == "annealing"
        )

    def list_theory_options(self) -> list[str]:
        """Return `key=value` for each optional key of `theory` that is not at its default."""
        required = {"group", "lattice", "beta"}
        options = self.theory.model_dump(
            exclude=required, exclude_defaults=True, context=PORTABLE_CONTEXT
        )
        nested_options = {**options.pop("parameters", {}), **options.pop("fermions", {})}
        term_options = [f"term={term.rpartition(':')[2]}" for term in options.pop("terms", ())]
        return term_options + [
            f"{key}={value}" for key, value in (*options.items(), *nested_options.items())
        ]

    @model_validator(mode="after")
    def _validate_model(self) -> Self:
        self.model.validate_for_theory(self.theory, annealing=self.sample.method == "annealing")
        if (self.train.batch or 0) * self.coupling_layer_config.get(
            "sweeps", 0
        ) > _MAX_FIELDS_PER_STEP:
            raise ValueError(
                f"train.batch times model.sweeps is above {_MAX_FIELDS_PER_STEP:,}. "
                "Lower one of them"
            )
        return self


class TargetConfig(_SeededConfig):
    """The config of a user-defined energy on a torus or sphere, with one attribute per section."""

    target: Target
    model: SpaceModel = SpaceModel()
    train: SpaceTrain = SpaceTrain()
    sample: Sample = Sample()

    @property
    def site_count(self) -> int:
        return 1

    @property
    def resolved_defaults(self) -> ResolvedDefaults:
        return resolve_defaults(self.target, self.model, self.train)

    @model_validator(mode="after")
    def _validate_model(self) -> Self:
        model, space, dim = self.model, self.target.space, self.target.dim
        if model.flow in EXPONENTIAL_MAPS and (
            space == "torus" or dim > MAX_EXPONENTIAL_MAP_DIMENSION
        ):
            raise ValueError(
                f"model.flow = {model.flow!r} needs a sphere of dim "
                f"{MAX_EXPONENTIAL_MAP_DIMENSION} at most. Choose spline, mobius or ncp"
            )
        if model.coupling and (space == "sphere" or dim == 1):
            raise ValueError("model.coupling needs a torus of dim 2 or more. Remove the key")
        for component in model.base:
            component.validate_for_target(self.target)
        self.resolved_defaults.check_size(dim)
        return self


Config = TheoryConfig | TargetConfig
