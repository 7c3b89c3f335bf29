"""Check users' models: exactness, resuming, refusal, speed, the building blocks and train.data.

Usage: python benchmarks/user_models.py [CASE ...]. It exits with 1 if a check fails.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import h5py
import jax
import numpy as np
from jax import Array

import lattice_flows
from gauge.groups import GROUPS
from lattice_flows import Config, InputError, manifolds
from lattice_flows.models import blocks
from lattice_flows.sampling.proposal_generator import ProposalGenerator
from lattice_flows.storage.run_directory import RunDirectory
from lattice_flows.targets.builders import build_target
from lattice_flows.training.model_reuse import load_trained_checkpoint

TUTORIAL = Path(__file__).parents[1] / "configs/models"
COMMAND = Path(sys.executable).with_name("lattice-flows")
MODE_CENTRES, MODE_WEIGHTS = np.array([[3.0, 3.0], [0.5, 0.5], [5.5, 1.5]]), [0.5, 0.3, 0.2]

type Checks = Iterator[tuple[str, bool]]
"""Each is a description with its figures, and whether it holds."""


def compute_pull(result: lattice_flows.Result, exact_log_z: float) -> float:
    return (result.log_z.value - exact_log_z) / result.log_z.error


def describe_result(result: lattice_flows.Result) -> str:
    log_z, verdict = result.log_z, "trusted" if result.trusted else "untrusted"
    return f"log Z = {log_z.value:.4f} ± {log_z.error:.4f}, ESS {result.ess:.3f}, {verdict}"


def read_rows(run: Path) -> list[np.ndarray]:
    with h5py.File(run / "ensemble.h5") as file:
        names = "proposals/log_q", "proposals/action", "chain/proposal", "configurations/links"
        return [file[name][...] for name in names]


def check_tutorial(directory: Path) -> Checks:
    """The tutorial's flow on 8² at β = 2: as shipped, killed twice, and with a flipped sign."""
    config, overrides = TUTORIAL / "u1.toml", {"sample.count": 400_000}
    result = lattice_flows.run(config, directory / "whole", overrides)
    pull = compute_pull(result, result.to_json()["exact_log_z"])
    yield f"{describe_result(result)}, pull {pull:.2f}", abs(pull) < 4
    comparison = lattice_flows.check(directory / "whole")
    yield f"check: {comparison.verdict}", comparison.trusted

    killed = directory / "killed"
    arguments = [COMMAND, "run", config, "--out", killed, "--set=sample.count=400000"]
    for pattern in ("checkpoints/*.h5", "blocks/*.h5"):
        with subprocess.Popen([*arguments, "--save-seconds=0"], stderr=subprocess.DEVNULL) as job:
            while job.poll() is None and not any(killed.glob(pattern)):
                time.sleep(0.02)
            job.kill()
        yield f"killed after the first of {pattern}", job.returncode < 0
    lattice_flows.run(config, killed, overrides)
    pairs = zip(read_rows(killed), read_rows(directory / "whole"), strict=True)
    yield "the resumed ensemble is identical", all(np.array_equal(*pair) for pair in pairs)

    path = shutil.copytree(TUTORIAL, directory / "flipped") / "u1_flow.py"
    path.write_text(path.read_text().replace("log_det = jnp.log", "log_det = -jnp.log"))
    try:
        lattice_flows.run(path.with_name("u1.toml"), directory / "refused")
        yield "a flipped sign is accepted", False
    except InputError as error:
        yield str(error), "Jacobian" in str(error)


def build_default_model(config: Config) -> object:
    return lattice_flows.build_default_model(config)


def check_rate(directory: Path) -> Checks:
    """Proposals per CPU second of a built-in model, directly and through `model.factory`."""
    for group, beta in (("u1", 3.0), ("su2", 2.7)):
        theory, generators = {"group": group, "lattice": [16, 16], "beta": beta}, []
        for model in ({}, {"factory": f"{__file__}:build_default_model"}):
            run = RunDirectory(directory / f"{group}-{len(model)}")
            lattice_flows.train(
                {"theory": theory, "model": model, "train": {"steps": 1 - len(model)}}, run.path
            )
            config = run.read_config()
            flow = load_trained_checkpoint(run).restore_model(config)
            generators.append(ProposalGenerator(flow, build_target(config)))
        seconds = np.zeros((8, 2))
        for index in np.ndindex(seconds.shape):
            start_time = time.process_time()
            list(generators[index[1]].generate_tables(1, range(16)))
            seconds[index] = time.process_time() - start_time
        own, adapted = 16 * generators[0].batch_size / np.median(seconds[1:], axis=0)
        yield f"{group}: {adapted:.0f} / {own:.0f} per CPU second", adapted > 0.9 * own


