"""Validation of the user's terms at the start of a path with `[path.from]`."""

from lattice_flows.config import TheoryConfig
from lattice_flows.config.sections import INTEGRATION_METHODS
from lattice_flows.config.start_theory import ERROR_PREFIX, list_changed_keys, resolve_start_theory
from lattice_flows.errors import InputError
from lattice_flows.targets.term_checks import inspect_terms
from lattice_flows.targets.user_functions import Fingerprint
from lattice_flows.targets.user_terms import reload_terms


def compute_start_fingerprints(config: TheoryConfig) -> dict[str, Fingerprint]:
    """Run `inspect_terms` at the path's start, and return the fingerprints of its own terms."""
    start = resolve_start_theory(config) if config.sample.method in INTEGRATION_METHODS else None
    if not (start and list_changed_keys(start, config.theory) & {"terms", "parameters"}):
        return {}
    try:
        # A parameter that is inherited from [theory] may belong to a term that the start lacks.
        names = set(config.path.start_keys.get("parameters", ())).union(
            *(function.select_parameters(start.parameters) for function in reload_terms(start))
        )
        parameters = {name: start.parameters[name] for name in sorted(names)}
        fingerprints = inspect_terms(
            start.model_copy(update={"parameters": parameters})
        ).fingerprints
    except InputError as error:
        raise InputError(f"{ERROR_PREFIX}{error}") from None
    if start.terms == config.theory.terms:
        return {}
    return {f"{description} of path.from": each for description, each in fingerprints.items()}
