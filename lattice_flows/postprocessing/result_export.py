"""Results for other programs: a CSV table, and pyerrors' `Obs`."""

import csv
import io
import json
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lattice_flows.analysis.autocorrelation import ChainMean
from lattice_flows.analysis.means import serialise_mean
from lattice_flows.analysis.result import Result
from lattice_flows.config.loading import Overrides
from lattice_flows.postprocessing.outputs import write_output
from lattice_flows.postprocessing.pyerrors_conversion import convert_reweighted, convert_sampled
from lattice_flows.postprocessing.replicas import Runs
from lattice_flows.postprocessing.reweighting_request import (
    validate_request,
)
from lattice_flows.postprocessing.reweighting_samples import (
    Factors,
    LinkFactor,
    ScalarFactor,
)

_COLUMNS = (
    "beta",
    "name",
    "value",
    "error",
    "tau_int",
    "exact",
    "frozen",
    "ess",
    "trusted",
    "is_complete",
)
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def write_csv(results: Result | Iterable[Result], path: str | os.PathLike[str]) -> None:
    """Write one row per estimate of each of `results` to `path`. Undefined numbers are empty."""
    results, text = [results] if isinstance(results, Result) else list(results), io.StringIO()
    parameter_keys = dict.fromkeys(key for result in results for key in result.parameters)
    columns = (*_COLUMNS, *parameter_keys, "theory", "seeds")
    writer = csv.DictWriter(text, columns, extrasaction="ignore", quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    for result in results:
        values = result.to_json()
        description = {
            "theory": json.dumps(result.theory or result.target),
            "seeds": json.dumps(result.seeds),
        }
        for name, mean in result.estimates.items():
            estimate = serialise_mean(mean) if isinstance(mean, ChainMean) else values[name]
            fields = {"name": escape_cell(name), "exact": result.exact.get(name)}
            writer.writerow(values | {"frozen": False} | estimate | fields | description)
    write_output("--csv", Path(path), text.getvalue().encode())


def escape_cell(text: str) -> str:
    """Return `text` with a leading apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if text.startswith(_FORMULA_PREFIXES) else text


def to_pyerrors(
    runs: Runs,
    name: str,
    overrides: Overrides | None = None,
    *,
    beta: float | None = None,
    theta: float | None = None,
    log_factor: LinkFactor | None = None,
    scalar_log_factor: ScalarFactor | None = None,
) -> Any:
    """Return `name`, `log_z` or an observable, as a `pyerrors.Obs` with one replica per chain.

    An array gives a NumPy array of them, and `name[index]` one component. `runs` and `overrides`
    are as in `analyze`. With a `theory` key in `overrides` or any keyword argument, they are as in
    `reweight`, for one point. Every `Obs` is indexed by Markov step, so pyerrors accounts for the
    correlations between them.
    """
    overrides, factors = overrides or {}, Factors(log_factor, scalar_log_factor)
    has_theory_key = any(key.startswith("theory.") for key in overrides)
    if has_theory_key or any(each is not None for each in (beta, theta, *factors)):
        request = validate_request(beta, theta, overrides)
        converted, diagnostics = convert_reweighted(runs, name, request, overrides, factors)
    else:
        converted, diagnostics = convert_sampled(runs, name, overrides)
    if diagnostics:
        messages = " ".join(each.message for each in dict.fromkeys(diagnostics))
        warnings.warn(f"The estimate cannot be trusted. {messages}", stacklevel=2)
    return converted
