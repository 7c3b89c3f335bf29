"""Functions of means, with first-order error propagation that includes cross-correlations."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from lattice_flows.analysis.autocorrelation import ChainMean, estimate_column_mean
from lattice_flows.analysis.components import (
    group_column_names,
    list_component_names,
    parse_component_name,
)
from lattice_flows.analysis.diagnostics import Diagnostic
from lattice_flows.analysis.means import AnnotatedMean, ArrayMean, Mean
from lattice_flows.analysis.series import (
    Chain,
    Column,
    LazyColumn,
    cache_last_read,
    iterate_chunks,
    map_columns,
)
from lattice_flows.analysis.signs import (
    MEAN_SIGN_NAME,
    diagnose_cancellation,
    linearise_weighted_mean,
)

UNDEFINED_MEAN = ChainMean(math.nan, math.nan, math.nan)
HIDDEN_PREFIX = "("
"""The prefix of the name of a column or quantity that is only an input of others."""
SIGN_WEIGHT_NAME = f"{HIDDEN_PREFIX}sign)"
"""The column that `ChainAverages` treats as a factor of each row's weight."""

# For a mean that is fewer errors above zero, the linearisation of its logarithm is inaccurate.
_MIN_LOGARITHM_SIGNIFICANCE = 8
_COMPLEX_STEP = 1e-100
# The step of central differences is this fraction of the error, or else of the value.
_STEP_PER_ERROR, _STEP_PER_VALUE = 1e-3, 1e-9
_MAX_COVARIANCE_BIN_COUNT = 1 << 13
_RELATIVE_ROUNDING_ERROR = 1e-12


@dataclass(frozen=True)
class DerivedQuantity:
    """A `function` of the means `input_names`: columns, arrays, components or earlier quantities.

    It takes floats and arrays `[component]`, and returns either. NaN means undefined.
    """

    input_names: tuple[str, ...]
    function: Callable[..., Any]
    takes_logarithms: bool = False
    is_analytic: bool = False
    """Whether `function` accepts complex arguments, and so has an exact numerical derivative."""
    coordinates: Sequence[Any] | None = None
    """The abscissae of an array; by default its indices."""
    systematic_error: float | np.ndarray = 0.0
    """Added in quadrature to the statistical error."""
    details: Mapping[str, Any] = field(default_factory=dict)
    diagnostics: Sequence[Diagnostic] = ()

    @np.errstate(all="ignore")
    def compute_linearisation(self, means: Sequence[Mean]) -> tuple[np.ndarray, np.ndarray]:
        """Return `function` at `means`, and its Jacobian `[input component, output component]`."""
        centre = np.hstack([mean.value for mean in means])
        errors = np.hstack([mean.error for mean in means])
        edges = np.cumsum([0, *(np.size(mean.value) for mean in means)])
        indices = [
            slice(start, stop) if isinstance(mean, ArrayMean) else start
            for mean, start, stop in zip(means, edges, edges[1:], strict=False)
        ]

        def evaluate_shifted(index: int, step: complex) -> np.ndarray:
            point = centre.astype(type(step))
            point[index] += step
            inputs = [point[each] for each in indices]
            return np.asarray(self.function(*inputs), point.dtype)

        def compute_slopes(index: int) -> np.ndarray:
            if self.is_analytic:
                return evaluate_shifted(index, 1j * _COMPLEX_STEP).imag / _COMPLEX_STEP
            if not np.isfinite(centre[index]):
                return np.zeros_like(value)
            step = np.fmax(_STEP_PER_ERROR * errors[index], _STEP_PER_VALUE * abs(centre[index]))
            step = float(step) or _STEP_PER_VALUE
            return (evaluate_shifted(index, step) - evaluate_shifted(index, -step)) / (2 * step)

        value = evaluate_shifted(0, 0.0)
        if self.takes_logarithms and not all(centre > _MIN_LOGARITHM_SIGNIFICANCE * errors):
            value = np.full_like(value, math.nan)
        return value, np.array([compute_slopes(index).ravel() for index in range(len(centre))])


