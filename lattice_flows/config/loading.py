"""Loading of configs: TOML, overrides, validation messages and the commented template."""

import copy
import difflib
import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lattice_flows.config import Config, TargetConfig, TheoryConfig
from lattice_flows.errors import InputError

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]
Overrides = Mapping[str, Any]

# An override of one of these keys removes the other key from its section.
_MUTUALLY_EXCLUSIVE_KEYS = {
    "sample.count": "target_error",
    "sample.target_error": "count",
    "theory.fermions.kappa": "mass",
    "theory.fermions.mass": "kappa",
}
_SYNONYMS = {
    **dict.fromkeys(("samples", "proposals", "measurements"), "sample.count"),
    **dict.fromkeys(("size", "shape", "extents"), "theory.lattice"),
    **dict.fromkeys(("nf", "n_f"), "theory.fermions.flavours"),
    "epochs": "train.steps",
    "lr": "train.learning_rate",
}
_MIN_SIMILARITY = 0.65
_MAX_CONTEXT_LENGTH = 80
_SCAN_HINT = "# For `lattice-flows scan`, add a section [scan] with a list of values for any key."
_TOML_SYNTAX = (
    'TOML has one `key = value` on a line. Text needs straight quotes: group = "su3". Numbers have '
    "a decimal point and no commas: beta = 6.0, count = 100000. Lists need brackets and commas: "
    "lattice = [16, 16]. Booleans are true and false, and comments start with #."
)


def load_config(
    source: ConfigSource,
    overrides: Overrides | None = None,
    config_class: type[Config] | None = None,
) -> Config:
    """Validate `source`, a TOML path, nested dict or `Config`, and return a `Config`.

    `overrides`, such as {"theory.beta": 3}, are applied first. Raises `InputError`, naming the key.
    By default, the sections of `source` select `config_class`.
    """
    keys, config_directory = read_keys(source)
    return validate_keys(keys, overrides or {}, config_directory, config_class)


def read_keys(source: ConfigSource) -> tuple[dict[str, Any], Path]:
    """Return the nested keys of `source`, and the directory that its paths are relative to."""
    if isinstance(source, Config):
        return source.model_dump(exclude={"seed"} if source.has_default_seed else None), Path()
    if isinstance(source, Mapping):
        return dict(source), Path()
    return _read_toml(Path(source)), Path(source).parent


