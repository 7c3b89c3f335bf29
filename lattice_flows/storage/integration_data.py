"""The measurements of a thermodynamic integration, and their HDF5 group."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import h5py
import numpy as np

from lattice_flows.analysis.integration.integral import Integral, integrate_energy
from lattice_flows.analysis.integration.quadrature import QuadratureRule
from lattice_flows.storage.hdf5 import store_arrays

INTEGRATION_GROUP = "path"
_SCALAR_NAMES = ("sweeps_per_row", "rounding", "seconds")


@dataclass(frozen=True)
class IntegrationData:
    """Measurements at the nodes of `rule`, averaged over `sweeps_per_row` sweeps per row."""

    rule: QuadratureRule
    measurements: np.ndarray
    """`[row, start, node, column]`."""
    sweeps_per_row: int
    rounding: float
    """The bias that floating-point rounding may give the energy."""
    seconds: float
    is_prewhitened: bool = True
    """Whether the fit of the control variates is; False for runs begun in format version 1."""

    @property
    def sweep_count(self) -> int:
        """The number of measured sweeps of each chain."""
        return len(self.measurements) * self.sweeps_per_row

    @cached_property
    def integral(self) -> Integral:
        return integrate_energy(
            self.rule, self.measurements, self.rounding, prewhiten=self.is_prewhitened
        )

    def write_group(self, file: h5py.File) -> None:
        """Create the group `INTEGRATION_GROUP` in `file`."""
        arrays: dict[str, Any] = {
            self.rule.coupling_name: self.rule.betas,
            "scale": self.rule.scale,
            "readings": self.measurements,
        }
        arrays |= {name: getattr(self, name) for name in _SCALAR_NAMES}
        if self.is_prewhitened:
            arrays["prewhitened"] = 1
        store_arrays(file.create_group(INTEGRATION_GROUP), arrays)

    @classmethod
    def from_file(cls, file: h5py.File) -> Self:
        """Read the group `INTEGRATION_GROUP` of `file`."""
        group = file[INTEGRATION_GROUP]
        coupling_name = "fraction" if "fraction" in group else "beta"
        rule = QuadratureRule(group[coupling_name][...], group["scale"][0].item(), coupling_name)
        scalars = {name: group[name][0].item() for name in _SCALAR_NAMES}
        return cls(rule, group["readings"][...], **scalars, is_prewhitened="prewhitened" in group)