class AdaptiveQuantity(NamedTuple):
    """A quantity whose form depends on the data, such as a fit whose window `select` chooses."""

    input_names: tuple[str, ...]
    """All that `select` and its result read."""
    select: Callable[["ChainAverages"], DerivedQuantity]


@dataclass(frozen=True)
class ArrayCoordinates:
    """The abscissae of the measured array of the same name."""

    coordinates: Sequence[Any]
    input_names: ClassVar[tuple[str, ...]] = ()


Definitions = Mapping[str, DerivedQuantity | AdaptiveQuantity | ArrayCoordinates]
"""By name. A definition may use those before it."""


def select_computable_quantities(
    derived: Definitions, column_names: Collection[str]
) -> dict[str, DerivedQuantity | AdaptiveQuantity]:
    """Return the quantities in `derived` whose inputs exist, unless a column has their name."""
    known_names, quantities = set(group_column_names(column_names)), {}
    for name, each in derived.items():
        has_inputs = known_names.issuperset(parse_component_name(n)[0] for n in each.input_names)
        if has_inputs and name not in known_names and not isinstance(each, ArrayCoordinates):
            quantities[name] = each
            known_names.add(name)
    return quantities


class _Expansion(NamedTuple):
    """A scalar to first order: `value` + Σ slope · (column − its mean)."""

    value: float
    slopes: dict[str, float]
    """By column name."""
    systematic_error: float
    has_error: bool


