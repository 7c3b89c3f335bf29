"""The scales t0 and w0, and the topological susceptibility, from the flowed columns."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from gauge.groups import GROUPS
from gauge.observables.gradient_flow import scales
from lattice_flows.analysis.diagnostics import Diagnostic, DiagnosticCode
from lattice_flows.analysis.frozen_topology import ChargeHistory
from lattice_flows.analysis.means import ArrayMean
from lattice_flows.analysis.quantities import (
    AdaptiveQuantity,
    ArrayCoordinates,
    ChainAverages,
    Definitions,
    DerivedQuantity,
)
from lattice_flows.analysis.result import Result
from lattice_flows.analysis.sector_names import (
    FLOWED_SECTOR_NAME,
    SCALE_CHARGE_NAME,
    SCALE_ENERGY_NAME,
    SCALE_SECTOR_NAME,
)
from lattice_flows.analysis.series import Column
from lattice_flows.config import TheoryConfig
from lattice_flows.config.theory import Theory
from lattice_flows.postprocessing.observable_family import Figures, ObservableFamily

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The curve ends at its first value above this many thresholds. Later, some flows have stopped.
_CURVE_END_FACTOR = 0.75 * scales.STOP_FACTOR
# The difference between splines of these degrees is the error of the interpolation.
_SPLINE_DEGREE, _COMPARISON_DEGREE = 5, 3
_FLOWED_NAMES = "flowed_energy", "flowed_plaquette", "flowed_charge", "flowed_charge_squared"


class ScaleCurve:
    """Interpolation in flow time, over the points that `mean_t2_energy` `[time]` shows valid."""

    def __init__(self, theory: Theory, mean_t2_energy: np.ndarray) -> None:
        self.threshold = scales.compute_threshold(GROUPS[theory.group])
        self.all_times = np.array(scales.list_scale_times(theory.lattice))
        is_beyond_end = np.append(mean_t2_energy >= _CURVE_END_FACTOR * self.threshold, True)
        self.times = self.all_times[: is_beyond_end.argmax() + 1]

    def mask_values(self, values: np.ndarray) -> np.ndarray:
        """Return `values` `[time]`, with NaN beyond the curve's end."""
        return np.where(self.all_times <= self.times[-1], values, np.nan)

    def compute_t0(self, t2_energy: np.ndarray, degree: int = _SPLINE_DEGREE) -> float:
        """Return the first t with t²⟨E⟩ = `threshold`, or NaN if there is none."""
        return self._find_crossing(self._build_spline(t2_energy, degree))

    def compute_w0(self, t2_energy: np.ndarray, degree: int = _SPLINE_DEGREE) -> float:
        """Return the first √t with t d/dt t²⟨E⟩ = `threshold`, or NaN if there is none."""
        spline = self._build_spline(t2_energy, degree)
        return math.sqrt(self._find_crossing(lambda time: time * spline(time, 1)))

    def interpolate_at_t0(self, t2_energy: np.ndarray, values: np.ndarray) -> float:
        """Return `values` `[time]` at the t0 of `t2_energy`."""
        return float(self._build_spline(values, _COMPARISON_DEGREE)(self.compute_t0(t2_energy)))

    def _build_spline(self, values: np.ndarray, degree: int) -> Any:
        count = len(self.times)
        if count < 2 or not np.isfinite(values[:count]).all():
            return lambda time, *_: time * math.nan
        return scipy.interpolate.make_interp_spline(
            self.times, values[:count], min(degree, count - 1)
        )

    def _find_crossing(self, function: Callable[[Any], Any]) -> float:
        if not (index := np.argmax(function(self.times) >= self.threshold)):
            return math.nan
        bracket = self.times[index - 1 : index + 1]
        return scipy.optimize.brentq(
            lambda time: function(time) - self.threshold, *bracket, xtol=1e-14
        )


def _build_quantities(config: TheoryConfig) -> Definitions:
    theory, times = config.theory, config.observables.flow_times
    quantities: dict[str, Any] = {}
    if times:
        quantities |= dict.fromkeys(_FLOWED_NAMES, ArrayCoordinates(times))
        quantities["flowed_susceptibility"] = AdaptiveQuantity(
            ("flowed_charge_squared", "flowed_energy"), partial(_select_susceptibility, config)
        )
    if config.observables.scales:
        quantities["t2_energy"] = AdaptiveQuantity(
            (SCALE_ENERGY_NAME,), partial(_select_t2_energy, theory)
        )
        for name in ("t0", "w0"):
            select_scale = partial(_select_scale, theory, name)
            quantities[name] = AdaptiveQuantity((SCALE_ENERGY_NAME,), select_scale)
        quantities["topological_charge_squared"] = AdaptiveQuantity(
            (SCALE_ENERGY_NAME, SCALE_CHARGE_NAME), partial(_select_charge_squared, theory)
        )
        quantities["topological_susceptibility"] = DerivedQuantity(
            ("topological_charge_squared",), lambda squared: squared / theory.site_count
        )
    return quantities


