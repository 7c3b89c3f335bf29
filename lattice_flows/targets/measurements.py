"""The measurement function for the observables of a gauge config."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from gauge import compiler, loops, sectors
from gauge.fermions.measurements import measure_fermions
from gauge.fermions.stochastic import estimate_fermions
from gauge.fermions.term import FermionTerm
from gauge.groups import GROUPS
from gauge.lattice import Links, apply_gauge_transformation, from_stored, to_stored
from gauge.observables import rectangle, standard_observables
from gauge.observables.smeared_loops import SMEARED_LOOP_MATRIX_NAME, measure_smeared_loop_matrix
from gauge.plaquette_weights import SPATIAL_NAME, TEMPORAL_NAME, UNIFORM_WEIGHTS, PlaquetteWeights
from lattice_flows.analysis.components import list_component_names
from lattice_flows.analysis.sector_names import format_centre_difference_name
from lattice_flows.config import TheoryConfig
from lattice_flows.config.observables import MAX_COMPONENT_COUNT, Observables
from lattice_flows.config.theory import Theory
from lattice_flows.errors import InputError
from lattice_flows.targets import gradient_flow
from lattice_flows.targets.derived_functions import DerivedFunction
from lattice_flows.targets.plaquette_weights import build_plaquette_weights
from lattice_flows.targets.target import MeasurementFunction
from lattice_flows.targets.user_functions import Fingerprint, UserFunction

type _WeightedMeasurement = Callable[[PlaquetteWeights | None, Links], dict[str, Array]]
"""The first argument is None for uniform weights."""

_RTOL, _ATOL = 1e-7, 1e-10
_RESERVED_NAME_PATTERN = re.compile(
    r"log_q|action|plaquette|rectangle(_\d+x1)?|specific_heat|magnetic_flux_\d\d(_[ab])?"
    r"|(exact_)?(log_z(_difference)?|free_energy(_density)?)"
    r"|polyakov_loop(_modulus)?|polyakov_correlator_\d+|(wilson_loop|creutz_ratio)_\d+x\d+"
    r"|topological_(charge|susceptibility)(_[ab])?(_squared)?|topological_charge_imaginary"
    r"|action_derivative_\w+"
    # The other keys of a result's JSON.
    r"|(reference_)?beta|reference_theory|method|ess|acceptance|samples|pareto_k|non_finite"
    r"|doubts|trusted|seconds|curve|path|annealing|chains|thermalisation|link_updates_per_second"
    r"|theory|target|seeds|is_complete|incomplete_runs|observables|observable_runs|diagnostic_codes"
    r"|sectors|hmc|trajectories_per_second|overrides|run_directory|error"
)
_DERIVED_NAME_PATTERN = re.compile(
    r"specific_heat|creutz_ratio_\d+x\d+|polyakov_(susceptibility|binder)|action_derivative_\w+"
    r"|topological_(susceptibility(_[ab])?|charge_imaginary)|mean_sign"
)


class _MeasurementFamily(NamedTuple):
    """Observables that are measured together. Their names are reserved while they are."""

    build_measurement: Callable[[Theory, Observables], MeasurementFunction | None]
    """Returns None if the family is not requested. It must not depend on `theory.beta`."""
    column_names: tuple[str, ...]
    derived_names: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    """The keys of `[observables]` on which the meaning of its columns depends."""


def _build_fermion_measurement(
    theory: Theory, observables: Observables
) -> MeasurementFunction | None:
    if not (fermions := theory.fermions):
        return None
    term = FermionTerm(fermions.parameter, fermions.kind, fermions.flavours)
    measure = measure_fermions if theory.is_within_determinant_limit else estimate_fermions
    return functools.partial(
        measure, term, GROUPS[theory.group], measures_mesons=observables.mesons
    )


def _build_potential_measurement(
    theory: Theory, observables: Observables
) -> MeasurementFunction | None:
    if not observables.potential:
        return None
    group, settings = (
        GROUPS[theory.group],
        observables.resolve_smeared_loop_settings(theory.lattice),
    )
    return lambda links: {
        SMEARED_LOOP_MATRIX_NAME: measure_smeared_loop_matrix(group, links, *settings)
    }


_FAMILIES = (
    _MeasurementFamily(
        _build_potential_measurement,
        (SMEARED_LOOP_MATRIX_NAME,),
        ("smeared_wilson_loop", "static_potential", "string_tension", "r0"),
        ("potential_smearing_steps", "potential_smearing_weight", "potential_max_size"),
    ),
    _MeasurementFamily(
        _build_fermion_measurement,
        ("condensate", "sign", "pion_correlator"),
        ("mean_sign", "pion_effective_mass"),
    ),
    _MeasurementFamily(
        gradient_flow.build_flowed_measurement,
        gradient_flow.FLOWED_COLUMN_NAMES,
        ("flowed_susceptibility",),
        ("flow_times",),
    ),
    _MeasurementFamily(
        gradient_flow.build_scale_measurement,
        gradient_flow.SCALE_COLUMN_NAMES,
        ("t2_energy", "t0", "w0", "topological_charge_squared"),
    ),
)


def build_measurement_function(
    config: TheoryConfig, *, has_centre_symmetry: bool = True
) -> MeasurementFunction:
    """Return the function from links to the observables of `config`, `[(component,) batch]`.

    Without user functions, equal configs give one tree structure, so compiled code is reused.
    `has_centre_symmetry` is of the user's terms.
    """
    theory, observables = config.theory, config.observables
    weights = build_plaquette_weights(theory) if theory.weight_settings else None
    if not observables.functions:
        # Measurements depend on neither β nor the user's terms. The weights are an argument of all
        # but the gradient flow.
        twist = theory.twist if observables.flow_times or observables.scales else ()
        keys = theory.model_copy(update={"beta": 0.0, "twist": twist}).model_dump_json(
            exclude={"terms", "parameters", "anisotropy"}
        )
        return Partial(_get_cached_measurement(keys, observables), weights)
    # A user's file may have been edited since it was last compiled.
    measure_observables = Partial(_create_measurement(theory, observables), weights)
    runs_chains = observables.measures_sectors or config.sample.method != "flow"
    if runs_chains and has_centre_symmetry and not theory.fermions:
        functions = _load_functions(theory, observables)
        return _add_centre_differences(measure_observables, theory, functions)
    return measure_observables


def get_measurement_settings(config: TheoryConfig) -> dict[str, dict[str, Any]]:
    """Return, for each column of a requested family, the JSON values of the keys that define it."""
    return {
        name: config.observables.model_dump(mode="json", include=set(family.keys))
        for family in _select_families(config.theory, config.observables)
        for name in family.column_names
    }


def load_derived_functions(config: TheoryConfig) -> list[DerivedFunction]:
    """Load the functions of `observables.derived`, after validating their names."""
    observables = config.observables
    _validate_names("derived", observables.derived_names, config.theory, observables)
    return [DerivedFunction(location) for location in observables.derived]


def compute_observable_fingerprints(config: TheoryConfig) -> dict[str, Fingerprint]:
    """Validate `config.observables` for the theory, and fingerprint the user's functions."""
    config.observables.validate_for_theory(config.theory)
    if config.observables.derived:
        _check_derived_functions(config)
    functions = _load_functions(config.theory, config.observables)
    if not functions:
        return {}
    probes, fingerprints = _sample_gauge_equivalent_fields(config.theory), {}
    for function in functions:
        fingerprints[f"the observable {function.name}"] = fingerprint = (
            function.compute_fingerprint(probes)
        )
        values, transformed_values = np.reshape(fingerprint.values, (2, -1))
        # Proposals are measured in the model's gauge, where a gauge-dependent mean is biased.
        is_invariant = np.isclose(values, transformed_values, rtol=_RTOL, atol=_ATOL)
        if not np.all(is_invariant):
            index = int(np.argmin(is_invariant))
            raise function.create_input_error(
                f"is not gauge invariant{f' in component {index}' * (len(values) > 1)}: a field "
                f"gives {values[index]:.10g}, and its gauge transformation gives "
                f"{transformed_values[index]:.10g}. Build it from traces of closed loops"
            )
    return fingerprints