def build_coupling_flow(config: Config, kind: str) -> blocks.LinkFlow:
    group, rng = GROUPS[config.theory.group], np.random.default_rng(config.seed)
    dimension_count = len(config.theory.lattice)
    transform = {
        "spline": manifolds.Spline(4, circular=group.is_abelian),
        "mobius": manifolds.MobiusMixture(2),
        "torus": manifolds.CouplingTorus(2, manifolds.Spline(2), width=1),
        "sphere": manifolds.ExponentialMap(3, manifolds.Radial(2)),
    }[kind]
    widths = [
        blocks.count_features(group, dimension_count),
        8,
        blocks.count_parameters(group, transform),
    ]
    mask = blocks.build_checkerboard_masks(dimension_count)[1]
    layer = blocks.EquivariantCoupling(group, mask, transform, blocks.Conditioner(widths, rng))
    if dimension_count > 2:
        return blocks.LinkFlow(blocks.HaarModel(group), [layer])
    # This base fixes the gauge, so the layer passes only if it is equivariant.
    return blocks.LinkFlow(lattice_flows.build_default_model(config), [layer])


def check_blocks(directory: Path) -> Checks:
    """`EquivariantCoupling` passes the tests of a user's model, for each group and transform."""
    for group, lattice, kind in (
        ("u1", [4, 2], "mobius"),
        ("su3-diag", [2, 2, 2], "torus"),
        ("su2", [2, 4, 2], "spline"),
        ("su2", [4, 2], "sphere"),
        ("su3", [2, 2, 2], "spline"),
    ):
        config = {
            "theory": {"group": group, "lattice": lattice, "beta": 1.0},
            "model": {"factory": f"{__file__}:build_coupling_flow", "parameters": {"kind": kind}},
        }
        try:
            lattice_flows.train(config, directory / f"{group}-{kind}", {"train.steps": 0})
            yield f"{kind} for {group} on {lattice}", True
        except InputError as error:
            yield f"{kind} for {group} on {lattice}: {error}", False


def compute_mode_energy(point: Array) -> Array:
    """Three separated modes on T², with log Z = 0."""
    modes = [manifolds.VonMises(centre, 60.0) for centre in MODE_CENTRES]
    return manifolds.Mixture(modes, MODE_WEIGHTS).energy(point)


def build_torus_flow(config: Config) -> manifolds.Flow:
    """A flow that starts in the first mode."""
    layer = manifolds.AutoregressiveTorus(2, manifolds.Spline(16), 16, config.seed)
    return manifolds.Flow(manifolds.VonMises(MODE_CENTRES[0], 4.0), layer)


def check_repair(directory: Path) -> Checks:
    """The path loss misses modes, unless `train.data` precedes it."""
    target = {"space": "torus", "dim": 2, "energy": f"{__file__}:compute_mode_energy"}
    data_keys = {"train.steps": 400, "sample.save_every": 2, "model.layers": 1}
    lattice_flows.run({"target": target}, directory / "data", data_keys)
    config = {
        "target": target,
        "model": {"factory": f"{__file__}:build_torus_flow"},
        "train": {"loss": "path", "steps": 500, "tempering": 0.0},
    }
    for name, keys in (("without", {}), ("with", {"train.data": str(directory / "data")})):
        result = lattice_flows.run(config, directory / name, keys)
        points = lattice_flows.TrainedModel(directory / name).draw(20_000, seed=0)[0]
        nearest = np.cos(points[:, None] - MODE_CENTRES).sum(axis=-1).argmax(axis=1)
        fractions = np.bincount(nearest, minlength=3) / len(nearest)
        yield (
            f"{name} data: {describe_result(result)}, modes {fractions.round(3)}",
            not keys or (result.trusted and abs(compute_pull(result, 0)) < 4),
        )


CASES = {
    "tutorial": check_tutorial,
    "rate": check_rate,
    "blocks": check_blocks,
    "repair": check_repair,
}


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    has_failed = False
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as directory:
            for description, holds in CASES[name](Path(directory)):
                print(f"{name}: {description}{'' if holds else '  FAILED'}", flush=True)
                has_failed |= not holds
    sys.exit(int(has_failed))


if __name__ == "__main__":
    main()
