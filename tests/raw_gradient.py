"""Save the gradient of one batch, sharded over the available ranks and devices, to argv[1]."""

import sys

import jax
import numpy as np
from flax import nnx
from jax.flatten_util import ravel_pytree

from gauge.groups import U1
from lattice_flows.manifolds import AutoregressiveTorus, Flow, Spline, Torus, Uniform
from lattice_flows.models.split_flow import SplitFlow
from lattice_flows.runtime.data_parallelism import select_shard_layout
from lattice_flows.runtime.devices import (
    compile_sharded_function,
    replicate_arrays,
    start_devices,
)
from lattice_flows.runtime.ranks import get_world_ranks
from lattice_flows.training.gradient import compute_batch_gradient
from lattice_flows.training.losses.energy import EnergyLoss, Tempering
from lattice_flows.training.losses.split import build_split_inputs, compute_split_loss
from lattice_flows.training.plaquette_products import PlaquetteProducts
from tests.helpers import SMALL_KIND, randomise_parameters

BATCH_SIZE = 101  # Not a multiple of any device count.

jax.config.update("jax_enable_x64", True)
start_devices(get_world_ranks())
flow = SplitFlow(U1, 5, SMALL_KIND, rng=np.random.default_rng(0))
randomise_parameters(flow, 0.1)
graph, parameters, tables = nnx.split(flow, nnx.Param, ...)


torus_flow = Flow(Uniform(Torus(1)), AutoregressiveTorus(1, Spline(3), width=2))
torus_graph, torus_parameters, torus_permutation = nnx.split(torus_flow, nnx.Param, ...)


def compute_gradient(parameters, tables, split_inputs):
    def compute_loss(parameters, batch):
        return compute_split_loss(nnx.merge(graph, parameters, tables), split_inputs, batch.streams)

    def compute_energy_loss(parameters, batch):
        flow = nnx.merge(torus_graph, parameters, torus_permutation)
        return EnergyLoss(lambda x: x[0], "forward")(flow, Tempering(1.0, 0.5), batch, 1.0)

    pairs = (compute_loss, parameters), (compute_energy_loss, torus_parameters)
    return ravel_pytree(
        [compute_batch_gradient(*pair, 0, 3, BATCH_SIZE, layout) for pair in pairs]
    )[0]


layout = select_shard_layout(get_world_ranks(), BATCH_SIZE, cost=1 << 20)
mesh = layout.mesh
compute_sharded_gradient = compile_sharded_function(mesh, compute_gradient)
result = np.asarray(
    compute_sharded_gradient(
        *replicate_arrays(
            (parameters, tables, build_split_inputs(PlaquetteProducts(U1, 2), 5, 64, 0)), mesh
        )
    )
)
if get_world_ranks().rank == 0:
    np.save(sys.argv[1], result)
