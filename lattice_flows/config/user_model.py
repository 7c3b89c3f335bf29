"""The `[model]` and `[train]` keys for a user's model, loss and training data."""

import os
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    Field,
    PlainSerializer,
    SerializationInfo,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from lattice_flows.config.sections import PORTABLE_CONTEXT, FunctionName, Integer, Section, Train

LOSS_KINDS = ("forward", "path", "reverse")


def _resolve_loss(loss: Any, resolve_function: ValidatorFunctionWrapHandler) -> str:
    if isinstance(loss, str) and (kind := loss.strip().lower()) in LOSS_KINDS:
        return kind
    try:
        return resolve_function(loss)
    except ValidationError:
        raise ValueError(
            "must be 'forward', 'path', 'reverse' or a function, such as \"mine.py:compute_loss\""
        ) from None


def _resolve_run_path(run: str, info: ValidationInfo) -> str:
    config_directory = (info.context or {}).get("config_directory", "")
    return run and os.path.abspath(Path(config_directory, os.path.expanduser(run)))


def _serialise_run_path(run: str, info: SerializationInfo) -> str:
    """Omit the run's parent in `PORTABLE_CONTEXT`, so that a moved project compares equal."""
    return os.path.basename(run) if info.context == PORTABLE_CONTEXT else run


RunPath = Annotated[str, AfterValidator(_resolve_run_path), PlainSerializer(_serialise_run_path)]
"""The path of another run, relative to the config file."""


class UserModelKeys(Section):
    """The keys that replace the built-in model."""

    factory: FunctionName | None = Field(
        None,
        description="a function that builds your own model, in place of the built-in one",
        examples=["mine.py:build_model"],
    )
    parameters: dict[str, bool | int | float | str] | None = Field(
        None, description="keyword arguments of the factory", examples=[{"depth": 4}]
    )

    @model_validator(mode="after")
    def _require_factory(self) -> Self:
        if self.parameters and not self.factory:
            raise ValueError("has parameters, which are arguments of model.factory. Set that key")
        return self


class UserTrainingKeys(Train):
    """The keys that replace the built-in loss, or precede it by maximum likelihood."""

    loss: Annotated[FunctionName, WrapValidator(_resolve_loss)] | None = Field(
        None,
        description="forward, path, reverse or your own function; by default, from the model",
        examples=["forward"],
    )
    data: RunPath | None = Field(
        None,
        description="a run whose stored configurations are fitted first",
        examples=["runs/chains"],
    )
    data_steps: Integer | None = Field(
        None, ge=1, le=10**8, description="the most steps on train.data", examples=[1000]
    )

    @property
    def loss_function(self) -> str | None:
        """The location of the user's loss, if `loss` names one."""
        return None if self.loss in LOSS_KINDS else self.loss

    @model_validator(mode="after")
    def _require_data(self) -> Self:
        if self.data_steps and not self.data:
            raise ValueError("has data_steps without data. Set train.data, or remove the key")
        return self


def find_flow_key(model: UserModelKeys, train: UserTrainingKeys) -> str | None:
    """Return the first of these keys that is set. Each applies only to the method "flow"."""
    values = {"model.factory": model.factory, "train.loss": train.loss, "train.data": train.data}
    return next((key for key, value in values.items() if value), None)
