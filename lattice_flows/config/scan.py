"""The `[scan]` section: the points that it spans, and their seeds and names."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any, NamedTuple

from lattice_flows.config import Config
from lattice_flows.config.loading import ConfigSource, Overrides, read_keys, validate_keys
from lattice_flows.config.parameter_values import parse_value_range
from lattice_flows.config.planning import plan_heat_bath, plan_run
from lattice_flows.config.sections import PORTABLE_CONTEXT
from lattice_flows.errors import InputError

MAX_POINT_COUNT = 10_000
_MAX_NAME_LENGTH = 120
# The first choice is the default.
_OPTION_CHOICES: dict[str, tuple[Any, ...]] = {
    "command": ("run", "heatbath", "hmc"),
    "mode": ("product", "zip"),
    "warm_start": (True, False),
}


class ScanPoint(NamedTuple):
    """One run of a scan."""

    overrides: dict[str, Any]
    """The scanned keys and their values at this point."""
    config: Config
    """With the point's seed."""
    name: str
    """The name of its run directory."""


class Scan(NamedTuple):
    """The `points` that `command` runs, in the order of their indices."""

    command: str
    warm_start: bool
    points: list[ScanPoint]

    def plan_point(self, config: Config, existing_config: Config | None = None) -> Config:
        """Return the config that `command` stores. Raise `InputError` if it is unsupported."""
        if self.command == "run":
            return plan_run(config, existing_config)[0]
        return plan_heat_bath(config, existing_config, self.command)


def load_scan(source: ConfigSource, overrides: Overrides | None = None) -> Scan:
    """Expand the `[scan]` of `source`, and validate every point; arguments as for `load_config`.

    In `overrides`, the key "scan.KEY" replaces KEY of `[scan]`. In a product, the last key varies
    fastest.
    """
    keys, config_directory = read_keys(source)
    if not isinstance(section := keys.pop("scan", {}), Mapping):
        raise InputError("scan must be a section, [scan].")
    axes, shared_overrides = _flatten_table(section), {}
    for key, value in _flatten_table(overrides or {}, only="scan").items():
        if key.startswith("scan."):
            axes[key.removeprefix("scan.").strip("\"'")] = value
        else:
            shared_overrides[key] = value
    command, mode, warm_start = (_pop_option(axes, name) for name in _OPTION_CHOICES)
    for key in axes.keys() & shared_overrides.keys():
        raise InputError(
            f"{key} is scanned, so it cannot be set to {shared_overrides[key]!r}. "
            f"Replace its values with --set 'scan.{key}=[...]'."
        )
    scan, names = Scan(command, warm_start, []), set()
    indices_by_seed: dict[int, int] = {}
    for index, values in enumerate(_combine_values(axes, mode)):
        point_overrides = dict(zip(axes, values, strict=True))
        try:
            config = validate_keys(keys, shared_overrides | point_overrides, config_directory)
            scan.plan_point(config)
        except InputError as error:
            raise InputError(f"{describe_point(index, point_overrides)}: {error}") from None
        normalised_overrides = _normalise_overrides(point_overrides, config)
        seed = _derive_point_seed(config, normalised_overrides)
        if (first_index := indices_by_seed.setdefault(seed, index)) != index:
            raise InputError(
                f"{describe_point(index, point_overrides)} repeats point {first_index}. Remove "
                "the repeated value; for replicas, scan over seed."
            )
        name = _format_name(normalised_overrides)
        if name.lower() in names or len(name) > _MAX_NAME_LENGTH:
            name = f"{name[:_MAX_NAME_LENGTH]}_{seed:x}"
        names.add(name.lower())
        scan.points.append(ScanPoint(point_overrides, config.replace_seed(seed), name))
    return scan


def describe_point(index: int, overrides: Overrides) -> str:
    """Return a label such as "Point 3 (theory.beta = 2.0)"."""
    return f"Point {index} ({format_overrides(overrides)})"


def format_overrides(overrides: Overrides) -> str:
    """Return `overrides` as comma-separated assignments."""
    return ", ".join(
        f"{key} = {json.dumps(value, default=str, ensure_ascii=False)}"
        for key, value in overrides.items()
    )


