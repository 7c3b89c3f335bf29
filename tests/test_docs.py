import re
import shlex
import subprocess
import sys
import tomllib

import typer

from lattice_flows import load_config
from lattice_flows.cli import app
from lattice_flows.config.loading import create_example_config
from lattice_flows.config.planning import plan_run
from lattice_flows.config.scan import load_scan
from tests.helpers import ROOT, set_optimisation


def run_examples(working_directory, *names):
    pages = "".join((ROOT / "docs" / name).read_text() for name in names)
    program = "\n".join(re.findall(r"```python\n(.*?)```", pages, re.S))
    completed_process = subprocess.run(
        [sys.executable, "-c", program],
        cwd=working_directory,
        capture_output=True,
        text=True,
        check=False,
    )
    assert completed_process.returncode == 0, completed_process.stderr
    return completed_process.stdout.splitlines()


@set_optimisation(False)
def test_python_examples_run(tmp_path):
    first, *_, last = run_examples(tmp_path, "python.md", "ensembles.md")
    assert first[:10] == last[:10], "the API and plain h5py give the same log Z"


@set_optimisation(False)
def test_the_flow_example_trains(tmp_path):
    run_examples(tmp_path, "flows.md")


def extract_code_blocks(language):
    pages = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")))
    return re.findall(rf"```{language}\n(.*?)```", pages, re.S)


def test_documented_and_shipped_configs_are_accepted():
    documented_configs = [
        tomllib.loads(text) for text in extract_code_blocks("toml") if text.startswith("[theory]")
    ]
    assert len(documented_configs) > 2
    for config in (*documented_configs, *ROOT.glob("configs/**/*.toml")):
        keys = config if isinstance(config, dict) else tomllib.loads(config.read_text())
        points = load_scan(config).points if "scan" in keys else []
        for each in [point.config for point in points] or [load_config(config)]:
            plan_run(each, None)


def test_documented_commands_parse():
    lines = re.findall(r"lattice-flows (.*)", "".join(extract_code_blocks("sh")))
    assert len(lines) > 5
    for line in lines:
        name, *arguments = shlex.split(line, comments=True)
        typer.main.get_command(app).commands[name].make_context(name, arguments)
        assert all(
            (ROOT / argument).exists() for argument in arguments if argument.startswith("configs/")
        )


def test_every_key_is_documented():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/**/*.md"))
    row_pattern = r"^\| `(seed|[a-z]+\.(?!h5|json|csv)[a-z0-9_.]+)` \|"
    keys = {
        key for target in (False, True) for key in create_example_config(target).flatten_values()
    }
    assert set(re.findall(row_pattern, pages, re.M)) == keys


def test_links_name_existing_files_and_headings():
    def list_anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}

    broken_links = []
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        text = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            path = page.parent / name if name else page
            if not path.exists() or (anchor and anchor not in list_anchors(path)):
                broken_links.append(f"{page.name}: {name}#{anchor}")
    assert not broken_links
