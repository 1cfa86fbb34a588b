"""All that touches Keras objects. Whoever holds one has imported Keras, so this file never does."""

from __future__ import annotations

import json
import shutil
import sys
import tempfile
import types
import warnings
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import grpc

from fitd._arrays import NamedArrays
from fitd._rpc import Error, invalid, unsupported

if TYPE_CHECKING:
    from fitd._tracing.twin import Twin

# What the server has noted in a trained model's file, such as its class names. Keras keeps none of
# it, so it is kept here for as long as the model lives.
_notes: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
# For a model with Python code: rows of its latest data, as x and y, and what its latest fit ran.
_samples: weakref.WeakKeyDictionary[Any, tuple[NamedArrays, NamedArrays]] = (
    weakref.WeakKeyDictionary()
)
_twins: weakref.WeakKeyDictionary[Any, Twin] = weakref.WeakKeyDictionary()

# Methods that a subclass can replace, and that the server would not run, by what calls them.
_STEPS = {
    "fit": ("train_step", "make_train_function", "compute_loss", "compute_metrics"),
    "evaluate": ("test_step", "make_test_function", "compute_loss", "compute_metrics"),
    "predict": ("predict_step", "make_predict_function"),
}


class Refusal(Error):
    """Python code in a model that cannot be traced."""

    def __init__(self, layer: str, field: str, reason: str) -> None:
        super().__init__(grpc.StatusCode.INVALID_ARGUMENT, f'layer "{layer}": {field}: {reason}')
        self.layer, self.field, self.reason = layer, field, reason


def is_model(value: Any) -> bool:
    keras = sys.modules.get("keras")
    return keras is not None and isinstance(value, keras.Model)


def is_builtin(value: Any) -> bool:
    """For an object or a function."""
    owner = value if isinstance(value, types.FunctionType) else type(value)
    return str(owner.__module__).startswith("keras.")


def has_code(operation: Any) -> bool:
    """Whether it is, or is a model that holds, a user's class or a function."""
    keras = sys.modules["keras"]
    if not is_builtin(operation) or isinstance(operation, keras.layers.Lambda):
        return True
    if isinstance(operation, keras.layers.Activation):
        return not is_builtin(operation.activation)
    parts = getattr(operation, "operations", None) or getattr(operation, "layers", [])
    return is_model(operation) and any(map(has_code, parts))


def needs_sample(model: Any) -> bool:
    from fitd._tracing import scores

    return has_code(model) or scores.has_code(model)


def declared_inputs(model: Any) -> Any:
    """A Functional or Sequential model's, if it has them."""
    return getattr(getattr(model, "_functional", model), "_inputs_struct", None)


def outline(model: Any) -> Any:
    """A model with its inputs and notes, by which files are read before it can be traced."""
    keras = sys.modules["keras"]

    def copy(given: Any) -> Any:
        if given is None:
            return keras.Input((None,))  # Neither a column nor an image.
        return keras.Input(given.shape[1:], dtype=given.dtype, name=given.name)

    inputs = keras.tree.map_structure(copy, declared_inputs(model))
    bare = keras.Model(inputs, [keras.layers.Identity()(x) for x in keras.tree.flatten(inputs)])
    _notes[bare] = _notes.get(model)
    return bare


def note_sample(model: Any, sample: tuple[NamedArrays, NamedArrays]) -> None:
    _samples[model] = sample


def check_steps(model: Any, use: str) -> None:
    """`use` is "fit", "evaluate" or "predict"."""
    for name in _STEPS[use]:
        if name in vars(model) or not is_builtin(getattr(type(model), name)):
            reason = "the server runs Keras's own steps, and none of a client's code"
            raise Refusal(model.name, name, f"it is overridden, but {reason}")


def undecayed_weights(model: Any) -> list[str]:
    """The places of the weights in `exclude_from_weight_decay`, which no config holds."""
    optimizer = model.optimizer
    if not getattr(optimizer, "weight_decay", None):
        return []
    weights = enumerate(_twins[model].trained if model in _twins else model.trainable_variables)
    # Keras 3.16 answers `_use_weight_decay` only once the optimizer is built.
    keys = getattr(optimizer, "_exclude_from_weight_decay", ())
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    return [
        str(i)
        for i, weight in weights
        if optimizer._var_key(weight) in keys or (pattern and pattern.search(weight.name))
    ]


def _changed_options(layer: Any) -> Iterator[str]:
    """Keras trains by what each weight holds, and a config tells only what its layer holds."""
    keras = sys.modules["keras"]
    families = {"regularizer": keras.regularizers, "constraint": keras.constraints}
    for weight in layer._trainable_variables:
        if weight.trainable != layer.trainable:
            yield f"{weight.name}.trainable"
        for kind, family in families.items():
            if not hasattr(layer, name := f"{weight.name}_{kind}"):
                continue
            both = getattr(layer, name), getattr(weight, kind)
            configs = [keras.saving.serialize_keras_object(family.get(each)) for each in both]
            if configs[0] != configs[1]:
                yield name


def check_weights(model: Any) -> None:
    for layer in filter(is_builtin, model._flatten_layers()):
        for option in _changed_options(layer):
            raise unsupported(f'layer "{layer.name}": changing {option} once the layer is built')
        for part in layer._flatten_layers(include_self=False, recursive=False):
            differs = part.weights and part.trainable != layer.trainable
            if differs and not is_model(layer) and repr(part.name) not in repr(layer.get_config()):
                raise unsupported(f'layer "{layer.name}": setting trainable on its "{part.name}"')


