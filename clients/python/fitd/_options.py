"""The keyword arguments of fit, evaluate and predict, checked and turned into request fields."""

from __future__ import annotations

import json
import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from fitd import _keras
from fitd._rpc import invalid, unsupported
from fitd.v1 import job_pb2, model_pb2


class CompileOptions(TypedDict, total=False):
    """Arguments of Keras's `compile`: each a name, a config or a Keras object."""

    optimizer: Any
    loss: Any
    metrics: Sequence[Any] | None


class RunOptions(CompileOptions, total=False):
    seed: int | None
    steps_per_execution: int | None
    unrolled_steps_per_execution: int | None
    threads: int | None


class PredictOptions(TypedDict, total=False):
    steps: None
    callbacks: Sequence[Any] | None


class EvaluateOptions(RunOptions, PredictOptions, total=False):
    sample_weight: None


class FitOptions(RunOptions, total=False):
    validation_split: float
    validation_data: Any
    validation_batch_size: int | None
    shuffle: bool
    sparse_adam: bool
    cache_frozen: bool
    callbacks: Sequence[Any] | None
    class_weight: None
    sample_weight: None
    initial_epoch: int
    steps_per_epoch: None
    validation_steps: None
    validation_freq: int


# Keras's arguments that the server cannot honour, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "callbacks": (None, [], ()),
    "class_weight": (None,),
    "initial_epoch": (0,),
    "sample_weight": (None,),
    "steps": (None,),
    "steps_per_epoch": (None,),
    "validation_freq": (1,),
    "validation_steps": (None,),
}


def check_names(options: Mapping[str, Any], known: type) -> None:
    for name, value in options.items():
        if name not in known.__annotations__:
            raise TypeError(f"unexpected keyword argument {name!r}")
        idle = _UNSUPPORTED.get(name)
        if idle and not any(type(value) is type(same) and value == same for same in idle):
            raise unsupported(f"the argument {name}")


def whole_number(name: str, value: Any, least: int = 1, bits: int = 63) -> int:
    """0 for None. The API reads 0 as "the default", so a caller's own 0 must not get through."""
    if value is None:
        return 0
    try:
        number = operator.index(value)
    except TypeError:
        raise invalid(f"{name} must be an integer, not {value!r}") from None
    if not least <= number < 1 << bits:
        raise invalid(f"{name} must be at least {least} and below 2**{bits}, not {number}")
    return number


def compile_options(options: Mapping[str, Any]) -> model_pb2.CompileOptions:
    def text(value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        return json.dumps(value, default=_keras.serialize)

    metrics = options.get("metrics")
    if metrics is not None and not (isinstance(metrics, list | tuple) and metrics):
        raise invalid(f"metrics must be a list of at least one metric, not {metrics!r}")
    return model_pb2.CompileOptions(
        optimizer=text(options.get("optimizer")),
        loss=text(options.get("loss")),
        metrics=[text(metric) for metric in metrics or ()],
        sparse_adam=bool(options.get("sparse_adam")),
    )


def execution_options(model: Any, options: Mapping[str, Any]) -> job_pb2.ExecutionOptions:
    steps = options.get("steps_per_execution")
    unrolled = options.get("unrolled_steps_per_execution")
    if _keras.is_model(model):
        if steps is None and model.steps_per_execution != 1:  # Keras writes 1 for unset.
            steps = model.steps_per_execution
        if unrolled is None:
            unrolled = getattr(model, "unrolled_steps_per_execution", None)
    execution = job_pb2.ExecutionOptions(
        steps_per_execution=whole_number("steps_per_execution", steps),
        unrolled_steps_per_execution=whole_number("unrolled_steps_per_execution", unrolled),
        threads=whole_number("threads", options.get("threads"), bits=31),
    )
    if options.get("seed") is not None:
        execution.seed = whole_number("seed", options["seed"], least=0, bits=64)
    return execution
