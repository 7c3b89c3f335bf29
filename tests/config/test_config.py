import re
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gauge.groups import GROUPS
from lattice_flows import InputError, load_config, template
from lattice_flows.config.loading import parse_overrides
from tests.helpers import ROOT, SMALL, SMALL_TOML

KEYS = list(load_config(SMALL).flatten_values())


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + SMALL_TOML,
        SMALL_TOML.replace("\n", "\r\n"),
        SMALL_TOML.replace('"u1"', '"U(1)"'),
        SMALL_TOML.replace('"u1"', '"U1"'),
        SMALL_TOML.replace("4000", "4e3"),
    ],
    ids=["byte-order mark", "CRLF", "U(1)", "U1", "4e3"],
)
def test_encoding_and_spelling_variants_are_accepted(text, tmp_path):
    path = tmp_path / "config.toml"
    path.write_bytes(text.encode())
    assert load_config(path) == load_config(SMALL)


def test_group_names_are_normalised():
    spellings = ["U(1)", "SU(2)", "SU(3)_diag", "SU3"]
    assert [load_config(SMALL, {"theory.group": name}).theory.group for name in spellings] == list(
        GROUPS
    )


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("theory.betta=2", "Did you mean theory.beta"),
        ("beta=2", "Did you mean theory.beta"),
        ("samples=100", r"Did you mean sample\.count\?"),
        ("sample.samples=100", r"Did you mean sample\.count\?"),
        ("sample.n_samples=100", r"Did you mean sample\.count\?"),
        ("samples.count=100", r"Did you mean sample\?"),
        ("path.step=100", r"Did you mean path\.steps\?"),
        ("steps=100", r"Did you mean train\.steps\?"),
        ("sample.xyz=100", "lists the keys"),
        ("theory.beta=nan", "theory.beta = nan: should be a finite"),
        ("theory.beta=-1", "theory.beta = -1"),
        ("theory.beta='2.7'", "theory.beta = '2.7': should be a valid number"),
        ("theory.beta=true", "theory.beta = True"),
        ("theory.beta.x=1", "beta is a value"),
        ("theory.group=su4", "must be u1, su2, su3-diag or su3"),
        ("theory.lattice=16x16", "must be a list"),
        ("theory.lattice=[16]", "two extents"),
        ("theory.lattice=[0,4]", "2 or more"),
        ("theory.lattice=[4.5,4]", "theory.lattice = 4.5"),
        ("theory.lattice=[100000,100000]", "too large"),
        ("model.flow=emp", "cannot model u1 links"),
        ("sample.count=0", "sample.count = 0"),
        ("sample=3", r"must be a section"),
        ("seed", "section.key=value"),
    ],
)
def test_invalid_value_error_names_its_key(assignment, message):
    with pytest.raises(InputError, match=message):
        load_config(SMALL, parse_overrides([assignment]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "theory is missing"),
        (b"[theory]\nbeta = 2,7", "line 2"),
        (SMALL_TOML.encode("utf-16"), "Save it as UTF-8"),
        (SMALL_TOML.encode() + b"target_error = 0.1", "both count and target_error"),
    ],
)
def test_invalid_files_are_rejected(content, message, tmp_path):
    path = tmp_path / "config.toml"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_config(path)


@pytest.mark.parametrize(
    ("line", "marked_text"),
    [
        ("group = su3", "su3"),
        ("group = “su3”", "“su3”"),
        ("beta = 6,0", ",0"),
        ("\tlattice = [16 16]", "16]"),
        ("beta: 6", ": 6"),
    ],
)
def test_a_syntax_error_shows_its_line_and_column(line, marked_text, tmp_path):
    path = tmp_path / "config.toml"
    path.write_bytes(f"[theory]\r\n{line}\r\n[sample]\r\n".encode())
    with pytest.raises(InputError) as error:
        load_config(path)
    _, excerpt, caret, syntax = str(error.value).splitlines()
    assert excerpt == f"  2 | {line.expandtabs(1)}"
    assert excerpt[caret.index("^") :] == marked_text
    assert all(example in syntax for example in ('"su3"', "6.0", "[16, 16]"))


@pytest.mark.parametrize("text", ["lattice = [16, 16\n\n", "x = \x1b[2J", "x" * 10**5 + " y"])
def test_a_syntax_error_is_short_and_printable(text, tmp_path):
    path = tmp_path / "config.toml"
    path.write_text(text)
    with pytest.raises(InputError) as error:
        load_config(path)
    summary, excerpt, _, _ = str(error.value).splitlines()
    assert ("U+001B" in summary) == ("\x1b" in text)
    assert excerpt.isprintable()
    assert 10 < len(excerpt) < 200


def test_overriding_one_stopping_criterion_clears_the_other():
    config = load_config(SMALL, {"sample.target_error": 0.1})
    assert (config.sample.count, config.sample.target_error) == (None, 0.1)
    assert load_config(config, {"sample.count": 4000}) == load_config(SMALL)


@given(st.sampled_from(KEYS), st.text(max_size=12) | st.floats().map(str) | st.integers().map(str))
def test_any_override_is_accepted_or_named_in_the_error(key, text):
    try:
        config = load_config(SMALL, parse_overrides([f"{key}={text}"]))
    except InputError as error:
        message = str(error)
    else:
        assert load_config(config.model_dump(mode="json")) == config
        return
    assert key in message


def test_template_shows_every_key_with_its_default():
    keys = tomllib.loads(template())
    assert load_config(keys) == load_config({"theory": keys["theory"]})
    assert re.findall(r"^(?:# )?(\w+) =", template(), re.M) == [key.split(".")[-1] for key in KEYS]


def test_target_template_equals_the_defaults():
    keys = tomllib.loads(template(target=True))
    required_values = {key: keys["target"][key] for key in ("space", "dim", "energy")}
    assert load_config(keys) == load_config({"target": required_values})


def test_shipped_configs_cover_the_groups():
    paths = (path for path in ROOT.glob("configs/*.toml") if "[scan]" not in path.read_text())
    assert {load_config(path).theory.group for path in paths} == set(GROUPS)
