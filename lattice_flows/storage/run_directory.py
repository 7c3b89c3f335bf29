"""A run directory: the paths of its files, its lock, and the config keys that may change."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from lattice_flows.config import Config, TheoryConfig
from lattice_flows.config.fit import FitConfig
from lattice_flows.config.loading import load_config
from lattice_flows.config.remedies import DESCRIPTIONS_BY_SETTINGS_NAME
from lattice_flows.errors import InputError
from lattice_flows.storage.atomic_files import PARTIAL_SUFFIX, create_corruption_error, write_text
from lattice_flows.storage.function_locations import relocate_functions
from lattice_flows.storage.locking import delete_file, lock_run_directory

PathArgument = str | os.PathLike[str]

SCAN_MANIFEST_NAME = "scan.json"
_DESCRIPTIONS = DESCRIPTIONS_BY_SETTINGS_NAME | {
    SCAN_MANIFEST_NAME: "a scan, which `lattice-flows scan` resumes; each point is a run inside it"
}
_ALWAYS_MUTABLE_KEYS = (
    "sample.count",
    "sample.target_error",
    "train.minutes",
    "observables.derived",
)


class RunDirectory:
    """The paths of the run at `path`. Constructing it does not access the file system."""

    _SETTINGS_NAME = "run.json"
    """The name of the settings file, which identifies the type of run."""
    _MUTABLE_KEYS: tuple[str, ...] = _ALWAYS_MUTABLE_KEYS
    """The prefixes of the config keys that may change between jobs."""

    def __init__(self, path: PathArgument) -> None:
        self.path = Path(path)
        self.settings = self.path / self._SETTINGS_NAME
        self.functions = self.path / "functions.json"
        self.completion = self.path / "completion.json"
        self.model = self.path / "model.h5"
        self.history = self.path / "history.csv"
        self.checkpoints = self.path / "checkpoints"
        self.ensemble = self.path / "ensemble.h5"
        self.blocks = self.path / "blocks"
        self.chains = self.path / "chains"
        self.measurements = self.path / "measurements"
        self.sources = self.path / "sources.h5"
        self.path_file = self.path / "path.h5"
        self.path_chains = self.path / "path-chains"
        self.annealing_chains = {
            side: self.path / f"{side}-chains" for side in ("forward", "reverse")
        }

    @property
    def data_paths(self) -> tuple[Path, ...]:
        """The files and directories that jobs write, besides the settings and `functions`."""
        models = self.model, self.history, self.checkpoints
        paths = self.path_file, self.path_chains, *self.annealing_chains.values()
        return (
            *models,
            *paths,
            self.ensemble,
            self.blocks,
            self.chains,
            self.measurements,
            self.sources,
            self.completion,
        )

    def read_config(self) -> Config:
        """Return the run's config, verified against its data files, with user files relocated."""
        reject_other_run_types(self.path, self._SETTINGS_NAME, "Give another directory.")
        if not os.path.isfile(self.settings):
            raise InputError(
                f"{self.path} is not a run: it has no run.json. Give a directory made by --out."
            )
        config = self.read_settings()
        if paths := self._list_recording_files():
            # Without data, a config error does not wait for h5py.
            from lattice_flows.storage.identity import require_same_run

            require_same_run(self, config, self.settings, paths)
        return relocate_functions(config, self.functions) if self.functions.exists() else config

    def read_settings(self) -> Config:
        """Return the config in the settings file, without comparing it with the other files."""
        try:
            return parse_config(self.settings.read_bytes(), self.settings)
        except OSError as error:
            raise create_corruption_error(self.settings, str(error)) from None

    def list_differences(
        self, stored: Config, requested: Config, *, compare_save_every: bool
    ) -> list[str]:
        """Describe each key that differs and must not change within a run."""
        mutable = (
            self._MUTABLE_KEYS if compare_save_every else (*self._MUTABLE_KEYS, "sample.save_every")
        )
        stored_values, requested_values = stored.flatten_values(), requested.flatten_values()
        return [
            f"{key} is {_format_value(stored_values.get(key))} there, not {_format_value(value)}"
            for key, value in requested_values.items()
            if not key.startswith(mutable) and value != stored_values.get(key)
        ]

    def read_config_if_present(self) -> Config | None:
        """Return `read_config()`, or None if there is no settings file."""
        return self.read_config() if os.path.isfile(self.settings) else None

    def require_compatible_config(self, config: Config) -> None:
        """Raise `InputError` unless a job with `config` can start or resume in this directory."""
        reject_other_run_types(self.path, self._SETTINGS_NAME, "Choose another --out.")
        if not os.path.exists(self.settings):
            require_outside_run_data("--out", self.path)
            for path in self.data_paths:
                if os.path.exists(path):
                    raise InputError(
                        f"{path} exists, but {self.path} is not a run. Choose another --out."
                    )
            return
        self.require_same_settings(self.read_config(), config)

    def require_same_settings(self, stored: Config, config: Config) -> None:
        """Raise `InputError` unless `config` can resume this run, whose config is `stored`."""
        if type(stored) is not type(config):
            kind = "[theory]" if isinstance(stored, TheoryConfig) else "[target]"
            raise InputError(f"{self.path} holds another run, of a {kind}. Choose another --out.")
        changes = self.list_differences(stored, config, compare_save_every=self.blocks.exists())
        if changes:
            raise InputError(
                f"{self.path} holds another run: {'; '.join(changes)}. Choose another --out."
            )

    def get_method(self, config: Config) -> str:
        """Return the `method` in the results of this run, whose stored config is `config`."""
        return config.sample.method

    def get_free_bytes(self) -> int:
        """Return the free space on the file system of `path`, which need not exist yet."""
        path = self.path.absolute()
        return shutil.disk_usage(next(filter(os.path.exists, (path, *path.parents)))).free

    @contextlib.contextmanager
    def acquire_lock(self, config: Config) -> Iterator[None]:
        """Lock the directory, validate and store `config`, and delete stale temporary files."""
        for path in self.path.glob(".lock*"):
            # A copy made of symbolic links must not share the lock of its original.
            if path.is_symlink():
                with contextlib.suppress(OSError):
                    path.unlink()
        with lock_run_directory(self.path):
            self.require_compatible_config(config)
            for directory in (self.blocks, self.checkpoints):
                for stale_path in directory.glob(f"*{PARTIAL_SUFFIX}"):
                    delete_file(stale_path)
            if not self.settings.exists() or self.read_settings() != config:
                write_text(self.settings, config.model_dump_json(indent=2))
            yield

    def _list_recording_files(self) -> list[Path]:
        """List the files that record the config, with one part per ensemble or checkpoint."""
        paths = [self.ensemble, self.model, self.path_file, *self.checkpoints.glob("*.h5")]
        for directory in (
            self.blocks,
            self.chains,
            self.path_chains,
            *self.annealing_chains.values(),
        ):
            # The second field of a block's name is the id of its ensemble.
            first_parts = sorted(directory.glob("*.0-of-*.h5"))
            paths += {path.name.split(".")[1]: path for path in first_parts}.values()
        return list(filter(os.path.isfile, paths))


