"""The result of a fit to points."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from lattice_flows.analysis.result import Estimate


@dataclass(frozen=True)
class FitResult:
    """Each log density is a mean of log q, against the uniform measure of total 1."""

    space: str
    dim: int
    seed: int
    training_rows: int
    validation_rows: int
    base_components: int
    kernels: int
    kernel_weight: float
    steps: int
    seconds: float
    validation_log_density: Estimate
    """It selected the model, so it is slightly optimistic."""
    test_rows: int = 0
    repeated_test_rows: int = 0
    """The test rows that equal a row of the data."""
    test_log_density: Estimate | None = None
    new_test_log_density: Estimate | None = None
    """Of the other test rows, if some but not all are repeated."""

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "FitResult":
        """Invert `dataclasses.asdict`."""
        estimates: dict[str, Any] = {
            key: Estimate(**each) for key, each in fields.items() if isinstance(each, dict)
        }
        return cls(**fields | estimates)

    @property
    def log_area(self) -> float:
        """The log of the space's area. The negative log likelihood per unit area is it - log q."""
        if self.space == "torus":
            return self.dim * math.log(math.tau)
        return (
            math.log(2) + (self.dim + 1) / 2 * math.log(math.pi) - math.lgamma((self.dim + 1) / 2)
        )

    def to_json(self) -> dict[str, Any]:
        """Return the object that `--json` prints. The error of a single point is null."""
        fields = {key: each for key, each in dataclasses.asdict(self).items() if each is not None}
        for each in fields.values():
            if isinstance(each, dict) and math.isnan(each["error"]):
                each["error"] = None
        target = {key: fields.pop(key) for key in ("space", "dim")}
        identity = {"target": target, "seeds": [fields.pop("seed")], "is_complete": True}
        return identity | fields | {"seconds": {"train": self.seconds}}

    def describe_model(self) -> str:
        """Return a sentence on the model and its training."""
        kernels = f" {self.kernels:,} kernels have {self.kernel_weight:.0%} of the weight."
        return (
            f"A flow on a mixture of {self.base_components} components, trained on "
            f"{self.training_rows:,} rows for {self.steps} steps.{kernels * bool(self.kernels)}"
        )

    def format_rows(self) -> list[tuple[str, ...]]:
        """Return a table of the log densities, with its header first."""
        new_count = self.test_rows - self.repeated_test_rows
        return [("points", "rows", "mean log q", "error", "NLL per unit area")] + [
            (
                name,
                f"{count:,}",
                *(f"{each:.4f}" for each in (mean.value, mean.error, self.log_area - mean.value)),
            )
            for name, count, mean in (
                ("validation", self.validation_rows, self.validation_log_density),
                ("test", self.test_rows, self.test_log_density),
                ("test, not in the data", new_count, self.new_test_log_density),
            )
            if mean
        ]
