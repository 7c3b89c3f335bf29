"""Selection of the sampling method. It depends only on the inputs, and is then fixed for a run."""

from collections.abc import Callable
from typing import NamedTuple

from lattice_flows.config import Config, TargetConfig, TheoryConfig
from lattice_flows.config.capabilities import (
    METHOD_CAPABILITIES,
    MODEL_CAPABILITIES,
    require_coupling_layer_support,
    select_integration_method,
    supports_coupling_layers,
)
from lattice_flows.config.chains import enable_sector_observables
from lattice_flows.config.path import MAX_ANNEALING_PATHS
from lattice_flows.config.sections import INTEGRATION_METHODS, Method
from lattice_flows.config.user_model import find_flow_key
from lattice_flows.errors import InputError

type VarianceEstimator = Callable[[TheoryConfig], float]
"""Returns the variance of log w under the best plaquette flow. It executes the user's terms."""

_MAX_FLOW_VARIANCE = 2.0
_FITTED_FLOW_CAPABILITY = MODEL_CAPABILITIES["coupling-flow"]._replace(
    description="a flow that is fitted to theory.terms", uses_checkerboard=False
)


class MethodSelection(NamedTuple):
    """A sampling method, and the reason for it as a clause of the log message."""

    method: Method
    reason: str

    def __str__(self) -> str:
        return f"Method: {self.method}, since {self.reason}."


def select_method(
    config: Config,
    existing_config: Config | None = None,
    *,
    requires_model: bool = False,
    estimate_variance: VarianceEstimator | None = None,
) -> MethodSelection:
    """Resolve `config.sample.method`, which may be "auto".

    `existing_config` is the config of the run being resumed. `requires_model` is true if the caller
    requests a trained model. Without `estimate_variance`, a flow is assumed to suit a user's terms
    in two dimensions.
    """
    if config.sample.method != "auto":
        return MethodSelection(config.sample.method, "sample.method specifies it")
    if isinstance(config, TargetConfig):
        return MethodSelection("flow", "the config has a [target]")
    if (
        isinstance(existing_config, TheoryConfig)
        and existing_config.path.from_beta == config.path.from_beta
    ):
        return MethodSelection(existing_config.sample.method, "the existing run uses it")
    if key := find_flow_key(config.model, config.train):
        return MethodSelection("flow", f"{key} is set")
    requires_model = requires_model or bool(config.train.steps or config.train.minutes)
    if config.theory.terms and not (config.theory.fermions or config.path.from_beta):
        return _select_method_for_user_terms(config, requires_model, estimate_variance)
    return _select_method_for_theory(config, requires_model)


def _select_method_for_user_terms(
    config: TheoryConfig, requires_model: bool, estimate_variance: VarianceEstimator | None
) -> MethodSelection:
    if len(config.theory.lattice) > 2 or config.theory.weight_settings:
        return MethodSelection("integration", "the ESS of a flow is unknown for theory.terms")
    if requires_model or not estimate_variance:
        return MethodSelection("flow", "a trained model is requested")
    if (variance := estimate_variance(config)) < _MAX_FLOW_VARIANCE:
        return MethodSelection("flow", "a single-plaquette action approximates theory.terms")
    return MethodSelection(
        "integration",
        f"the log weights of a plaquette flow would have a variance of {variance:.3g}",
    )


def _select_method_for_theory(config: TheoryConfig, requires_model: bool) -> MethodSelection:
    theory = config.theory
    integration = select_integration_method(theory)
    if config.path.from_beta:
        return MethodSelection(integration, "a flow alone gives no difference of log Z")
    if theory.fermions:
        return MethodSelection("flow", "its weights hold the exact fermion determinant")
    if len(theory.lattice) == 2 and theory.is_pure_gauge and not theory.is_improved:
        return MethodSelection(
            "flow", "the plaquette flow is nearly exact for the 2D Wilson action"
        )
    if theory.is_action_zero:
        return MethodSelection("flow", "at beta = 0 there is no path to integrate")
    if theory.weight_settings:
        return MethodSelection(integration, "coupling layers do not support plaquette weights")
    if not (theory.is_flow_feasible and theory.is_within_coupling_layer_limit):
        return MethodSelection(integration, "no flow has a usable ESS at this beta and volume")
    if not (requires_model or supports_coupling_layers(theory)):
        return MethodSelection(integration, "coupling layers do not support these extents")
    if config.sample.target_error and not requires_model:
        return MethodSelection(
            integration, "it should reach sample.target_error before a flow is trained"
        )
    return MethodSelection("flow", "a flow has a usable ESS at this beta and volume")


def apply_method(config: Config, method: Method) -> Config:
    """Return `config` as a run of `method` stores it. Raise `InputError` for unsupported keys."""
    config = config.model_copy(
        update={"sample": config.sample.model_copy(update={"method": method})}
    )
    if isinstance(config, TargetConfig):
        if method != "flow":
            raise InputError(
                f"sample.method = {method!r} needs a [theory], and this config has a [target]. "
                "Remove the key."
            )
        return config
    config.observables.validate_for_theory(config.theory)
    METHOD_CAPABILITIES[method].require_support(config.theory)
    if method != "flow":
        if key := find_flow_key(config.model, config.train):
            raise InputError(f"{key} needs a flow, and the method is {method}. Remove the key.")
        if config.path.from_beta == config.theory.beta and (
            config.theory.beta or config.theory.is_pure_gauge
        ):
            raise InputError(
                f"path.from_beta and theory.beta are both {config.theory.beta:g}, so there is "
                "no path between them. Change one, or use `lattice-flows heatbath`."
            )
        if method == "annealing" and (config.sample.count or 0) > MAX_ANNEALING_PATHS:
            raise InputError(
                f"sample.count: annealing runs {MAX_ANNEALING_PATHS:,} paths at most. Lower it."
            )
        if method in INTEGRATION_METHODS:
            _require_monitored_charge(config)
        return enable_sector_observables(config)
    if config.path.from_beta:
        raise InputError(
            f"path.from_beta = {config.path.from_beta:g}: a flow gives the absolute log Z. "
            f'Remove the key, or set sample.method = "{select_integration_method(config.theory)}".'
        )
    if config.model.factory:
        return config
    if select_model(config) == "plaquette-flow" and config.theory.terms:
        _FITTED_FLOW_CAPABILITY.require_support(config.theory)
    if select_model(config) == "coupling-flow":
        require_coupling_layer_support(config.theory, config.coupling_layer_config)
    else:
        MODEL_CAPABILITIES[select_model(config)].require_support(config.theory)
    return config


def select_model(config: TheoryConfig) -> str:
    """Return the key in `MODEL_CAPABILITIES` of the model that a run of `config` trains."""
    if config.sample.method == "annealing":
        return "annealer"
    if config.theory.fermions and config.theory.group == "u1":
        return "fermion-flow"
    return "coupling-flow" if config.coupling_layer_config else "plaquette-flow"


def _require_monitored_charge(config: TheoryConfig) -> None:
    """Require theory.beta >= path.from_beta: the charge is measured only at theory.beta.

    It freezes first at the largest beta of the path.
    """
    theory = config.theory
    if theory.has_topological_charge and config.path.from_beta > theory.beta:
        raise InputError(
            f"path.from_beta = {config.path.from_beta:g} is above theory.beta, where a frozen "
            "topological charge would go unseen. Swap the two; that only changes the sign."
        )
