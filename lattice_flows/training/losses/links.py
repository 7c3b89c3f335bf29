"""The Kullback-Leibler losses of any `Model` of link fields."""

from dataclasses import dataclass

from jax import Array
from jax.lax import stop_gradient

from gauge.compiler import insert_fusion_barrier
from lattice_flows.models.model import Model
from lattice_flows.targets.target import GaugeTarget
from lattice_flows.training.gradient import Batch, Metrics
from lattice_flows.training.losses.energy import compute_divergence_loss


@dataclass(frozen=True)
class LinkLoss:
    """The surrogate loss `[stream]` of `EnergyLoss` by `kind`, without tempering."""

    kind: str

    def __call__(
        self, model: Model, target: GaugeTarget, batch: Batch, _: Array
    ) -> tuple[Array, Metrics]:
        model = target.adapt_model(model)
        is_forward, frozen_model = self.kind == "forward", stop_gradient(model)
        links, log_q = insert_fusion_barrier(
            target.draw_points(frozen_model if is_forward else model, batch.streams)
        )
        if self.kind != "reverse":
            log_q = (model if is_forward else frozen_model).compute_log_q(links)
        return compute_divergence_loss(self.kind, -target.compute_action(links), log_q, batch)
