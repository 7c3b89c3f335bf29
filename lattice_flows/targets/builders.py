"""Construction of the `Target` that a config describes."""

import dataclasses

import jax
import numpy as np
from jax import Array

from gauge.actions import Action, ImprovedAction, Symmetry, WilsonAction
from gauge.fermions.term import FermionTerm
from gauge.groups import GROUPS
from gauge.lattice import Links
from lattice_flows.config import Config, TargetConfig, TheoryConfig
from lattice_flows.config.observables import MAX_COMPONENT_COUNT
from lattice_flows.config.sections import RESERVED_NAMES
from lattice_flows.config.theory import Theory, format_derivative_name
from lattice_flows.errors import InputError
from lattice_flows.manifolds.spaces import SPACES
from lattice_flows.storage.run_directory import RunDirectory
from lattice_flows.targets import measurements
from lattice_flows.targets.mode_search import generate_probe_uniforms
from lattice_flows.targets.plaquette_weights import build_plaquette_weights
from lattice_flows.targets.start_terms import compute_start_fingerprints
from lattice_flows.targets.target import EnergyTarget, GaugeTarget, Target
from lattice_flows.targets.term_checks import inspect_terms
from lattice_flows.targets.user_functions import Fingerprint, UserFunction, summarise_fingerprints
from lattice_flows.targets.user_terms import build_user_term


def build_action(theory: Theory, function_summary: str | None = None) -> Action:
    """Return the action of `theory`: its loop term, then the user's terms, then the fermions.

    No user code runs until the action is evaluated. The user's terms declare only the symmetries
    in `function_summary`, which is `Job.function_summary` or an ensemble's attribute `functions`.
    """
    arguments = GROUPS[theory.group], theory.lattice, theory.beta
    action = (
        ImprovedAction(*arguments, theory.rectangle_coefficient)
        if theory.is_improved
        else WilsonAction(*arguments, build_plaquette_weights(theory))
    )
    terms = list(action.terms)
    if theory.terms:
        terms.append(build_user_term(theory, function_summary))
    if fermions := theory.fermions:
        terms.append(FermionTerm(fermions.parameter, fermions.kind, fermions.flavours))
    return dataclasses.replace(action, terms=tuple(terms))


def build_target(config: Config) -> Target:
    """Return the target of `config`. This loads and executes the user's files."""
    if isinstance(config, TargetConfig):
        return build_energy_target(config)
    properties = inspect_terms(config.theory)
    action = build_action(config.theory, summarise_fingerprints(properties.fingerprints))
    measure_observables = measurements.build_measurement_function(
        config, has_centre_symmetry=action.has_symmetry(Symmetry.CENTRE)
    )
    if not properties.linear_parameters:
        return GaugeTarget(action, measure_observables)

    def measure_with_derivatives(links: Links) -> dict[str, Array]:
        return measure_observables(links) | {
            format_derivative_name(name): action.compute_parameter_derivative(links, name)
            for name in properties.linear_parameters
        }

    return GaugeTarget(action, measure_with_derivatives)


def build_energy_target(config: TargetConfig) -> EnergyTarget:
    """Load the energy and observables of `config.target`, and return their target."""
    energy, *observables = _load_functions(config)
    space = SPACES[config.target.space](config.target.dim)

    def measure_observables(points: Array) -> dict[str, Array]:
        return {each.name: jax.vmap(each, out_axes=-1)(points.T) for each in observables}

    return EnergyTarget(space, energy, energy.location, measure_observables)


def compute_fingerprints(config: Config) -> dict[str, Fingerprint]:
    """Validate the user's functions, and return their fingerprints by description."""
    if isinstance(config, TheoryConfig):
        term_fingerprints = inspect_terms(config.theory).fingerprints
        term_fingerprints = term_fingerprints | compute_start_fingerprints(config)
        return term_fingerprints | measurements.compute_observable_fingerprints(config)
    space = SPACES[config.target.space](config.target.dim)
    points = np.asarray(
        jax.jit(space.transform_uniforms)(generate_probe_uniforms(space.uniform_count))
    ).T
    return {
        function.location: function.compute_fingerprint(points)
        for function in _load_functions(config)
    }


def require_unreserved_names(config: Config, run_directory: RunDirectory) -> None:
    """Reject a `[target]` observable with a reserved name, unless the run already exists."""
    if isinstance(config, TheoryConfig) or run_directory.settings.exists():
        return
    for location in config.target.observables:
        if (name := location.rpartition(":")[2]) in RESERVED_NAMES:
            raise InputError(
                f"target.observables: the name {name} is taken by a built-in estimate. Give the "
                f"function another name, such as mean_{name} = {name}, and list that name."
            )


def _load_functions(config: TargetConfig) -> list[UserFunction]:
    target = config.target
    observables = (UserFunction(each, None, MAX_COMPONENT_COUNT) for each in target.observables)
    return [UserFunction(target.energy, target.parameters), *observables]