def validate_keys(
    keys: dict[str, Any],
    overrides: Overrides,
    config_directory: Path,
    config_class: type[Config] | None = None,
) -> Config:
    """Return the `Config` of a result of `read_keys`, with `overrides` applied to a copy."""
    keys = copy.deepcopy(keys)
    for key, value in overrides.items():
        *section_names, field_name = key.split(".")
        section = keys
        for name in section_names:
            if section.get(name) is None:
                section[name] = {}
            section = section[name]
            if not isinstance(section, dict):
                raise InputError(f"{key}: {name} is a value, not a section.")
        section[field_name] = copy.copy(value) if isinstance(value, dict) else value
        excluded_name = _MUTUALLY_EXCLUSIVE_KEYS.get(key)
        if excluded_name and ".".join([*section_names, excluded_name]) not in overrides:
            section.pop(excluded_name, None)
    if "scan" in keys:
        raise InputError(
            "The config has a [scan], which defines several runs. Use `lattice-flows scan`, or "
            "remove the section."
        )
    if "theory" in keys and "target" in keys:
        raise InputError("The config has both [theory] and [target]. Keep one of them.")
    config_class = config_class or (TargetConfig if "target" in keys else TheoryConfig)
    if keys.get("seed") is None:
        keys.pop("seed", None)
    try:
        config = config_class.model_validate(keys, context={"config_directory": config_directory})
    except ValidationError as error:
        raise InputError(
            " ".join(_format_validation_error(config_class, details) for details in error.errors())
        ) from None
    return config if "seed" in keys else config.replace_seed(config.derive_seed())


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `assignments` of the form `section.key=value`. A value is TOML, or else a string."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise InputError(
                f"--set {assignment!r}: write section.key=value, such as theory.beta=2.7."
            )
        try:
            overrides[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            overrides[key] = text
    return overrides


def create_example_config(target: bool = False) -> Config:
    """Return a minimal config with a `[theory]`, or with a `[target]` if `target` is true."""
    if target:
        return load_config(
            {"target": {"space": "sphere", "dim": 2, "energy": "my_model.py:energy"}}
        )
    return load_config({"theory": {"group": "su2", "lattice": [16, 16], "beta": 2.7}})


def template(target: bool = False) -> str:
    """Return commented TOML with every key: for a `[theory]`, or a `[target]` if `target` is true.

    Keys that have no fixed default are commented out.
    """
    lines, previous_section = ["# Run this with: lattice-flows run FILE --out DIRECTORY", ""], ""
    example = create_example_config(target)
    defaults = example.flatten_values() | {"seed": None}
    for key, field in example.collect_fields().items():
        section, _, name = key.rpartition(".")
        is_unset = defaults.get(key) is None
        if section != previous_section:
            lines += ["", f"{'# ' * (is_unset and field.is_required())}[{section}]"]
        previous_section = section
        if is_unset and field.examples:
            assignment = f"# {name} = {json.dumps(field.examples[0], separators=(', ', ' = '))}"
        else:
            assignment = f"{name} = {json.dumps(defaults[key])}"
        lines.append(f"{assignment:<23} # {field.description}")
    return "\n".join([*lines, "", _SCAN_HINT, ""])


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise InputError(
            f"{path}: {error.strerror}. `lattice-flows init` prints a config."
        ) from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {_format_syntax_error(text, error)}") from None


def _format_syntax_error(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Return the parser's message, the offending line with a caret, and the syntax of values."""
    # The exception has no attributes for its position before Python 3.14.
    if position := re.search(r"\(at line (\d+), column (\d+)\)$", str(error)):
        lines, column = text.split("\n")[: int(position[1])], int(position[2]) - 1
    else:
        lines = text.rstrip().split("\n")
        column = len(lines[-1])
    start = max(column - _MAX_CONTEXT_LENGTH, 0)
    excerpt = lines[-1][start : column + _MAX_CONTEXT_LENGTH].replace("\t", " ")
    invisible = sorted({character for character in excerpt if not character.isprintable()})
    excerpt = "".join("?" if character in invisible else character for character in excerpt)
    legend = "".join(
        f" A ? stands for the invisible U+{ord(character):04X}." for character in invisible
    )
    prefix = f"  {len(lines)} | "
    caret = " " * (len(prefix) + column - start) + "^"
    return f"{error}.{legend}\n{prefix}{excerpt}\n{caret}\n{_TOML_SYNTAX}"


def _suggest_key(config_class: type[Config], location: Sequence[str], value: Any) -> str | None:
    """Return the known key or section that the unknown key at `location` most likely means."""
    name, fields = location[-1].lower(), config_class.collect_fields()
    # A later entry replaces an earlier one, so the key's own section has priority.
    section_keys = [key for key in fields if key.startswith(f"{location[0]}.")]
    keys_by_name = {key.rpartition(".")[2]: key for key in (*reversed(fields), *section_keys)}
    if isinstance(value, dict):
        tables = (*filter(None, (key.rpartition(".")[0] for key in fields)), "target")
        keys_by_name = {table.rpartition(".")[2]: table for table in tables} | {
            field_name: key
            for field_name, key in keys_by_name.items()
            if key.endswith("parameters")
        }
    else:
        keys_by_name |= {word: key for word, key in _SYNONYMS.items() if key in fields}
    matches = difflib.get_close_matches(name, keys_by_name, n=1, cutoff=_MIN_SIMILARITY)
    return keys_by_name[matches[0]] if matches else None


def _format_validation_error(config_class: type[Config], details: Mapping[str, Any]) -> str:
    key = ".".join(part for part in details["loc"] if isinstance(part, str))
    match details["type"]:
        case "extra_forbidden":
            suggestion = _suggest_key(config_class, key.split("."), details["input"])
            remedy = (
                f"Did you mean {suggestion}?"
                if suggestion
                else "`lattice-flows init` lists the keys."
            )
            return f"Unknown key {key!r}. {remedy}"
        case "missing":
            section = key.rpartition(".")[0]
            # In an optional section, any other key is the reason that this one is required.
            other_names = list(details["input"]) if "." in section else []
            reason = f", and {section}.{other_names[0]} needs it" if other_names else ""
            return f"{key} is missing{reason}; `lattice-flows init` shows its syntax."
        case "model_type":
            return f"{key} must be a section, [{key}]."
    cause = details["msg"].removeprefix("Value error, ").removeprefix("Input ")
    value_text = "" if isinstance(details["input"], dict) else f" = {details['input']!r}"
    return f"{key}{value_text}: {cause}." if key else f"{cause}."
