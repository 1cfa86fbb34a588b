"""All that touches Keras objects. Whoever holds one has imported Keras, so this file never does."""

from __future__ import annotations

import json
import shutil
import sys
import tempfile
import weakref
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from fitd._rpc import invalid, unsupported

# What the server has noted in a trained model's file, such as its class names. Keras keeps none of
# it, so it is kept here for as long as the model lives.
_notes: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def is_model(value: Any) -> bool:
    keras = sys.modules.get("keras")
    return keras is not None and isinstance(value, keras.Model)


def undecayed_weights(model: Any) -> list[str]:
    """The places of the weights in `exclude_from_weight_decay`, which no config holds."""
    optimizer = model.optimizer
    if not getattr(optimizer, "weight_decay", None):
        return []
    weights = enumerate(model.trainable_variables)
    return [str(i) for i, weight in weights if not optimizer._use_weight_decay(weight)]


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
    for layer in model._flatten_layers():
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


def save(model: Any, file: IO[bytes]) -> None:
    """Writes a `.keras` file without dates, so that the server stores an unchanged model once."""
    # Keras would write the one that compile() got, even if another has taken its place.
    optimizer = sys.modules["keras"].saving.serialize_keras_object(
        getattr(model, "optimizer", None)
    )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.keras")
        model.save(path)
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
                        config = json.load(source)
                        if compiled := config.get("compile_config"):
                            _complete(model._compile_config.config, compiled)
                            compiled["optimizer"] = optimizer
                        target.write(json.dumps(config).encode())
                    else:
                        shutil.copyfileobj(source, target)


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
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    model.load_weights(path)
    with zipfile.ZipFile(path) as archive:
        _notes[model] = json.loads(archive.read("metadata.json")).get("fitd")
