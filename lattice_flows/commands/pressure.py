"""The public function `compute_pressure`."""

from functools import partial

from lattice_flows.analysis.pressure_result import PressureResult
from lattice_flows.config.loading import ConfigSource, Overrides, load_config
from lattice_flows.config.pressure_planning import plan_pressure
from lattice_flows.job import Job, start_job
from lattice_flows.methods.thermodynamic_integration import pressure
from lattice_flows.postprocessing.pressure import estimate_pressure
from lattice_flows.runtime.options import Options
from lattice_flows.runtime.ranks import get_world_ranks
from lattice_flows.sampling.resource_checks import check_resources
from lattice_flows.storage.run_directory import PathArgument, PressureDirectory
from lattice_flows.storage.status import record_completion

_DEFAULT_OPTIONS = Options()


def compute_pressure(
    config: ConfigSource,
    out: PathArgument,
    overrides: Overrides | None = None,
    options: Options = _DEFAULT_OPTIONS,
) -> PressureResult:
    """Integrate p/T^D = N_t^D (log Z / V − log Z₀ / V₀) up to `theory.beta`, resuming from `out`.

    Z is of `theory.lattice`, whose last extent is N_t, and Z₀ of `pressure.reference_lattice`.
    The arguments and the exceptions are those of `run`.
    """
    run_directory = PressureDirectory(out)
    run_config = plan_pressure(
        load_config(config, overrides),
        get_world_ranks().run_on_root_rank(run_directory.read_config_if_present),
    )
    check_preconditions = partial(
        check_resources, pressure.estimate_resources(run_config), run_config, run_directory
    )
    with start_job(run_config, run_directory, options, check_preconditions) as job:
        pressure.run_job(job)
        return job.ranks.run_on_root_rank(_analyze_job, job)


def _analyze_job(job: Job) -> PressureResult:
    """Analyse the pressure of `job`, and record for `get_status` if it is complete."""
    result = estimate_pressure([job.run_directory.path])
    if result.is_complete:
        record_completion(job.run_directory, job.config)
    return result