class ChainAverages:
    """The means of the scalar `columns` along a Markov chain, and of the `derived` quantities.

    `names` lists the observables. Rows have the optional `weights`, times the column
    `SIGN_WEIGHT_NAME` if it exists. `names_without_error` and their functions get no error.
    """

    def __init__(
        self,
        columns: Mapping[str, Column],
        derived: Definitions,
        mean_estimator: Callable[[Column], ChainMean] = estimate_column_mean,
        names_without_error: Collection[str] = (),
        weights: Column | None = None,
    ) -> None:
        self.columns = columns
        """The measured values by row, for tests of mixing."""
        self._has_sign = SIGN_WEIGHT_NAME in columns
        self._mean_estimator, self._names_without_error = mean_estimator, names_without_error
        self._series = _apply_weights(columns, weights)
        self._groups = group_column_names(self._series)
        self._definitions: dict[str, Any] = {}
        self._expansions: dict[str, _Expansion] = {}
        self.estimate_scalar = functools.cache(self._compute_scalar_mean)
        """Returns the estimate of a scalar observable or a component, without annotations."""
        self._resolve_quantity = functools.cache(self._expand_quantity)
        self.add_quantities(derived)

    def add_quantities(self, derived: Definitions) -> None:
        """Append `derived`, which may use every name so far."""
        self._definitions |= derived
        self._derived = select_computable_quantities(self._definitions, self._series)
        self.names = [
            name
            for name in (*group_column_names(self._series), *self._derived)
            if not name.startswith(HIDDEN_PREFIX)
        ]

    def estimate_mean(self, name: str) -> Mean:
        """Return the estimate of the observable or component `name`."""
        component_names = self.list_components(name)
        components = tuple(map(self.estimate_scalar, component_names))
        definition = (
            self._resolve_quantity(name) if name in self._derived else self._definitions.get(name)
        )
        details = dict(getattr(definition, "details", {}))
        diagnostics = [*getattr(definition, "diagnostics", ()), *self._sign_diagnostics]
        if component_names != [name]:
            coordinates = getattr(definition, "coordinates", None)
            if coordinates is None or len(coordinates) != len(components):
                coordinates = range(len(components))
            return ArrayMean(components, np.asarray(coordinates).tolist(), details, diagnostics)
        (mean,) = components
        if details or diagnostics:
            return AnnotatedMean(mean.value, mean.error, mean.tau_int, details, diagnostics)
        return mean

    def list_components(self, name: str) -> list[str]:
        """Return the scalars of the array `name`, or else `[name]`."""
        if (observable_name := parse_component_name(name)[0]) in self._derived:
            self._resolve_quantity(observable_name)
        return self._groups.get(name, [name])

    def build_series(self, name: str) -> Column | None:
        """Return a column with the mean and fluctuations of the scalar `name`, if it is defined."""
        if name in self._series:
            return self._series[name]
        value, slopes, *_ = self._get_expansion(name)
        if not np.isfinite([value, *slopes.values()]).all():
            return None
        centre = sum(slope * self.estimate_scalar(each).value for each, slope in slopes.items())
        return map_columns(lambda sums: sums - centre + value, self.combine_columns(slopes))

    def combine_columns(self, slopes: Mapping[str, float]) -> Column:
        """Return Σ slope · column, with `slopes` by column name."""
        return _combine_columns(self._series, slopes)

    def get_slopes(self, name: str) -> dict[str, float]:
        """Return the derivative of the scalar `name` by the mean of each column that it reads."""
        return self._get_expansion(name).slopes

    def get_systematic_error(self, name: str) -> float:
        """Return the part of the error of the scalar `name` that its series does not show."""
        return self._get_expansion(name).systematic_error

    @np.errstate(invalid="ignore", divide="ignore")
    def compute_covariance(self, *names: str) -> np.ndarray:
        """Return the statistical covariance of the means of all components of `names`.

        It is their correlation matrix scaled by their errors, which include autocorrelation, so it
        is positive semi-definite. The row and column of a component without an error are NaN.
        """
        scalar_names = [each for name in names for each in self.list_components(name)]
        row_count = len(next(iter(self._series.values())))
        bin_width = -(-row_count // _MAX_COVARIANCE_BIN_COUNT)
        factors = np.zeros((len(scalar_names), -(-row_count // bin_width)))
        for factor, name in zip(factors, scalar_names, strict=True):
            mean = self.estimate_scalar(name)
            if (series := self.build_series(name)) is not None:
                for rows in iterate_chunks(row_count):
                    bins = np.arange(rows.start, rows.stop) // bin_width
                    factor += np.bincount(bins, series[rows] - mean.value, len(factor))
            variance = mean.error**2 - self.get_systematic_error(name) ** 2
            factor *= np.sqrt(variance / (factor @ factor))
        return factors @ factors.T

    @functools.cached_property
    def _sign_diagnostics(self) -> list[Diagnostic]:
        if not self._has_sign:
            return []
        mean = self._mean_estimator(self._series[MEAN_SIGN_NAME])
        # A sign that is rarely negative has no error from the Γ method.
        is_rare = math.isnan(mean.error) and mean.value > 0.9
        return diagnose_cancellation(mean.value, 0 if is_rare else mean.error / (mean.value or 1))

    def _compute_scalar_mean(self, name: str) -> ChainMean:
        if (series := self.build_series(name)) is None:
            return ChainMean(self._get_expansion(name).value, math.nan, math.nan)
        mean = self._mean_estimator(series)
        _, _, systematic_error, has_error = self._get_expansion(name)
        if not has_error:
            return ChainMean(mean.value, math.nan, math.nan)
        if systematic_error:
            return ChainMean(mean.value, math.hypot(mean.error, systematic_error), mean.tau_int)
        return mean

    def _get_expansion(self, name: str) -> _Expansion:
        if name in self._series:
            return _Expansion(math.nan, {name: 1.0}, 0.0, name not in self._names_without_error)
        self.list_components(name)
        return self._expansions[name]

    def _expand_quantity(self, name: str) -> DerivedQuantity:
        """Record the expansion of each component of the quantity `name`, and return its form."""
        definition = self._derived[name]
        quantity = (
            definition.select(self) if isinstance(definition, AdaptiveQuantity) else definition
        )
        value, jacobian = quantity.compute_linearisation(
            [self.estimate_mean(each) for each in quantity.input_names]
        )
        inputs = [each for name in quantity.input_names for each in self.list_components(name)]
        self._groups[name] = names = list_component_names(name, value.shape)
        own_errors = np.broadcast_to(quantity.systematic_error, len(names))
        for index, gradient in enumerate(jacobian.T):
            slopes: dict[str, float] = defaultdict(float)
            systematic_error, has_error = float(own_errors[index]), True
            for input_index in np.flatnonzero((gradient != 0) | quantity.is_analytic):
                input_name, slope = inputs[input_index], gradient[input_index]
                inner = self._get_expansion(input_name)
                for column_name, inner_slope in inner.slopes.items():
                    slopes[column_name] += slope * inner_slope
                if inner.systematic_error:
                    systematic_error = math.hypot(systematic_error, slope * inner.systematic_error)
                has_error &= inner.has_error and (
                    quantity.is_analytic or self._has_known_fluctuations(input_name)
                )
            component = value.flat[index] if np.isfinite(value.flat[index]) else math.nan
            self._expansions[names[index]] = _Expansion(
                float(component), slopes, systematic_error, has_error
            )
        return quantity

    def _has_known_fluctuations(self, name: str) -> bool:
        """Whether the scalar `name` has an error, or is constant up to rounding."""
        mean = self.estimate_scalar(name)
        if math.isfinite(mean.error):
            return True
        series, tolerance = self.build_series(name), _RELATIVE_ROUNDING_ERROR * abs(mean.value)
        return series is not None and all(
            (np.abs(series[rows] - mean.value) <= tolerance).all()
            for rows in iterate_chunks(len(series))
        )


class ImportanceAverages(ChainAverages):
    """Self-normalised means over all proposals, whose `columns` and `weights` are `[proposal]`.

    Each τ_int is that along the Metropolis `chain`, and does not enter the error.
    """

    def __init__(
        self,
        columns: Mapping[str, Column],
        derived: Definitions,
        weights: Column,
        chain: Chain,
        names_without_error: Collection[str] = (),
    ) -> None:
        super().__init__(columns, derived, names_without_error=names_without_error, weights=weights)
        self._histories = _apply_weights(chain.build_histories(columns), None)

    def _compute_scalar_mean(self, name: str) -> ChainMean:
        mean = super()._compute_scalar_mean(name)
        if not math.isfinite(mean.error):
            return mean
        history = _combine_columns(self._histories, self._get_expansion(name).slopes)
        return ChainMean(mean.value, mean.error, estimate_column_mean(history).tau_int)


def _combine_columns(columns: Mapping[str, Column], slopes: Mapping[str, float]) -> Column:
    """Return Σ slope · column. One column is in memory at a time."""

    def read_rows(rows: slice) -> np.ndarray:
        terms = (slope * columns[name][rows] for name, slope in slopes.items())
        return sum(terms, np.zeros(rows.stop - rows.start))

    return LazyColumn(len(next(iter(columns.values()))), read_rows)


def _apply_weights(columns: Mapping[str, Column], weights: Column | None) -> dict[str, Column]:
    """Return series whose plain means are the weighted means of `columns`, and of the sign."""
    series, mean_sign = dict(columns), {}
    if (signs := series.pop(SIGN_WEIGHT_NAME, None)) is not None:
        if weights is None:
            mean_sign[MEAN_SIGN_NAME], weights = signs, signs
        else:
            mean_sign[MEAN_SIGN_NAME] = linearise_weighted_mean(signs, weights)
            weights = map_columns(lambda w, sign: np.where(w == 0, 0, w * sign), weights, signs)
    if weights is not None:
        weights = cache_last_read(weights)
        series = {name: linearise_weighted_mean(each, weights) for name, each in series.items()}
    return series | mean_sign
