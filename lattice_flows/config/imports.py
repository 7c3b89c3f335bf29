"""The config of an imported ensemble, which `--set` and the files determine."""

from typing import cast

from lattice_flows.config import Config, TheoryConfig
from lattice_flows.config.chains import enable_sector_observables
from lattice_flows.config.loading import Overrides, load_config
from lattice_flows.config.observable_requests import add_implied_keys, require_exact_determinant
from lattice_flows.errors import InputError

_SINGLE_CHAIN = {"sample": {"save_every": 1}, "heatbath": {"chains": 1, "start": "cold"}}
_PLACEHOLDER_THEORY = {"group": "u1", "beta": 1.0}


def validate_field_keys(overrides: Overrides, existing_config: Config | None = None) -> None:
    """Raise `InputError` for what is wrong in `overrides` whatever the files hold."""
    for key in overrides:
        if not (key == "seed" or key.startswith(("theory.", "observables."))):
            raise InputError(
                f"{key} does not apply to fields from files. Set only theory.* and observables.* "
                "keys."
            )
    # Fermions need two dimensions, and a twist may name any of four.
    lattice = [4] * (4 if "theory.twist" in overrides else 2)
    load_config(
        existing_config or {"theory": _PLACEHOLDER_THEORY | {"lattice": lattice}}, overrides
    )


def validate_import_keys(overrides: Overrides, existing_config: Config | None) -> None:
    """Apply `validate_field_keys`, and require `theory.beta` for a new run."""
    validate_field_keys(overrides, existing_config)
    if not (existing_config or "theory.beta" in overrides):
        raise InputError(
            "theory.beta is missing, and gauge files do not record it. Give the coupling at which "
            "they were sampled, as in --set theory.beta=6.0."
        )


def plan_import(overrides: Overrides, existing_config: Config | None) -> TheoryConfig:
    """Return the config of `overrides`. Keys that they omit are those of `existing_config`."""
    config = cast(
        TheoryConfig, load_config(existing_config or _SINGLE_CHAIN, add_implied_keys(overrides))
    )
    config.observables.validate_for_theory(config.theory)
    require_exact_determinant(config.theory, "Omit theory.fermions.")
    return enable_sector_observables(config)
