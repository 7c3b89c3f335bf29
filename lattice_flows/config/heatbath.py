"""The `[heatbath]` section, which holds for HMC chains too."""

import os
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    SerializationInfo,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from lattice_flows.config.capabilities import select_kernel
from lattice_flows.config.sections import PORTABLE_CONTEXT, Integer, NormaliseName, Section
from lattice_flows.config.theory import Theory

# The default chain count is about this total divided by the link count, and is clamped: the test
# of equilibrium compares hot and cold starts, and each additional chain must be thermalised.
_DEFAULT_TOTAL_LINK_COUNT = 1 << 16
_MIN_DEFAULT_CHAIN_COUNT, _MAX_DEFAULT_CHAIN_COUNT = 8, 128
_TWO_CHAIN_LINK_THRESHOLD = 1 << 21
# A trajectory costs many heat-bath sweeps, so fewer chains are thermalised. The fermion solver is
# several times slower per chain below 16.
_MIN_DEFAULT_FERMION_CHAIN_COUNT, _MAX_DEFAULT_HMC_CHAIN_COUNT = 16, 32
_START_NAMES = ("both", "hot", "cold")


class HeatBathConfig(Section):
    """The number, initial state and update schedule of Markov chains."""

    chains: Integer | None = Field(
        None,
        ge=1,
        le=2**16,
        description="run in parallel; by default 128 to 8, by lattice size; 2 above 2^21 links",
        examples=[32],
    )
    over_relaxations: Integer = Field(4, ge=0, le=100, description="after each heat-bath pass")
    sweeps: Integer = Field(1, ge=1, le=10**4, description="between measurements of one chain")
    precision: Annotated[Literal["float64", "float32"], NormaliseName] = Field(
        "float64", description="of the updates; float32 is about twice as fast"
    )
    start: str = Field(
        "both", description="hot, cold, both (half of the chains each), or a file with a field"
    )
    thermalisation: Integer | None = Field(
        None,
        ge=0,
        le=10**9,
        description="sweeps before the first measurement; by default, until the chains agree",
        examples=[500],
    )
    kernel: Annotated[Literal["auto", "hmc"], NormaliseName] = Field(
        "auto", description="auto: the heat bath where it applies, and HMC elsewhere; or hmc"
    )

    @field_validator("start")
    @classmethod
    def _resolve_start(cls, start: str, info: ValidationInfo) -> str:
        """A file is relative to the config's directory if it exists there, else to the current."""
        if (name := start.strip().lower()) in _START_NAMES:
            return name
        start = os.path.expanduser(start)
        path = str(Path((info.context or {}).get("config_directory", ""), start))
        # FILE:DATASET selects an HDF5 dataset.
        exists = any(map(os.path.exists, (path, path.rpartition(":")[0])))
        return os.path.abspath(path if exists else start)

    @field_serializer("start")
    def _serialise_start(self, start: str, info: SerializationInfo) -> str:
        """Omit a file's directory in `PORTABLE_CONTEXT`, so that a moved project compares equal."""
        return os.path.basename(start) if info.context == PORTABLE_CONTEXT else start

    @model_validator(mode="after")
    def _validate_start(self) -> Self:
        if self.chains == 1 and self.start == "both":
            raise ValueError('has one chain for two starts; set start = "cold" or "hot"')
        return self

    @property
    def start_file(self) -> str | None:
        """`start`, if it names a file."""
        return None if self.start in _START_NAMES else self.start

    def resolve_kernel(self, theory: Theory) -> str:
        """Return the key in `KERNEL_CAPABILITIES` of the kernel that updates `theory`.

        Raise `InputError` if no kernel can.
        """
        preferred_name = select_kernel(theory)
        return preferred_name if self.kernel == "auto" else self.kernel

    def resolve_chain_count(self, theory: Theory) -> int:
        """Return `chains`, or a default that depends only on `theory`, never on the machine."""
        if self.chains or theory.link_count > _TWO_CHAIN_LINK_THRESHOLD:
            return self.chains or 2
        min_count = (
            _MIN_DEFAULT_FERMION_CHAIN_COUNT if theory.fermions else _MIN_DEFAULT_CHAIN_COUNT
        )
        count = max(_DEFAULT_TOTAL_LINK_COUNT // theory.link_count, min_count)
        is_hmc = self.resolve_kernel(theory) == "hmc"
        max_count = _MAX_DEFAULT_HMC_CHAIN_COUNT if is_hmc else _MAX_DEFAULT_CHAIN_COUNT
        return min(1 << count.bit_length() - 1, max_count)

    def list_hot_start_flags(self, chain_count: int) -> list[bool]:
        """Return whether each of `chain_count` chains starts from random links."""
        if self.start == "both":
            return [2 * index >= chain_count for index in range(chain_count)]
        return [self.start == "hot"] * chain_count
