"""The theory at which a path with `[path.from]` starts, and the method that can follow the path."""

from typing import Any, cast

from lattice_flows.config import Config, TheoryConfig
from lattice_flows.config.capabilities import METHOD_CAPABILITIES, select_integration_method
from lattice_flows.config.loading import load_config
from lattice_flows.config.method_selection import MethodSelection
from lattice_flows.config.sections import INTEGRATION_METHODS
from lattice_flows.config.theory import Theory
from lattice_flows.errors import InputError

ERROR_PREFIX = "With the keys of path.from, "
# A larger sheet of twisted plaquettes would flip in a first-order transition, so it has segments.
_MAX_UNSEGMENTED_PLAQUETTE_COUNT = 16


def resolve_start_theory(config: Config) -> Theory | None:
    """Return `config.theory` with the keys of `[path.from]` replaced, or None without any.

    The tables `parameters` and `fermions` are replaced key by key.
    """
    if not (isinstance(config, TheoryConfig) and (changes := config.path.start_keys)):
        return None
    keys = config.theory.model_dump(exclude_defaults=True)
    if changes.keys() & {"action", "rectangle"}:
        keys = {key: value for key, value in keys.items() if key not in ("action", "rectangle")}
    if changes.get("terms") == ():
        keys.pop("parameters", None)
    for key, value in changes.items():
        inherited = keys.get(key) if isinstance(value, dict) else None
        if key == "fermions" and isinstance(inherited, dict) and value.keys() & {"kappa", "mass"}:
            inherited = {name: inherited[name] for name in ("kind", "flavours")}
        keys[key] = inherited | value if isinstance(inherited, dict) else value
    if keys.get("fermions") is False:
        del keys["fermions"]
    try:
        return cast(TheoryConfig, load_config({"theory": keys})).theory
    except InputError as error:
        raise InputError(f"{ERROR_PREFIX}{error}") from None


def list_changed_keys(start: Theory, end: Theory) -> set[str]:
    """Return the keys in which the actions differ. "rectangle" stands for `action` too."""

    def collect_values(theory: Theory) -> dict[str, Any]:
        return dict(theory) | {
            "action": None,
            "rectangle": theory.rectangle_coefficient,
            "twist": theory.twist_fractions,
        }

    start_values = collect_values(start)
    return {key for key, value in collect_values(end).items() if value != start_values[key]}


def find_start_beta(config: TheoryConfig) -> float | None:
    """Return the first β of a path in β or from S = 0; None if it interpolates two actions."""
    if not (start := resolve_start_theory(config)):
        return config.path.from_beta
    is_beta_path = start.is_action_zero or list_changed_keys(start, config.theory) == {"beta"}
    return start.beta if is_beta_path else None


def select_path_kernel(config: TheoryConfig) -> str:
    """Return "heatbath" if it can update both ends of the path, or else "hmc"."""
    theories = config.theory, resolve_start_theory(config) or config.theory
    return "hmc" if "hmc" in map(config.heatbath.resolve_kernel, theories) else "heatbath"


def resolve_segments(config: TheoryConfig) -> tuple[int, int]:
    """Return the number of segments in which a twist changes, and the direction that they divide.

    Both theories must be invariant under translations in that direction.
    """
    end, requested_count = config.theory, config.path.segments
    start = resolve_start_theory(config) or end
    planes = start.twist_fractions.keys() | end.twist_fractions.keys()
    periodic_axes = set(range(len(end.lattice) - (end.boundary == "open")))
    axes = periodic_axes.difference(*planes)
    changes_twist = list_changed_keys(start, end) == {"twist"}
    if not (axes and changes_twist and select_path_kernel(config) == "heatbath"):
        if (requested_count or 1) > 1:
            raise InputError(
                f"path.segments = {requested_count} needs the heat bath, a path.from that changes "
                "only the twist, and a periodic direction outside every twisted plane. Remove it."
            )
        return 1, 0
    axis = max(sorted(axes), key=end.lattice.__getitem__)
    extent = end.lattice[axis]
    if requested_count and extent % requested_count:
        raise InputError(
            f"path.segments = {requested_count} must divide {extent}, the extent of direction "
            f"{axis}. Choose a divisor, or remove the key."
        )
    stack_size = max(end.site_count // (end.lattice[mu] * end.lattice[nu]) for mu, nu in planes)
    is_large = len(end.lattice) == 4 and stack_size > _MAX_UNSEGMENTED_PLAQUETTE_COUNT
    return requested_count or (extent if is_large else 1), axis


def select_difference_method(
    config: TheoryConfig, start: Theory, existing_config: Config | None
) -> MethodSelection:
    """Return the method of the path from `start`. Raise `InputError` if there is no such path.

    `existing_config` is the config of the run being resumed.
    """
    end, method = config.theory, config.sample.method
    changed_keys = list_changed_keys(start, end)
    if not (start.beta or end.beta):
        changed_keys &= {"terms", "parameters", "fermions"}
    if not changed_keys:
        raise InputError(
            "path.from gives the action of [theory] itself, so there is no path between them. "
            "Change one of the two, or use `lattice-flows heatbath`."
        )
    if end.is_action_zero:
        raise InputError(
            "theory.beta = 0 gives S = 0, at which a path can only start. Swap the values of "
            "[theory] and path.from; that only changes the sign."
        )
    reason = "sample.method specifies it"
    if method == "auto" and existing_config and resolve_start_theory(existing_config) == start:
        method, reason = existing_config.sample.method, "the existing run uses it"
    if method == "auto":
        has_heat_bath = config.heatbath.kernel != "hmc" and all(
            select_integration_method(each) != "integration" for each in (start, end)
        )
        method = "controlled-integration" if has_heat_bath else "integration"
        reason = "path.from asks for a difference of log Z"
    if method not in INTEGRATION_METHODS:
        remedy = ", or use path.from_beta" * (method == "annealing" and changed_keys == {"beta"})
        raise InputError(
            f'sample.method = "{method}" does not support path.from, which needs an integration. '
            f"Remove sample.method{remedy}."
        )
    METHOD_CAPABILITIES[method].require_support(end)
    try:
        METHOD_CAPABILITIES[method].require_support(start)
    except InputError as error:
        raise InputError(f"{ERROR_PREFIX}{error}") from None
    return MethodSelection(method, reason)