class HeatBathDirectory(RunDirectory):
    """A run of Markov chains without a model, so the keys of models and paths may change."""

    _SETTINGS_NAME = "heatbath.json"
    _MUTABLE_KEYS = (*_ALWAYS_MUTABLE_KEYS, "sample.method", "model.", "train.", "path.")

    def get_method(self, config: Config) -> str:
        assert isinstance(config, TheoryConfig)
        return config.heatbath.resolve_kernel(config.theory)


class ImportDirectory(RunDirectory):
    """An ensemble of other codes' configurations."""

    _SETTINGS_NAME = "import.json"

    def get_method(self, config: Config) -> str:
        return "import"


class PressureDirectory(RunDirectory):
    """The two integrations of a pressure. It has no ensemble."""

    _SETTINGS_NAME = "pressure.json"
    _MUTABLE_KEYS = (*_ALWAYS_MUTABLE_KEYS, "pressure.beta_function", "model.", "train.")


class FitDirectory(RunDirectory):
    """A density that is fitted to points. It has a model and no ensemble."""

    _SETTINGS_NAME = "fit.json"

    @property
    def summary(self) -> Path:
        """The result, which is written last."""
        return self.path / "summary.h5"

    def get_method(self, config: Config) -> str:
        return "fit"


def open_run_directory(path: PathArgument) -> RunDirectory:
    """Return the type of directory whose settings file `path` has, or else a `RunDirectory`."""
    for directory_type in (HeatBathDirectory, ImportDirectory, PressureDirectory, FitDirectory):
        if os.path.exists(os.path.join(path, directory_type._SETTINGS_NAME)):
            return directory_type(path)
    return RunDirectory(path)


def locate_run_directory(index_path: Path) -> RunDirectory:
    """Return the directory of `index_path`, or that of its target if it is a link on its own."""
    has_blocks = os.path.isdir(RunDirectory(index_path.parent).blocks)
    return open_run_directory((index_path if has_blocks else index_path.resolve()).parent)


def parse_config(text: str | bytes, path: Path) -> Config:
    """Load the JSON `text` that the file `path` stores. Any failure is corruption of that file."""
    try:
        keys = dict(json.loads(text))
        return load_config(keys, config_class=FitConfig if "data" in keys else None)
    except (InputError, TypeError, ValueError) as error:
        raise create_corruption_error(path, str(error)) from None


def reject_other_run_types(path: Path, settings_name: str, remedy: str) -> None:
    """Raise `InputError` if the directory `path` has a settings file other than `settings_name`."""
    for name, description in _DESCRIPTIONS.items():
        if name != settings_name and os.path.exists(path / name):
            raise InputError(f"{path} holds {description}. {remedy}")


def require_outside_run_data(option: str, path: Path) -> None:
    """Raise `InputError` if `path`, given as `option`, is or lies in a path that jobs write."""
    # A symbolic link is checked both as a directory entry and as its target.
    entries = Path(os.path.realpath(path.parent), path.name), Path(os.path.realpath(path))
    for entry in (member for resolved in entries for member in (resolved, *resolved.parents)):
        run = RunDirectory(entry.parent)
        reserved = {
            *DESCRIPTIONS_BY_SETTINGS_NAME,
            ".lock",
            ".lease",
            *(member.name for member in (run.functions, *run.data_paths)),
        }
        is_run = any(os.path.lexists(run.path / name) for name in DESCRIPTIONS_BY_SETTINGS_NAME)
        if is_run and entry.name.lower().removesuffix(PARTIAL_SUFFIX) in reserved:
            raise InputError(
                f"{option} {path}: {entry.name} belongs to the run in {run.path}, and an output "
                "must not replace it or go inside it. Choose another path."
            )


def update_text(path: Path, text: str) -> None:
    """Call `write_text`, unless `path` already contains `text`."""
    with contextlib.suppress(OSError):
        if path.read_bytes() == text.encode():
            return
    write_text(path, text)


def _format_value(value: object) -> str:
    return "unset" if value is None else json.dumps(value)
