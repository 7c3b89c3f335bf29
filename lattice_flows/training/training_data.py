"""The configurations of `train.data`, split for training and validation."""

import hashlib
import itertools
import math
from typing import Any

import jax
import numpy as np

from gauge.groups import GROUPS
from gauge.lattice import from_stored
from lattice_flows.config import Config, TheoryConfig
from lattice_flows.errors import InputError
from lattice_flows.storage.ensemble import Ensemble

MIN_ROW_COUNT = 20
_MAX_BYTES = 1 << 28
_VALIDATION_FRACTION = 0.1
_SPACE_KEYS = "theory.group", "theory.lattice", "target.space", "target.dim"


class TrainingData:
    """The stored configurations of `config.train.data`, which must lie in the space of `config`."""

    def __init__(self, config: Config) -> None:
        assert config.train.data
        self._config, self._setting = config, f"train.data = {config.train.data!r}"
        try:
            ensemble = Ensemble(config.train.data)
        except InputError as error:
            raise InputError(f"train.data: {error}") from None
        self._configurations, self._chain_count = ensemble.configurations, ensemble.chain_count or 1
        expected, actual = config.flatten_values(), ensemble.config.flatten_values()
        for key in _SPACE_KEYS:
            if key in expected and actual.get(key) != expected[key]:
                raise InputError(
                    f"{self._setting} has {key} = {actual.get(key)}, and this config has "
                    f"{expected[key]}. Give a run with the same {key}."
                )
        if (row_count := len(self._configurations)) < MIN_ROW_COUNT:
            raise InputError(
                f"{self._setting} stores {row_count} configurations, and at least {MIN_ROW_COUNT} "
                "are needed. Extend it, or lower sample.save_every in a new run."
            )

    def describe_rows(self) -> dict[str, Any]:
        """Return JSON values that identify the present rows, even after the run is extended."""
        row_count = len(self._configurations)
        return {"rows": row_count, "digest": _compute_digest(self._read_rows(row_count))}

    def split_points(self, description: dict[str, Any]) -> tuple[Any, Any]:
        """Return the training and validation points of the rows from `describe_rows`.

        The validation rows are the last ones, so that autocorrelation does not link the two sets.
        """
        rows = self._read_rows(min(description["rows"], len(self._configurations)))
        if _compute_digest(rows) != description["digest"]:
            raise InputError(
                f"{self._setting} has other configurations than when training was started. "
                "Restore it, or start a new run with another --out."
            )
        training_rows, validation_rows = np.split(
            rows, [-math.ceil(_VALIDATION_FRACTION * len(rows))]
        )
        return self._convert_rows(training_rows), self._convert_rows(validation_rows)

    def _read_rows(self, row_count: int) -> np.ndarray:
        """Return the first `row_count` rows, thinned evenly to about `_MAX_BYTES`."""
        max_count = max(_MAX_BYTES // self._configurations.row_bytes, 2 * MIN_ROW_COUNT)
        # A stride that is coprime to the number of interleaved chains visits all of them.
        strides = itertools.count(math.ceil(row_count / max_count))
        stride = next(each for each in strides if math.gcd(each, self._chain_count) == 1)
        return self._configurations[:row_count:stride]

    def _convert_rows(self, rows: np.ndarray) -> Any:
        rows = rows.astype(np.promote_types(rows.dtype, np.float64), copy=False)
        if not isinstance(self._config, TheoryConfig):
            return rows.T
        group = GROUPS[self._config.theory.group]

        def convert_to_links(rows: jax.Array) -> Any:
            # Chains in single precision leave the group by more than a flow's inverse tolerates.
            return tuple(map(group.project_to_group, from_stored(group, rows)))

        return jax.tree.map(np.asarray, jax.jit(convert_to_links)(rows))


def _compute_digest(rows: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(rows).data).hexdigest()