def _check_derived_functions(config: TheoryConfig) -> None:
    """Load `observables.derived`, and reject a name that no result of `config` will have."""
    theory, observables = config.theory, config.observables
    identity = GROUPS[theory.group].build_identity((*theory.lattice, 1))
    shapes = jax.eval_shape(build_measurement_function(config), (identity,) * len(theory.lattice))
    means = {name: np.full(each.shape[:-1], 0.5)[()] for name, each in shapes.items()}

    def is_derived(name: str) -> bool:
        is_listed = name in (*observables.derived_names, *_list_family_names(theory, observables))
        return is_listed or bool(_DERIVED_NAME_PATTERN.fullmatch(name))

    for function in load_derived_functions(config):
        function.check_mean_names(means, is_derived)


def _create_measurement(theory: Theory, observables: Observables) -> _WeightedMeasurement:
    group, functions = GROUPS[theory.group], _load_functions(theory, observables)
    measures_flux = observables.measures_sectors and group.is_abelian and len(theory.lattice) > 2
    family_measurements = [family.build_measurement(theory, observables) for family in _FAMILIES]

    def measure_observables(
        optional_weights: PlaquetteWeights | None, links: Links
    ) -> dict[str, Array]:
        weights = optional_weights or UNIFORM_WEIGHTS
        standard = standard_observables(
            group, len(links), topology=observables.topology, weights=weights
        )
        standard |= {"rectangle": rectangle} if theory.is_improved else {}
        values = {name: observable(group, links) for name, observable in standard.items()}
        values |= weights.measure_plaquettes(group, links) if optional_weights else {}
        values |= sectors.measure_fluxes(group, links, weights) if measures_flux else {}
        values |= loops.wilson_loops(group, links, observables.required_loop_sizes, weights)
        if observables.polyakov_loop or observables.polyakov_distances:
            field = loops.polyakov_field(group, links)
            values |= loops.polyakov_loop(field) if observables.polyakov_loop else {}
            values |= loops.polyakov_correlators(field, observables.polyakov_distances, weights)
        for measure_family in filter(None, family_measurements):
            values |= measure_family(links)
        return values | {
            function.name: jax.vmap(function, out_axes=-1)(to_stored(group, links))
            for function in functions
        }

    return measure_observables


