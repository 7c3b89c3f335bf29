"""Which configs can share the initial weights of their models."""

import hashlib
import json

from lattice_flows.config import Config, TheoryConfig
from lattice_flows.config.sections import PORTABLE_CONTEXT
from lattice_flows.config.user_model import find_flow_key


def compute_warm_start_key(config: Config, replica_seed: int | None) -> str | None:
    """Return a hash of the architecture and the training keys of the planned `config`.

    Replicas, which differ in `replica_seed`, share no weights, so that their agreement tests the
    models too. Return None if the model takes no warm start, or if `train.start` is already set.
    """
    if not (isinstance(config, TheoryConfig) and config.sample.method == "flow"):
        return None
    theory, train = config.theory, config.train
    if train.start or train.steps == 0 or not (theory.is_pure_gauge and theory.beta):
        return None
    if find_flow_key(config.model, train):
        return None
    keys = config.model_dump(
        mode="json",
        include={"model", "train"},
        exclude={"train": {"minutes"}},
        exclude_defaults=True,
        context=PORTABLE_CONTEXT,
    )
    architecture = [theory.group, config.coupling_layer_config, keys, replica_seed]
    return hashlib.sha256(json.dumps(architecture, sort_keys=True).encode()).hexdigest()[:8]
