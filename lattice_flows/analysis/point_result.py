"""The result of one point of a scan."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from lattice_flows.analysis.result import Result


@dataclass(frozen=True, kw_only=True)
class PointResult(Result):
    """The `Result` of the run in `run_directory`, whose scanned keys are `overrides`."""

    overrides: dict[str, Any]
    run_directory: str
    error: str | None = None
    """Why the point failed, if it did. It then has no estimates."""

    @classmethod
    def from_result(cls, result: Result, overrides: dict[str, Any], run_path: Path) -> Self:
        """Return `result` with the fields of a point."""
        return cls(**vars(result), overrides=overrides, run_directory=str(run_path))

    @classmethod
    def from_error(
        cls, error: str, overrides: dict[str, Any], run_path: Path, description: dict[str, Any]
    ) -> Self:
        """Return a failed point. `description` has its `seeds`, and its `theory` or `target`."""
        result = Result(samples=0, observables={}, diagnostics=[], method="", **description)
        result = replace(result, beta=(result.theory or {}).get("beta"))
        return replace(cls.from_result(result, overrides, run_path), error=error)

    @property
    def trusted(self) -> bool:
        return self.error is None and super().trusted

    @property
    def is_complete(self) -> bool:
        return self.error is None and super().is_complete

    def to_json(self) -> dict[str, Any]:
        """Return the JSON of a `Result`, with the key `error` only for a failed point."""
        return {key: each for key, each in super().to_json().items() if key != "error" or each}