@functools.cache
def _get_cached_measurement(theory_json: str, observables: Observables) -> _WeightedMeasurement:
    return _create_measurement(Theory.model_validate_json(theory_json), observables)


def _add_centre_differences(
    measure_observables: MeasurementFunction, theory: Theory, functions: list[UserFunction]
) -> MeasurementFunction:
    """Add the column f(U) - f(zU) for each function f that a centre transformation changes.

    There is one column per component and direction. Its expectation is 0, and a chain that stays
    in one centre sector gives another mean.
    """
    group, dimension_count = GROUPS[theory.group], len(theory.lattice)

    def evaluate_functions(links: Links) -> dict[str, Array]:
        """`[component, batch]` of each function."""
        stored = to_stored(group, links)
        return {each.name: jax.vmap(each, out_axes=-1)(stored) for each in functions}

    def compute_differences(links: Links, direction: int) -> dict[str, Array]:
        fields = links, *sectors.transform_by_centre(group, links, direction)
        return jax.tree.map(
            lambda value, *images: value - sum(images) / len(images),
            *map(evaluate_functions, fields),
        )

    def detect_dependence(stored: Array) -> list[dict[str, Array]]:
        """By direction and function, whether each component's difference exceeds rounding."""
        links = from_stored(group, stored)
        return [
            jax.tree.map(
                lambda change, value: (jnp.abs(change) > _ATOL + _RTOL * jnp.abs(value)).any(-1),
                compute_differences(links, mu),
                evaluate_functions(links),
            )
            for mu in range(dimension_count)
        ]

    with jax.enable_x64(True):
        is_dependent = jax.device_get(
            compiler.compile_function(detect_dependence)(_sample_centre_probes(theory))
        )

    def measure_with_differences(links: Links) -> dict[str, Array]:
        values = measure_observables(links)
        for mu, flags_by_name in enumerate(is_dependent):
            if not any(flags.any() for flags in flags_by_name.values()):
                continue
            for name, differences in compute_differences(links, mu).items():
                component_names = list_component_names(name, differences.shape[:-1])
                for index in np.flatnonzero(flags_by_name[name]):
                    column_name = format_centre_difference_name(component_names[index], mu)
                    values[column_name] = jnp.atleast_2d(differences)[index]
        return values

    return measure_with_differences


def _sample_centre_probes(theory: Theory) -> np.ndarray:
    """Two stored fields of diagonal links: one disordered, and one with Polyakov loops near 1."""
    group = GROUPS[theory.group]
    shape = group.rank, 2, len(theory.lattice), *theory.lattice
    angles = np.random.default_rng(0).uniform(-np.pi, np.pi, shape)
    angles[:, 1] /= 4 * max(theory.lattice)
    return np.asarray(jax.jit(lambda angles: group.to_stored(group.build_diagonal(angles)))(angles))


def _load_functions(theory: Theory, observables: Observables) -> list[UserFunction]:
    _validate_names("functions", observables.function_names, theory, observables)
    return [
        UserFunction(location, max_component_count=MAX_COMPONENT_COUNT)
        for location in observables.functions
    ]


def _validate_names(key: str, names: list[str], theory: Theory, observables: Observables) -> None:
    """Raise `InputError` if any of the `names` in `observables.<key>` is taken."""
    user_names = observables.function_names + observables.derived_names
    for name in names:
        is_built_in = _RESERVED_NAME_PATTERN.fullmatch(name) or name in _list_family_names(
            theory, observables
        )
        if is_built_in or user_names.count(name) > 1:
            owner = "a built-in column or result" if is_built_in else "another function"
            raise InputError(
                f"observables.{key}: the name {name} is taken by {owner}. Rename the function."
            )


def _select_families(theory: Theory, observables: Observables) -> list[_MeasurementFamily]:
    return [family for family in _FAMILIES if family.build_measurement(theory, observables)]


def _list_family_names(theory: Theory, observables: Observables) -> list[str]:
    families = _select_families(theory, observables)
    names = [name for each in families for name in (*each.column_names, *each.derived_names)]
    return [*names, SPATIAL_NAME, TEMPORAL_NAME] if theory.weight_settings else names


def _sample_gauge_equivalent_fields(theory: Theory) -> Array:
    """Return a random field and a gauge transformation of it, as two rows in the stored layout."""
    group, dimension_count = GROUPS[theory.group], len(theory.lattice)
    uniforms = np.random.default_rng(0).random(
        (group.dimension, dimension_count + 1, *theory.lattice, 1)
    )

    @jax.jit
    def build_fields(uniforms: Array) -> Array:
        gauge, *links = jnp.moveaxis(group.transform_uniforms(uniforms), -dimension_count - 2, 0)
        equivalent_fields = tuple(links), apply_gauge_transformation(group, tuple(links), gauge)
        return jnp.concatenate([to_stored(group, field) for field in equivalent_fields])

    return build_fields(uniforms)
