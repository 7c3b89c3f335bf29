"""The accuracy and CPU time of `fit` on known densities and, if given, on a table of earthquakes.

Usage: python benchmarks/fitting.py [--earthquakes FILE] [--first-seed N] [CASE...]
"""

import argparse
import math
import sys
import tempfile
import time

import jax
import numpy as np

import lattice_flows
from lattice_flows import manifolds as m
from lattice_flows.config.loading import parse_overrides
from lattice_flows.storage.point_tables import read_points

ROW_COUNT, MAX_KL = 20_000, 0.03
SPLIT_COUNT, MAX_NLL, MAX_SECONDS = 5, -0.15, 300


def build_known_mixtures() -> dict[str, m.Distribution]:
    """Return mixtures by name. None is in the family of the fit's base."""
    rng = np.random.default_rng(0)
    covariance = [[1, 0.8, 0], [0.8, 1, 0], [0, 0, 0.1]]
    on_sphere = [m.VonMisesFisher(rng.normal(size=3), kappa) for kappa in (3, 10, 30, 100, 1000)]
    on_torus = [m.VonMises(rng.uniform(0, 6, 4), rng.uniform(1, 20, 4)) for _ in range(4)]
    wrapped = [m.WrappedNormal(rng.uniform(0, 6, 4), rng.uniform(0.1, 1.5, 4)) for _ in range(2)]
    return {
        "s2": m.Mixture([*on_sphere, m.ProjectedNormal([0, 1, -3], covariance)]),
        "t4": m.Mixture([*on_torus, *wrapped, m.Uniform(m.Torus(4))], [4, 3, 2, 1, 2, 2, 1]),
        "t4-broad": m.Mixture([m.VonMises(rng.uniform(0, 6, 4), kappa) for kappa in (1, 2, 4)]),
    }


def fit_points(
    space: str, points: np.ndarray, test: np.ndarray, overrides: dict
) -> tuple[lattice_flows.FitResult, float]:
    """Return the result for `points` `[coordinate, row]`, and the CPU seconds."""
    start_time = time.process_time()
    with tempfile.TemporaryDirectory() as directory:
        result = lattice_flows.fit_density(
            points.T, directory, space, test=test.T, overrides=overrides
        )
    return result, time.process_time() - start_time


def measure_divergence(name: str, mixture: m.Distribution, seed: int, overrides: dict) -> bool:
    """Print KL(p‖q) on new points, and return whether it is within `MAX_KL`."""
    points = jax.jit(mixture.sample, static_argnums=1)(jax.random.key(seed), 2 * ROW_COUNT)
    training, test = np.split(np.asarray(points), 2, axis=1)
    space = "sphere" if isinstance(mixture.space, m.Sphere) else "torus"
    result, seconds = fit_points(space, training, test, overrides)
    divergence = float(jax.jit(mixture.log_density)(test).mean()) - result.test_log_density.value
    print(f"{name}: KL {divergence:.4f}, {seconds:.0f} CPU s. {result.describe_model()}")
    return divergence <= MAX_KL


def measure_earthquakes(path: str, seeds: range, overrides: dict) -> bool:
    """Fit 80% of the rows and test on 10%. The other 10% are unused: `fit` makes its own split."""
    points, rows = read_points(path, "sphere", degrees=True).points, []
    for seed in seeds:
        shuffled = np.random.default_rng(seed).permutation(points, axis=1)
        tenth = shuffled.shape[1] // 10
        result, seconds = fit_points(
            "sphere", shuffled[:, 2 * tenth :], shuffled[:, :tenth], overrides
        )
        means = result.test_log_density, result.new_test_log_density
        rows.append([*(result.log_area - mean.value for mean in means), seconds])
        print(f"seed {seed}: {np.round(rows[-1], 3)}. {result.describe_model()}")
    means, errors = np.mean(rows, axis=0), np.std(rows, axis=0) / math.sqrt(max(len(rows) - 1, 1))
    print(
        f"earthquakes: NLL {means[0]:.3f} ± {errors[0]:.3f}; of rows that are not in the data "
        f"{means[1]:.3f} ± {errors[1]:.3f}; {means[2]:.0f} CPU s"
    )
    return means[0] <= MAX_NLL and max(row[2] for row in rows) <= MAX_SECONDS


def main() -> None:
    """Run the cases, and exit with status 1 if one misses its limit."""
    jax.config.update("jax_enable_x64", True)
    mixtures = build_known_mixtures()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=list(mixtures))
    parser.add_argument("--earthquakes", help="a table of latitudes and longitudes in degrees")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--splits", type=int, default=SPLIT_COUNT)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    overrides, seed = parse_overrides(arguments.set), arguments.first_seed
    names = arguments.cases or ([] if arguments.earthquakes else mixtures)
    passes = [measure_divergence(name, mixtures[name], seed, overrides) for name in names]
    if arguments.earthquakes:
        seeds = range(seed, seed + arguments.splits)
        passes.append(measure_earthquakes(arguments.earthquakes, seeds, overrides))
    sys.exit(not all(passes))


if __name__ == "__main__":
    main()