def _flatten_table(table: Mapping[str, Any], only: str = "") -> dict[str, Any]:
    """Join the keys of nested tables, as TOML makes of `theory.beta` without quotes.

    With `only`, tables whose key has another prefix stay values.
    """
    values: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, Mapping) and key.startswith(only):
            values |= {f"{key}.{name}": each for name, each in _flatten_table(value).items()}
        else:
            values[key] = value
    return values


def _pop_option(axes: dict[str, Any], name: str) -> Any:
    choices = _OPTION_CHOICES[name]
    if (value := axes.pop(name, choices[0])) not in choices:
        raise InputError(f"scan.{name} = {value!r}: choose {', '.join(map(json.dumps, choices))}.")
    return value


def _combine_values(axes: dict[str, Any], mode: str) -> Iterable[tuple[Any, ...]]:
    if not axes:
        raise InputError(
            'The config scans no key. Add a section [scan] with lists, such as "theory.beta" = '
            "[1.0, 2.0]."
        )
    columns = {key: _list_values(key, values) for key, values in axes.items()}
    lengths = [len(values) for values in columns.values()]
    if mode == "zip" and len(set(lengths)) > 1:
        counts = ", ".join(f"{key} has {len(values)}" for key, values in columns.items())
        raise InputError(f'scan.mode = "zip" needs lists of one length, but {counts}.')
    if (lengths[0] if mode == "zip" else math.prod(lengths)) > MAX_POINT_COUNT:
        raise InputError(f"[scan] has more than {MAX_POINT_COUNT:,} points. Split it.")
    if mode == "zip":
        return zip(*columns.values(), strict=True)
    return itertools.product(*columns.values())


def _list_values(key: str, values: Any) -> list[Any]:
    """Return the `values` of `key` in JSON types, up to one more than `MAX_POINT_COUNT`."""
    if isinstance(values, str) and values.count(":") == 2:
        values = parse_value_range(f"scan.{key} =", values)
    is_sequence = isinstance(values, Iterable) and not isinstance(values, str)
    if not (items := list(itertools.islice(values, MAX_POINT_COUNT + 1)) if is_sequence else []):
        raise InputError(
            f'scan.{key} = {values!r}: give a list of one or more values, or "FIRST:LAST:COUNT". '
            f"The other keys of [scan] are {', '.join(_OPTION_CHOICES)}."
        )
    return json.loads(json.dumps(items, default=_convert_to_json))


def _convert_to_json(value: Any) -> Any:
    """Convert a NumPy value, a function or a path that a Python caller has given."""
    if callable(value):
        return f"{value.__module__}:{getattr(value, '__qualname__', '')}"
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _normalise_overrides(overrides: Overrides, config: Config) -> dict[str, Any]:
    """Return the values as `config` holds them, so that 2 and 2.0 are one point."""
    sections: Any = config.model_dump(mode="json", context=PORTABLE_CONTEXT)
    stored_values = {
        key: reduce(lambda table, name: (table or {}).get(name), key.split("."), sections)
        for key in overrides
    }
    return {key: overrides[key] if each is None else each for key, each in stored_values.items()}


def _derive_point_seed(config: Config, overrides: Overrides) -> int:
    """Hash the explicit seed, the distribution and the other scanned keys, but no other point."""
    other_overrides = {
        key: value for key, value in overrides.items() if not key.startswith(("theory.", "seed"))
    }
    # A table such as path.from keeps 1 and 1.0 apart.
    salt = json.loads(json.dumps(other_overrides), parse_int=float)
    return config.derive_seed([None if config.has_default_seed else config.seed, salt])


def _format_name(overrides: Overrides) -> str:
    """Return a file name such as beta=1.86_lattice=8x8x8x2, which needs no quoting in a shell."""
    short_keys = [key.rpartition(".")[2] for key in overrides]
    labels = short_keys if len(set(short_keys)) == len(short_keys) else overrides
    return "_".join(
        f"{label}={_format_value(value)}"
        for label, value in zip(labels, overrides.values(), strict=True)
    )


def _format_value(value: Any) -> str:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return "x".join(map(_format_value, items)) or "none"
    return re.sub(r"[^\w.+-]", "-", value if isinstance(value, str) else json.dumps(value))
