"""Validation of a config for the command `pressure`, and the configs of its two lattices."""

import math
from typing import cast

from lattice_flows.config import Config, TheoryConfig
from lattice_flows.config.capabilities import KERNEL_CAPABILITIES
from lattice_flows.config.loading import load_config
from lattice_flows.config.planning import plan_run
from lattice_flows.config.sections import INTEGRATION_METHODS
from lattice_flows.errors import InputError

_FLOAT32_EPSILON, _MAX_DEFAULT_OVER_RELAXATIONS = 2.0**-23, 8
# The bound on rounding then adds 2% to the error, and still allows a third of the target.
_MAX_ROUNDING_FRACTION = 0.2


def plan_pressure(config: Config, existing_config: Config | None) -> TheoryConfig:
    """Return the config that the run stores, with its method, kernel and reference lattice.

    `existing_config` is that of the run being resumed. Raise `InputError` if `config` has no
    pressure that the two integrations can give.
    """
    if not isinstance(config, TheoryConfig):
        raise InputError("The pressure needs a [theory], and this config has a [target].")
    _require_supported_theory(config)
    reference_lattice = _resolve_reference_lattice(config)
    overrides: dict[str, object] = {"pressure.reference_lattice": reference_lattice}
    try:
        reference_config = load_config(config, {"theory.lattice": reference_lattice})
    except InputError as error:
        raise InputError(
            f"pressure.reference_lattice = {reference_lattice} is invalid: {error}"
        ) from None
    has_heat_bath = config.heatbath.kernel != "hmc" and all(
        KERNEL_CAPABILITIES["heatbath"].supports_theory(each.theory)
        for each in (config, cast(TheoryConfig, reference_config))
    )
    if not has_heat_bath:
        if config.sample.method == "controlled-integration":
            raise InputError(
                'sample.method = "controlled-integration" needs the heat bath on both '
                f"theory.lattice = {list(config.theory.lattice)} and pressure.reference_lattice = "
                f'{reference_lattice}. Set sample.method = "integration", which can use HMC.'
            )
        overrides["heatbath.kernel"] = "hmc"
    elif config.pressure.allow_float32 and _is_float32_sufficient(config, existing_config):
        overrides["heatbath.precision"] = "float32"
    if config.sample.method == "auto" and existing_config and has_heat_bath:
        overrides["sample.method"] = existing_config.sample.method
    elif config.sample.method == "auto":
        overrides["sample.method"] = "controlled-integration" if has_heat_bath else "integration"
    elif config.sample.method not in INTEGRATION_METHODS:
        raise InputError(
            f"sample.method = {config.sample.method!r}: the pressure is computed by "
            "thermodynamic integration. Remove the key."
        )
    return cast(TheoryConfig, plan_run(load_config(config, overrides), existing_config)[0])


def list_lattice_configs(config: TheoryConfig) -> dict[str, TheoryConfig]:
    """Return `config`, a result of `plan_pressure`, on the "thermal" and the "reference" lattice.

    Each has its own seed, so it shares no random numbers with the other or with a `run`.
    """
    reference = config.theory.model_copy(update={"lattice": config.pressure.reference_lattice})
    configs = {"thermal": config, "reference": config.model_copy(update={"theory": reference})}
    return {
        name: each.replace_seed(each.derive_seed(config.seed)) for name, each in configs.items()
    }


def _is_float32_sufficient(config: TheoryConfig, existing_config: Config | None) -> bool:
    """Compare the target error with `IntegrationPlan.rounding_bias`, integrated from β = 0.

    A resumed run keeps its precision.
    """
    if isinstance(existing_config, TheoryConfig):
        return existing_config.heatbath.precision == "float32"
    theory, coefficient = config.theory, config.theory.rectangle_coefficient
    dimension_count = len(theory.lattice)
    site_weight = math.comb(dimension_count, 2) * (abs(1 - 8 * coefficient) + 2 * abs(coefficient))
    pass_count = 2 + (config.path.over_relaxations or _MAX_DEFAULT_OVER_RELAXATIONS)
    bound = _FLOAT32_EPSILON * pass_count * site_weight * theory.lattice[-1] ** dimension_count
    max_beta = max(theory.beta, config.path.from_beta)
    return bound * max_beta < _MAX_ROUNDING_FRACTION * (config.sample.target_error or 0)


def _require_supported_theory(config: TheoryConfig) -> None:
    if config.path.start_keys:
        raise InputError(
            "[path.from]: the pressure's path is in beta alone. Remove the section; "
            "path.from_beta gives a difference of pressures."
        )
    theory = config.theory
    settings = list(theory.weight_settings.values())
    settings += ["theory.fermions"] * bool(theory.fermions) + ["theory.terms"] * bool(theory.terms)
    if settings:
        raise InputError(
            f"{settings[0]}: `pressure` supports periodic, isotropic, pure gauge theories. Remove "
            "the key, or subtract the free_energy_density of a `run` on each lattice."
        )


def _resolve_reference_lattice(config: TheoryConfig) -> list[int]:
    lattice = list(config.theory.lattice)
    reference_lattice = list(config.pressure.reference_lattice or [*lattice[:-1], lattice[0]])
    if len(reference_lattice) != len(lattice):
        raise InputError(
            f"pressure.reference_lattice = {reference_lattice} must have {len(lattice)} extents, "
            f"as theory.lattice = {lattice} has."
        )
    if sorted(reference_lattice) == sorted(lattice):
        raise InputError(
            f"theory.lattice = {lattice} has the extents of its reference lattice, "
            f"{reference_lattice}, so the pressure is 0. Make the last extent, N_t, the shortest, "
            "or set pressure.reference_lattice."
        )
    return reference_lattice
