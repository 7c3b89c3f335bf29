"""The flow method: training, then independence Metropolis on the flow's proposals."""

from lattice_flows.config import Config
from lattice_flows.job import Job
from lattice_flows.sampling.proposal_generator import ProposalGenerator
from lattice_flows.sampling.proposal_stage import sample_proposals
from lattice_flows.sampling.resource_checks import ResourceEstimate
from lattice_flows.sampling.stopping_criteria import get_initial_count
from lattice_flows.training.stage import train_model


def estimate_resources(config: Config) -> ResourceEstimate:
    """Return the requirements of the model and the first proposals."""
    return ResourceEstimate(get_initial_count(config), needs_model=True)


def run_job(job: Job) -> None:
    """Train the flow, unless it is trained, and sample from it."""
    stores_rows = job.config.sample.save_every > 0
    model = train_model(
        job,
        lambda flow: ProposalGenerator(flow, job.target).lower_programs(stores_rows=stores_rows),
    )
    sample_proposals(job, model)
