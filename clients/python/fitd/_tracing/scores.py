"""Losses and metrics written in Python, as models that take `[y_true, y_pred]`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import keras
from keras.src.losses.losses import LossFunctionWrapper

from fitd._arrays import NamedArrays
from fitd._keras import Refusal, is_builtin
from fitd._tracing.guard import check_score
from fitd._tracing.rebuild import Rebuild, trace

FIELDS = ("loss", "metrics", "weighted_metrics")


def _function_of(score: Any) -> Any:
    """What has to be traced, if anything."""
    if isinstance(score, keras.metrics.MeanMetricWrapper) and is_builtin(score):
        own = callable(score._fn) and not is_builtin(score._fn)
        return (lambda y, p: score._fn(y, p, **score._fn_kwargs)) if own else None
    if isinstance(score, keras.Loss):
        return None if is_builtin(score) and is_builtin(getattr(score, "fn", score)) else score.call
    plain_function = callable(score) and not isinstance(score, keras.Metric)
    return score if plain_function and not is_builtin(score) else None


def has_code(model: Any) -> bool:
    given = model._compile_config.config if model.compiled and model._compile_config else {}
    return any(map(_function_of, keras.tree.flatten([given.get(field) for field in FIELDS])))


def _traced(score: Any, field: str, target: Any, output: Any) -> dict[str, Any]:
    if field == "loss" and not isinstance(score, keras.Loss):
        # It evens out the ranks, as in `compile`.
        score = LossFunctionWrapper(score, name=getattr(score, "__name__", None))
    elif not isinstance(score, keras.Loss | keras.Metric):
        score = keras.metrics.MeanMetricWrapper(score, getattr(score, "__name__", None))
    if not is_builtin(type(score).__call__):
        raise Refusal(score.name, "__call__", "only a loss's `call` is traced, so override that")
    function = _function_of(score)
    specs = [
        keras.KerasTensor(each.shape, "float32", name=name)
        for name, each in (("y_true", target), ("y_pred", output))
    ]
    tape, other, _ = trace(lambda pair, _: function(*pair), specs, [], score.name)
    with ExitStack() as cleanup:
        formula = Rebuild(tape, other, specs, score.name).model("formula", [], cleanup)
        if formula.weights or len(formula.outputs) > 1:
            raise Refusal(score.name, field, "it must give one tensor, and use no weights")
        if not isinstance(target, keras.KerasTensor):
            check_score(function, formula, target, score.name, field)
        config = {"name": score.name, "fn": keras.saving.serialize_keras_object(formula)}
    if isinstance(score, keras.Metric):
        return {"module": "keras.metrics", "class_name": "MeanMetricWrapper", "config": config}
    config["reduction"] = score.reduction
    module = LossFunctionWrapper.__module__
    return {"module": module, "class_name": "LossFunctionWrapper", "config": config}


def rewrite(model: Any, graph: Any, y: NamedArrays, compiled: dict[str, Any]) -> None:
    """Puts traces in a compile config. `graph` is the model, or its twin, and `y` some targets."""
    outputs = graph.outputs
    struct = getattr(graph, "_outputs_struct", None)
    names = sorted(struct) if isinstance(struct, dict) else getattr(graph, "output_names", [""])
    by_name = dict(y)
    by_place = [array for _, array in y] if len(y) == len(outputs) else outputs
    targets = [by_name.get(name, each) for name, each in zip(names, by_place, strict=True)]

    def for_output(live: Any, config: Any, field: str, i: int) -> Any:
        if isinstance(live, dict):
            return {key: for_output(live[key], config[key], field, i) for key in live}
        if isinstance(live, list | tuple):
            items = config["config"] if isinstance(config, dict) else config
            return [for_output(*pair, field, i) for pair in zip(live, items, strict=True)]
        if not _function_of(live):
            return config
        sizes = (1, *targets[i].shape[1:], *[1] * len(outputs[i].shape))
        known = [own or size for own, size in zip(outputs[i].shape, sizes, strict=False)]
        return _traced(live, field, targets[i], keras.KerasTensor(known))

    for field in FIELDS:
        live, config = model._compile_config.config.get(field), compiled.get(field, [])
        if not any(map(_function_of, keras.tree.flatten(live))):
            continue
        if len(outputs) == 1:
            compiled[field] = for_output(live, config, field, 0)
        elif isinstance(live, dict) and live.keys() <= set(names):
            compiled[field] = {
                key: for_output(live[key], config[key], field, names.index(key)) for key in live
            }
        elif not keras.tree.is_nested(live):
            each = [for_output(live, config, field, i) for i in range(len(outputs))]
            compiled[field] = dict(zip(names, each, strict=True))
        elif isinstance(live, list | tuple) and len(live) == len(outputs):
            items = config["config"] if isinstance(config, dict) else config
            compiled[field] = [for_output(one, items[i], field, i) for i, one in enumerate(live)]
        else:
            raise Refusal(model.name, field, f"it must have an entry for each of {names}")