def _get_values(averages: ChainAverages, name: str) -> np.ndarray:
    return np.asarray(averages.estimate_mean(name).value)


def _select_t2_energy(theory: Theory, averages: ChainAverages) -> DerivedQuantity:
    curve = ScaleCurve(theory, _get_values(averages, SCALE_ENERGY_NAME))
    coordinates = curve.all_times.tolist()
    return DerivedQuantity((SCALE_ENERGY_NAME,), curve.mask_values, coordinates=coordinates)


def _select_scale(theory: Theory, name: str, averages: ChainAverages) -> DerivedQuantity:
    curve = ScaleCurve(theory, t2_energy := _get_values(averages, SCALE_ENERGY_NAME))
    compute_scale = curve.compute_t0 if name == "t0" else curve.compute_w0
    scale, diagnostics = compute_scale(t2_energy), []
    if math.isnan(scale):
        quantity = "t^2 <E>" if name == "t0" else "t d/dt t^2 <E>"
        message = (
            f"{name} does not fit in theory.lattice = {list(theory.lattice)}: {quantity} does not "
            f"cross {curve.threshold:g} between t = {curve.times[0]:g} and {curve.times[-1]:g}, "
            "and the flow's radius sqrt(8t) may be at most half of the shortest extent. Use a "
            "larger lattice or a lower theory.beta."
        )
        diagnostics.append(Diagnostic(DiagnosticCode.SCALE_NOT_REACHED, message))
    return DerivedQuantity(
        (SCALE_ENERGY_NAME,),
        compute_scale,
        systematic_error=np.nan_to_num(abs(scale - compute_scale(t2_energy, _COMPARISON_DEGREE))),
        details={"threshold": curve.threshold},
        diagnostics=diagnostics,
    )


def _select_charge_squared(theory: Theory, averages: ChainAverages) -> DerivedQuantity:
    curve = ScaleCurve(theory, t2_energy := _get_values(averages, SCALE_ENERGY_NAME))
    time = curve.times[-1]
    energy = t2_energy[len(curve.times) - 1] / time**2
    return DerivedQuantity(
        (SCALE_ENERGY_NAME, SCALE_CHARGE_NAME),
        curve.interpolate_at_t0,
        diagnostics=_diagnose_charge(theory, averages.columns.get(SCALE_SECTOR_NAME), time, energy),
    )


def _select_susceptibility(config: TheoryConfig, averages: ChainAverages) -> DerivedQuantity:
    theory, times = config.theory, config.observables.flow_times
    charges = None if config.observables.scales else averages.columns.get(FLOWED_SECTOR_NAME)
    energy = _get_values(averages, "flowed_energy")[-1]
    return DerivedQuantity(
        ("flowed_charge_squared",),
        lambda squared: squared / theory.site_count,
        coordinates=times,
        diagnostics=_diagnose_charge(theory, charges, times[-1], energy),
    )


def _diagnose_charge(
    theory: Theory, charges: Column | None, time: float, energy: float
) -> list[Diagnostic]:
    """Test `charges` as one chain, which serves ensembles that have no topology monitor."""
    if charges is None or len(charges) < 2:
        return []
    t0 = scales.extrapolate_t0(GROUPS[theory.group], time, energy)
    history = ChargeHistory([charges[:]], theory.lattice, t0)
    return history.diagnose_mixing("Measure the gradient flow on a longer chain.")


def _plot_figures(result: Result, histories: Mapping[str, Column]) -> Figures:
    figures = {}
    if {"t2_energy", "flowed_energy"} & result.observables.keys():
        figures["The flowed energy times the squared flow time"] = partial(_plot_t2_energy, result)
    for name in (FLOWED_SECTOR_NAME, SCALE_SECTOR_NAME):
        if name in histories:
            figures["History of the flowed charge"] = partial(_plot_charge, histories[name])
    return figures


def _plot_t2_energy(result: Result, axes: "Axes") -> None:
    from lattice_flows.analysis import plots

    has_scales = "t2_energy" in result.observables
    mean = result.observables["t2_energy" if has_scales else "flowed_energy"]
    assert isinstance(mean, ArrayMean)
    times = np.array(mean.coordinates)
    factors = 1 if has_scales else times**2
    plots.plot_estimates(axes, times, factors * mean.value, factors * mean.error, ("t", "t² ⟨E⟩"))
    axes.set_yscale("linear")
    if has_scales:
        t0: Any = result.observables["t0"]
        axes.axhline(t0.details["threshold"], color="grey", linewidth=0.6)
        if math.isfinite(t0.value):
            axes.axvline(t0.value, color=plots.ACCENT_COLOUR, label=f"t0 = {t0.value:.4g}")
            axes.legend(frameon=False)


def _plot_charge(charges: Column, axes: "Axes") -> None:
    from lattice_flows.analysis import plots
    from lattice_flows.analysis.profiles import compute_profile

    plots.plot_history(axes, compute_profile(charges), "flowed charge")


GRADIENT_FLOW_FAMILY = ObservableFamily(_build_quantities, plot_figures=_plot_figures)
