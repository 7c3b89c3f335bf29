"""The points that a call of `reweight` requests, and the runs that it pools."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from lattice_flows.config import TheoryConfig
from lattice_flows.config.loading import Overrides
from lattice_flows.config.parameter_values import MAX_VALUE_COUNT, validate_values
from lattice_flows.errors import InputError
from lattice_flows.postprocessing.linear_parameters import (
    LOOP_KEYS,
    TERM_PREFIX,
    Point,
    get_limits,
    get_parameters,
)
from lattice_flows.storage.ensemble import Ensemble

MAX_GROUP_COUNT = 200

Values = float | Iterable[float] | None


def validate_request(betas: Values, thetas: Values, overrides: Overrides) -> dict[str, list[float]]:
    """Return the requested values by the keys of a `Point`. Raise `InputError` for a fixed key."""
    values = {}
    for key, value in overrides.items():
        if key.startswith(TERM_PREFIX) or key in LOOP_KEYS:
            values[key] = validate_values(key, value, *get_limits(key))
        elif key == "theory.beta" and betas is None:
            betas = value
        elif key != "observables.derived":
            raise InputError(_explain_fixed_key(key))
    for key, requested in (("theta", thetas), ("beta", betas)):
        if requested is not None:
            values[key] = validate_values(key, requested, *get_limits(key))
    return values


def group_runs(ensembles: Mapping[str, Ensemble]) -> list[tuple[Point, dict[str, Ensemble]]]:
    """Return the runs at each distinct point, ascending. A point has β and all that varies."""
    points = {}
    for run, ensemble in ensembles.items():
        if not isinstance(config := ensemble.config, TheoryConfig):
            raise InputError(
                f"{run} samples a [target], which has no beta to change. Use `lattice-flows "
                "analyze`, or give runs of a [theory]."
            )
        points[run] = get_parameters(config.theory)
    first_run, first_point = next(iter(points.items()))
    for run, point in points.items():
        if keys := sorted(point.keys() ^ first_point.keys()):
            raise InputError(
                f"Only one of {first_run} and {run} sets {keys[0]}. Give runs of one theory."
            )
    keys = [
        key
        for key, value in first_point.items()
        if key == "beta" or any(point[key] != value for point in points.values())
    ]
    groups: dict[tuple[float, ...], dict[str, Ensemble]] = defaultdict(dict)
    for run, point in points.items():
        groups[tuple(point[key] for key in keys)][run] = ensembles[run]
    if len(groups) > MAX_GROUP_COUNT:
        raise InputError(
            f"The runs have {len(groups)} values of {', '.join(keys)}, and the limit is "
            f"{MAX_GROUP_COUNT}. Reweight subsets of the runs."
        )
    return [(dict(zip(keys, values, strict=True)), groups[values]) for values in sorted(groups)]


def list_points(request: Mapping[str, list[float]], sampled_points: Sequence[Point]) -> list[Point]:
    """Return every combination of the values of `request`, with β varying fastest.

    The keys that it lacks take each distinct set of their values in `sampled_points`.
    """
    free_items = dict.fromkeys(
        tuple(item for item in point.items() if item[0] not in request) for point in sampled_points
    )
    axes = {key: [((key, value),) for value in values] for key, values in request.items()}
    beta_axis = axes.pop("beta", [()])
    factors = [*axes.values(), free_items, beta_axis]
    if (point_count := math.prod(map(len, factors))) > MAX_VALUE_COUNT:
        raise InputError(
            f"The values of {', '.join({**sampled_points[0], **request})} have {point_count:,} "
            f"combinations, and the limit is {MAX_VALUE_COUNT:,}. Give fewer."
        )
    return [dict(itertools.chain(*items)) for items in itertools.product(*factors)]


def _explain_fixed_key(key: str) -> str:
    if key == "theory.beta":
        return "theory.beta is given twice. Give it by --beta or by --set, not both."
    if key in ("theory.fermions.kappa", "theory.fermions.mass"):
        return (
            f"{key} cannot be reweighted, since the action is not linear in it. Start a run at the "
            "other value."
        )
    return (
        f"{key} is fixed by the runs. Reweighting can change beta, theta, {', '.join(LOOP_KEYS)} "
        "and theory.parameters.NAME, and name observables.derived."
    )
