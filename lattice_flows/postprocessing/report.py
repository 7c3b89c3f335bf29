"""The HTML report of a run. `report_sections.py` renders its content."""

import os
from pathlib import Path

from lattice_flows.postprocessing import html
from lattice_flows.postprocessing.outputs import (
    create_file_exists_error,
    has_file_prefix,
    prepare_output_directory,
    require_safe_output,
    write_output,
)
from lattice_flows.postprocessing.replicas import open_runs
from lattice_flows.storage.run_directory import (
    FitDirectory,
    PathArgument,
    PressureDirectory,
    open_run_directory,
)
from lattice_flows.storage.scan_directory import ScanDirectory, expand_scan_directories

_PAGE_BYTE_COUNT = 2_000_000


def report(run: PathArgument, out: str | os.PathLike[str] | None = None) -> Path:
    """Write the report of `run`, or of a scan, to `out`: by default in it, or beside a pack."""
    directory, path = open_run_directory(run), Path(run, "report.html")
    # Renderers are imported after validation, so that an input error does not load Matplotlib.
    if (scan_directory := ScanDirectory(run)).has_manifest():
        point_runs = expand_scan_directories([run])
        path = _prepare_output(out or path)
        from lattice_flows.postprocessing.scan_report import render_current_scan_report

        page = render_current_scan_report(scan_directory, point_runs)
    elif isinstance(directory, PressureDirectory):
        path = _prepare_output(out or path)
        from lattice_flows.postprocessing.pressure_report import render_pressure_report

        page = render_pressure_report(run)
    elif isinstance(directory, FitDirectory):
        path = _prepare_output(out or path)
        from lattice_flows.postprocessing.fit_report import render_fit_report

        page = render_fit_report(run)
    else:
        (ensemble,) = open_runs(run).values()
        name = f"{ensemble.path.name}.html" if ensemble.is_packed else path.name
        path = _prepare_output(out or ensemble.path.with_name(name))
        from lattice_flows.postprocessing.report_sections import render_report

        page = render_report(run, ensemble)
    write_output("--out", path, page.encode())
    return path


def _prepare_output(out: PathArgument) -> Path:
    path = Path(out)
    # An earlier report is the one file that a new one may replace.
    if os.path.lexists(path) and not has_file_prefix(path, [html.DOCUMENT_PREFIX.encode()]):
        raise create_file_exists_error(path)
    require_safe_output("--out", path)
    prepare_output_directory(path.parent, _PAGE_BYTE_COUNT)
    return path
