"""The measurements of the two integrations of a pressure."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import h5py
import numpy as np

from lattice_flows.analysis.integration.lattice_pair import LatticePair
from lattice_flows.analysis.integration.pressure import PressureIntegral, integrate_pressure
from lattice_flows.config import TheoryConfig
from lattice_flows.storage.hdf5 import open_hdf5, store_array
from lattice_flows.storage.integration_data import INTEGRATION_GROUP, IntegrationData
from lattice_flows.storage.run_directory import PressureDirectory

_SWEEP_FACTORS_NAME = "sweep_factors"


@dataclass(frozen=True, kw_only=True)
class PressureData(IntegrationData):
    """`measurements` has the columns of the thermal lattice, then those of the reference."""

    config: TheoryConfig
    sweep_factors: np.ndarray
    """`[lattice]`: the sweeps that each of `sweep_count` is the mean of."""

    @classmethod
    def from_data(
        cls, data: IntegrationData, config: TheoryConfig, sweep_factors: np.ndarray
    ) -> Self:
        """Return `data` with the fields that make it a pressure."""
        values = {field.name: getattr(data, field.name) for field in fields(data)}
        return cls(**values, config=config, sweep_factors=sweep_factors)

    @classmethod
    def from_directory(cls, run_directory: PressureDirectory, config: TheoryConfig) -> Self:
        """Read the `path.h5` of `run_directory`, whose config is `config`."""
        with open_hdf5(run_directory.path_file) as file:
            sweep_factors = file[INTEGRATION_GROUP][_SWEEP_FACTORS_NAME][...]
            return cls.from_data(IntegrationData.from_file(file), config, sweep_factors)

    @property
    def is_extrapolated(self) -> bool:
        """Whether the nodes start above `path.from_beta`, at the end of an extrapolation from 0."""
        return bool(self.rule.betas[0] != self.config.path.from_beta)

    @cached_property
    def integral(self) -> PressureIntegral:
        return integrate_pressure(
            create_lattice_pair(self.config),
            self.rule,
            self.measurements,
            self.rounding,
            is_extrapolated=self.is_extrapolated,
        )

    def write_group(self, file: h5py.File) -> None:
        super().write_group(file)
        store_array(file[INTEGRATION_GROUP], _SWEEP_FACTORS_NAME, self.sweep_factors)


def create_lattice_pair(config: TheoryConfig) -> LatticePair:
    """Return the lattices of `config`, a result of `plan_pressure`."""
    assert config.pressure.reference_lattice
    lattices = config.theory.lattice, config.pressure.reference_lattice
    return LatticePair(config.theory.group, lattices)
