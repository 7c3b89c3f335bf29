"""The maximum of a reweighted curve, whose points share their samples.

The error of its position is by Fieller's method: the confidence interval holds every abscissa near
the maximum at which the slope is compatible with zero. For a parabola that is the first-order
error, σ(slope) / |curvature|, and it remains valid where the curvature is noisy.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lattice_flows.analysis.diagnostics import Diagnostic, DiagnosticCode
from lattice_flows.analysis.result import Estimate
from lattice_flows.analysis.reweighting import estimate_block_mean

_MIN_GRID_INTERVAL_COUNT, _MIN_SUBDIVISION_COUNT = 32, 8
# Each refinement subdivides the two intervals beside the maximum.
_REFINEMENT_COUNT, _REFINEMENT_FACTOR = 2, 6
# In standard errors: of the slope at the ends of the interval, and of the lead over other maxima.
_SIGNIFICANCE = 2.0
# At a cusp or a jump, a refinement multiplies the curvature by 3 or more.
_MAX_CURVATURE_RATIO = 2


class CurvePoint(NamedTuple):
    """An estimate at `abscissa`, with the `diagnostics` of its overlap."""

    abscissa: float
    value: float
    error: float
    series: np.ndarray
    """By block, with the mean `value`. All points of a curve have the same blocks."""
    diagnostics: Sequence[Diagnostic] = ()

    @property
    def is_valid(self) -> bool:
        return math.isfinite(self.value) and not self.diagnostics


class Maximum(NamedTuple):
    """The maximum of `curve`, which ascends in its abscissa."""

    position: Estimate
    height: Estimate
    curve: list[CurvePoint]
    diagnostics: list[Diagnostic]


def build_grid(nodes: Sequence[float]) -> np.ndarray:
    """Return the distinct `nodes`, with each interval between them subdivided evenly."""
    first, span = min(nodes), max(nodes) - min(nodes)
    # Between nodes that differ by rounding, slopes would be noise.
    fractions = np.round((np.array(nodes) - first) / span, 9)
    distinct_nodes = first + span * np.unique(fractions)
    interval_count = len(distinct_nodes) - 1
    factor = max(_MIN_SUBDIVISION_COUNT, math.ceil(_MIN_GRID_INTERVAL_COUNT / interval_count))
    return _subdivide_intervals(distinct_nodes, factor)


def locate_maximum(
    estimate_curve: Callable[[np.ndarray], Iterable[CurvePoint]], grid: np.ndarray, key: str
) -> Maximum:
    """Return the maximum of `estimate_curve` between the first and last valid points of `grid`.

    `key` names the abscissa in messages.
    """
    curve, curvatures = list(estimate_curve(grid)), []
    valid_abscissae = [each.abscissa for each in curve if each.is_valid] or grid
    first, last = valid_abscissae[0], valid_abscissae[-1]
    for _ in range(_REFINEMENT_COUNT):
        stencil = _select_stencil(curve, first, last)[1]
        fine_grid = _subdivide_intervals([each.abscissa for each in stencil], _REFINEMENT_FACTOR)
        curve += estimate_curve(np.delete(fine_grid, np.s_[::_REFINEMENT_FACTOR]))
        curve.sort(key=lambda each: each.abscissa)
        top, stencil = _select_stencil(curve, first, last)
        position, height, curvature = _fit_parabola(stencil, top)
        curvatures.append(curvature)
    lower, upper = (
        _find_confidence_limit(
            [each for each in curve[::step] if first <= each.abscissa <= last], position
        )
        for step in (-1, 1)
    )
    diagnostics = list(top.diagnostics)
    if not (diagnostics or math.isfinite(top.error)):
        cause = "The observable is constant, undefined or without an error at its maximum."
        diagnostics = [Diagnostic(DiagnosticCode.AMBIGUOUS_PEAK, f"{cause} Choose another.")]
    elif not (diagnostics or upper > lower):
        message = (
            f"The maximum at {key} = {position:g} is not shown to lie between {first:g} and "
            f"{last:g}, the part of the range with enough overlap: the curve must rise and then "
            f"fall by {_SIGNIFICANCE:g} errors of its slope. Widen the range, add runs beyond the "
            "maximum, or raise sample.count."
        )
        diagnostics = [Diagnostic(DiagnosticCode.PEAK_AT_EDGE, message)]
    elif not diagnostics:
        diagnostics = _diagnose_shape(curve, top, (lower, upper), curvatures, key)
    error = float(np.maximum(position - lower, upper - position) / _SIGNIFICANCE)
    return Maximum(Estimate(position, error), Estimate(height, top.error), curve, diagnostics)


def _subdivide_intervals(nodes: Sequence[float] | np.ndarray, factor: int) -> np.ndarray:
    indices = np.arange(factor * (len(nodes) - 1) + 1) / factor
    return np.interp(indices, np.arange(len(nodes)), nodes)


def _select_stencil(
    curve: list[CurvePoint], first: float, last: float
) -> tuple[CurvePoint, list[CurvePoint]]:
    """Return the highest point in [`first`, `last`], and that point with its neighbours there."""
    points = [each for each in curve if first <= each.abscissa <= last]
    index = int(np.argmax(np.nan_to_num([each.value for each in points], nan=-np.inf)))
    return points[index], points[max(index - 1, 0) : index + 2]


def _fit_parabola(stencil: list[CurvePoint], top: CurvePoint) -> tuple[float, float, float]:
    """Return the vertex and the curvature through three points, or else `top` and NaN."""
    offsets = np.array([each.abscissa - top.abscissa for each in stencil])
    slopes = np.diff([each.value for each in stencil]) / np.diff(offsets)
    if len(slopes) < 2 or not slopes[0] > slopes[1]:
        return top.abscissa, top.value, math.nan
    curvature = 2 * (slopes[1] - slopes[0]) / (offsets[2] - offsets[0])
    shift = offsets[2] / 2 - slopes[1] / curvature
    return float(top.abscissa + shift), float(top.value - curvature * shift**2 / 2), curvature


def _compute_drop_significance(higher: CurvePoint, lower: CurvePoint) -> float:
    """Return the difference of two values over its error, which includes their correlation."""
    difference = estimate_block_mean(higher.series - lower.series)
    return difference.value / difference.error


def _find_confidence_limit(points: list[CurvePoint], position: float) -> float:
    """Return where the slope first falls significantly along `points` beyond `position`, or NaN."""
    previous_abscissa, previous_significance = position, 0.0
    for inner, outer in pairwise(points):
        midpoint = (inner.abscissa + outer.abscissa) / 2
        if (midpoint - position) * (outer.abscissa - inner.abscissa) <= 0:
            continue
        if not outer.is_valid:
            break
        significance = _compute_drop_significance(inner, outer)
        if significance >= _SIGNIFICANCE:
            fraction = (_SIGNIFICANCE - previous_significance) / (
                significance - previous_significance
            )
            return previous_abscissa + fraction * (midpoint - previous_abscissa)
        previous_abscissa, previous_significance = midpoint, float(np.nan_to_num(significance))
    return math.nan


def _diagnose_shape(
    curve: list[CurvePoint],
    top: CurvePoint,
    interval: tuple[float, float],
    curvatures: list[float],
    key: str,
) -> list[Diagnostic]:
    """Test that `top` is smooth, and is higher than each local maximum outside `interval`."""
    if not curvatures[-1] / curvatures[-2] < _MAX_CURVATURE_RATIO:
        message = (
            f"The curve has a cusp or a jump at its maximum, {key} = {top.abscissa:g}, so the "
            "position has no valid error. Choose a smooth function of the means."
        )
        return [Diagnostic(DiagnosticCode.AMBIGUOUS_PEAK, message)]
    for before, point, after in zip(curve, curve[1:], curve[2:], strict=False):
        is_maximum = point.is_valid and before.value < point.value > after.value
        is_outside = point is not top and not interval[0] <= point.abscissa <= interval[1]
        if is_maximum and is_outside and _compute_drop_significance(top, point) < _SIGNIFICANCE:
            message = (
                f"The maxima at {key} = {top.abscissa:g} and {point.abscissa:g} are equally high "
                "within their errors. Search a range around one of them, or raise sample.count."
            )
            return [Diagnostic(DiagnosticCode.AMBIGUOUS_PEAK, message)]
    return []
