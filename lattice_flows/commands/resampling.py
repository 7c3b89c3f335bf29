"""The config with which `sample` extends or repeats Markov chains. No JAX is imported."""

from lattice_flows.config import TheoryConfig
from lattice_flows.config.loading import Overrides, load_config
from lattice_flows.config.planning import plan_heat_bath, select_resampling_seed
from lattice_flows.storage.run_directory import HeatBathDirectory, PathArgument


def plan_chain_resampling(
    run: PathArgument, out: PathArgument, overrides: Overrides | None
) -> TheoryConfig:
    """Return the config of the chains in `run` with `overrides`, validated for a job in `out`."""
    source_directory, output_directory = HeatBathDirectory(run), HeatBathDirectory(out)
    source_config = source_directory.read_config()
    config = load_config(source_config, overrides)
    seed = select_resampling_seed(
        source_config, config, overrides, output_directory.read_config_if_present()
    )
    kernel_name = source_directory.get_method(source_config)
    chain_config = plan_heat_bath(config.replace_seed(seed), None, kernel_name)
    output_directory.require_compatible_config(chain_config)
    return chain_config
