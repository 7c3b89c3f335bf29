"""Exact ensembles and free energies for lattice gauge theory, from flows on tori and spheres."""

import ast
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lattice_flows.errors import InputError as InputError
from lattice_flows.errors import LatticeFlowsError as LatticeFlowsError
from lattice_flows.errors import Stopped as Stopped

# Imported on first use by `__getattr__`, so that --help and config errors do not import JAX.
if TYPE_CHECKING:
    from lattice_flows.analysis.comparison import Check as Check
    from lattice_flows.analysis.curves import plot_curves as plot_curves
    from lattice_flows.analysis.fit_result import FitResult as FitResult
    from lattice_flows.analysis.peak import Peak as Peak
    from lattice_flows.analysis.peak import plot_peaks as plot_peaks
    from lattice_flows.analysis.point_result import PointResult as PointResult
    from lattice_flows.analysis.pressure_result import PressureResult as PressureResult
    from lattice_flows.analysis.result import Result as Result
    from lattice_flows.commands.check import check as check
    from lattice_flows.commands.fit import fit_density as fit_density
    from lattice_flows.commands.import_files import import_configurations as import_configurations
    from lattice_flows.commands.pressure import compute_pressure as compute_pressure
    from lattice_flows.commands.runs import heatbath as heatbath
    from lattice_flows.commands.runs import run as run
    from lattice_flows.commands.runs import run_hmc as run_hmc
    from lattice_flows.commands.runs import sample as sample
    from lattice_flows.commands.runs import train as train
    from lattice_flows.commands.scan import run_scan as run_scan
    from lattice_flows.config import Config as Config
    from lattice_flows.config.loading import load_config as load_config
    from lattice_flows.config.loading import template as template
    from lattice_flows.postprocessing.gauge_files import export as export
    from lattice_flows.postprocessing.gauge_files import measure as measure
    from lattice_flows.postprocessing.packing import pack as pack
    from lattice_flows.postprocessing.peaks import find_peaks as find_peaks
    from lattice_flows.postprocessing.picture import picture as picture
    from lattice_flows.postprocessing.report import report as report
    from lattice_flows.postprocessing.result_export import to_pyerrors as to_pyerrors
    from lattice_flows.postprocessing.result_export import write_csv as write_csv
    from lattice_flows.postprocessing.results import analyze as analyze
    from lattice_flows.postprocessing.reweighting import reweight as reweight
    from lattice_flows.runtime.options import Options as Options
    from lattice_flows.sampling.trained_model import TrainedModel as TrainedModel
    from lattice_flows.storage.ensemble import Ensemble as Ensemble
    from lattice_flows.storage.status import get_status as get_status
    from lattice_flows.training.model_builders import build_default_model as build_default_model

# The `X as X` imports above are the only list of public names: type checkers read them too.
_DEFINING_MODULES = {
    alias.name: node.module
    for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
    if isinstance(node, ast.ImportFrom) and node.module
    for alias in node.names
    if alias.asname == alias.name
}
__all__ = sorted(_DEFINING_MODULES)


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_DEFINING_MODULES[name]), name)
