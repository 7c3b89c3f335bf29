"""Resolution of a job's method and seed, and validation against an existing run, without JAX."""

from typing import cast

from lattice_flows.config import Config, TheoryConfig
from lattice_flows.config.chains import prepare_chain_config
from lattice_flows.config.loading import Overrides, load_config
from lattice_flows.config.method_selection import (
    MethodSelection,
    VarianceEstimator,
    apply_method,
    select_method,
)
from lattice_flows.config.sections import INTEGRATION_METHODS
from lattice_flows.config.start_theory import (
    resolve_segments,
    resolve_start_theory,
    select_difference_method,
)
from lattice_flows.errors import InputError

_KEYS_FIXED_BY_MODEL: tuple[str, ...] = (
    "theory.group",
    "target.space",
    "target.dim",
    "model.",
    "train.",
    "sample.method",
)
_KEYS_FIXED_BY_ANNEALING = (
    "theory.beta",
    "theory.action",
    "theory.rectangle",
    "path.from_beta",
    "path.over_relaxations",
)


def plan_run(
    config: Config,
    existing_config: Config | None,
    *,
    requires_model: bool = False,
    estimate_variance: VarianceEstimator | None = None,
) -> tuple[Config, MethodSelection]:
    """Return the config that the run stores, and its method; arguments as for `select_method`.

    Raises `InputError` if the method does not support `config`.
    """
    if start_theory := resolve_start_theory(config):
        selection = select_difference_method(
            cast(TheoryConfig, config), start_theory, existing_config
        )
    else:
        selection = select_method(
            config,
            existing_config,
            requires_model=requires_model,
            estimate_variance=estimate_variance,
        )
    config = apply_method(_inherit_seed(config, existing_config), selection.method)
    if requires_model and selection.method in INTEGRATION_METHODS:
        raise InputError(
            f"The method is {selection.method}, since {selection.reason}, and it has nothing to "
            'train. Use `lattice-flows run`, or set sample.method = "flow" in a new run.'
        )
    needs_heat_bath = selection.method in ("annealing", "controlled-integration")
    if needs_heat_bath and cast(TheoryConfig, config).heatbath.kernel == "hmc":
        raise InputError(
            f'heatbath.kernel = "hmc": {selection.method} needs the heat bath. Remove the key, or '
            'set sample.method = "integration".'
        )
    if selection.method in INTEGRATION_METHODS:
        resolve_segments(cast(TheoryConfig, config))
    return config, selection


def plan_heat_bath(
    config: Config, existing_config: Config | None, kernel_name: str = "heatbath"
) -> TheoryConfig:
    """Validate `config` for chains of `kernel_name`, in a directory with `existing_config`."""
    return prepare_chain_config(_inherit_seed(config, existing_config), kernel_name)


def plan_resampling(
    source_config: Config, overrides: Overrides | None, output_config: Config | None = None
) -> tuple[Config, MethodSelection]:
    """Return the config and method for sampling with the model, if any, of `source_config`.

    `output_config` is the config that the output directory already contains. If `overrides` change
    the distribution and set no seed, the seed is that config's, or else a newly derived one.
    """
    requested_config = load_config(source_config, overrides)
    config, selection = plan_run(requested_config, source_config)
    if selection.method not in INTEGRATION_METHODS:
        _require_same_model(source_config, config)
    seed = select_resampling_seed(source_config, requested_config, overrides, output_config)
    return config.replace_seed(seed), selection


def select_resampling_seed(
    source_config: Config, config: Config, overrides: Overrides | None, output_config: Config | None
) -> int:
    """Return the seed of `plan_resampling` for `config`: `source_config` with `overrides`."""
    if "seed" in (overrides or {}) or config.derive_seed() == source_config.derive_seed():
        return config.seed
    return output_config.seed if output_config else config.derive_seed(source_config.seed)


def _inherit_seed(config: Config, existing_config: Config | None) -> Config:
    """Return `config` with the seed of `existing_config`, unless it sets a seed explicitly."""
    return (
        config.replace_seed(existing_config.seed)
        if existing_config and config.has_default_seed
        else config
    )


def _require_same_model(training_config: Config, config: Config) -> None:
    fixed_keys = _KEYS_FIXED_BY_MODEL + _KEYS_FIXED_BY_ANNEALING * (
        training_config.sample.method == "annealing"
    )
    training_values = training_config.flatten_values()
    for key, value in config.flatten_values().items():
        if key.startswith(fixed_keys) and value != training_values[key]:
            raise InputError(f"{key} is fixed by the trained model. Train another to change it.")
