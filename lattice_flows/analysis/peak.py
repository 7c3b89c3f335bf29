"""The peak of an observable on one lattice: its JSON and its plot."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from lattice_flows.analysis.means import replace_non_finite
from lattice_flows.analysis.result import Estimate, Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DESCRIPTION_KEYS = (
    *("trusted", "doubts", "diagnostic_codes", "method", "samples"),
    *("theory", "seeds", "is_complete", "incomplete_runs"),
)


@dataclass(frozen=True)
class Peak:
    """The maximum of the reweighted `observable` along the parameter `key`, such as "beta"."""

    observable: str
    key: str
    position: Estimate
    height: Estimate
    curve: np.ndarray
    """`[point, 3]`: the abscissa, value and error. Both of these are NaN without enough overlap."""
    result: Result
    """The theory at `position`, the runs and the diagnostics. Its observables are the above two."""

    @property
    def beta(self) -> Estimate:
        """`position` for a peak in β, and otherwise the fixed β with the error 0."""
        return self.position if self.key == "beta" else Estimate(self.result.beta or 0, 0)

    @property
    def lattice(self) -> list[int]:
        return (self.result.theory or {})["lattice"]

    @property
    def trusted(self) -> bool:
        """Whether every reliability check passed."""
        return self.result.trusted

    @property
    def doubts(self) -> list[str]:
        """The messages of the failed checks."""
        return self.result.doubts

    def to_json(self) -> dict[str, Any]:
        """Return JSON-serialisable values, with None for numbers that are not finite."""
        description = self.result.to_json()
        return replace_non_finite(
            {"observable": self.observable, **self.result.abscissae}
            | {self.key: asdict(self.position), "height": asdict(self.height)}
            | {key: description[key] for key in _DESCRIPTION_KEYS if key in description}
        )


def plot_peaks(peaks: Sequence[Peak]) -> "Figure":
    """Plot the curve of each of `peaks` as a band of one error, and its maximum with error bars.

    An untrusted maximum is a cross. Save the figure with `savefig`.
    """
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), dpi=130, layout="constrained")
    axes = figure.add_subplot()
    for index, peak in enumerate(peaks):
        (abscissae, values, errors), colour = peak.curve.T, f"C{index}"
        label = " × ".join(map(str, peak.lattice)) + ("" if peak.trusted else ", not trusted")
        axes.plot(abscissae, values, color=colour, linewidth=1, label=label)
        axes.fill_between(
            abscissae, values - errors, values + errors, color=colour, alpha=0.2, lw=0
        )
        centre = peak.position.value, peak.height.value
        if peak.trusted:
            axes.errorbar(*centre, peak.height.error, peak.position.error, "o", color=colour, ms=4)
        else:
            axes.plot(*centre, "x", color=colour)
    axes.set_xlabel({"beta": "β", "theta": "θ"}.get(peaks[0].key, peaks[0].key))
    axes.set_ylabel(peaks[0].observable.replace("_", " "))
    axes.legend()
    return figure