def _complete(live: Any, config: Any) -> None:
    """Adds the options that Keras leaves out of some configs, though it would read them back."""
    if isinstance(live, list | tuple):
        items = config["config"] if isinstance(config, dict) else config
        for item, item_config in zip(live, items, strict=True):
            _complete(item, item_config)
    elif isinstance(live, dict):
        for key in live.keys() & config.keys():
            _complete(live[key], config[key])
    else:
        for name, value in getattr(live, "_fn_kwargs", {}).items():
            if name in ("axis", "delta"):
                config["config"].setdefault(name, value)


def serialize(value: Any) -> Any:
    """The config of an optimizer, loss or metric, for `json.dumps`'s `default`."""
    keras = sys.modules.get("keras")
    if keras is None or not (hasattr(value, "get_config") or callable(value)):
        raise invalid(f"a {type(value).__name__} has no place in a Keras config")
    exclusions = ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern")
    if any(getattr(value, name, None) for name in exclusions):
        raise unsupported("exclude_from_weight_decay on an optimizer that no Keras model holds")
    config = keras.saving.serialize_keras_object(value)
    _complete(value, config)
    return config


def _build_optimizer(model: Any) -> None:
    if getattr(model, "optimizer", None) is not None and not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)


def _compile_config(model: Any, graph: Any, y: NamedArrays) -> dict[str, Any] | None:
    from fitd._tracing import scores

    if not model.compiled or not model._compile_config:
        return None
    compiled: dict[str, Any] = model.get_compile_config()
    _complete(model._compile_config.config, compiled)
    # Keras would write the one that compile() got, even if another has taken its place.
    compiled["optimizer"] = sys.modules["keras"].saving.serialize_keras_object(model.optimizer)
    try:
        if scores.has_code(model):
            scores.rewrite(model, graph, y, compiled)
    except Refusal:
        if y:
            raise
        return None  # The targets' shapes were a guess, and without targets no loss is needed.
    return compiled


def save(model: Any, file: IO[bytes], *, fitting: bool = False) -> Any:
    """Writes a `.keras` file without dates, so that the server stores an unchanged model once.

    So a prediction's file has the optimizer too. It gives the model that is in the file, which for
    one with Python code is its twin. That is traced each time: nothing else shows what has changed.
    """
    x, y = _samples.get(model, (None, []))
    with tempfile.TemporaryDirectory() as directory, ExitStack() as traced:
        path, graph = Path(directory, "model.keras"), model
        if has_code(model):
            from fitd._tracing.twin import twin_of

            twin = traced.enter_context(twin_of(model, x))
            graph = twin.model
            if getattr(model, "optimizer", None) is not None:
                twin.take_optimizer(model.optimizer)
            if fitting:
                _twins[model] = twin
                _build_optimizer(model)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The object being serialized includes a `lambda`")
            compiled = _compile_config(model, graph, y)
            graph.save(path)
        with zipfile.ZipFile(path) as saved, zipfile.ZipFile(file, "w") as undated:
            for member in saved.infolist():
                info = zipfile.ZipInfo(member.filename)
                info.file_size = member.file_size  # Decides whether it needs ZIP64.
                with saved.open(member) as source, undated.open(info, "w") as target:
                    if member.filename == "metadata.json":
                        metadata = json.load(source)
                        metadata.pop("date_saved", None)
                        if notes := _notes.get(model):
                            metadata["fitd"] = notes
                        target.write(json.dumps(metadata).encode())
                    elif member.filename == "config.json" and model.compiled:
                        config = json.load(source) | {"compile_config": compiled or {}}
                        target.write(json.dumps(config).encode())
                    else:
                        shutil.copyfileobj(source, target)
    return graph


def nest_outputs(model: Any, outputs: list[Any]) -> Any:
    return sys.modules["keras"].tree.pack_sequence_as(model.output, outputs)


def learning_rate(optimizer: Any) -> float | None:
    """None for a schedule."""
    rate = getattr(optimizer, "_learning_rate", None)
    rate = optimizer.learning_rate if rate is None else rate
    if rate is None or callable(rate):
        return None
    return float(rate.numpy() if hasattr(rate, "numpy") else rate)


def load_state(model: Any, path: Path) -> None:
    """Gives `model` the weights and the optimizer state in a `.keras` file."""
    _build_optimizer(model)
    if model in _twins:
        _twins[model].give_state(path, model.optimizer)
    else:
        model.load_weights(path)
    with zipfile.ZipFile(path) as archive:
        _notes[model] = json.loads(archive.read("metadata.json")).get("fitd")


def save_as_own(model: Any, path: Path, *, weights_only: bool) -> Path | None:
    """A traced model's checkpoint as the user's model saves it, so that it can also load it."""
    if model is None or model not in _twins:
        return None
    own = path.with_name("own.weights.h5" if weights_only else "own.keras")
    variables = [*model.weights, *model.optimizer.variables]
    before = [variable.numpy() for variable in variables]
    load_state(model, path)
    (model.save_weights if weights_only else model.save)(own)
    for variable, value in zip(variables, before, strict=True):  # Callbacks may be watching it.
        variable.assign(value)
    return own
