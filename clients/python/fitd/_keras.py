"""All that touches Keras objects. Whoever holds one has imported Keras, so this file never does."""

from __future__ import annotations

import json
import shutil
import sys
import tempfile
import weakref
import zipfile
from pathlib import Path
from typing import IO, Any

from fitd._rpc import invalid, unsupported

# What the server has noted in a trained model's file, such as its class names. Keras keeps none of
# it, so it is kept here for as long as the model lives.
_notes: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def is_model(value: Any) -> bool:
    keras = sys.modules.get("keras")
    return keras is not None and isinstance(value, keras.Model)


def check_optimizer(optimizer: Any) -> None:
    """Refuses settings that no config holds, and that the server would therefore never see."""
    names = ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern")
    if any(getattr(optimizer, name, None) for name in names):
        raise unsupported("the optimizer's exclude_from_weight_decay")


def serialize(value: Any) -> Any:
    """The config of an optimizer, loss or metric, for `json.dumps`'s `default`."""
    keras = sys.modules.get("keras")
    if keras is None or not (hasattr(value, "get_config") or callable(value)):
        raise invalid(f"a {type(value).__name__} has no place in a Keras config")
    check_optimizer(value)
    return keras.saving.serialize_keras_object(value)


def save(model: Any, file: IO[bytes]) -> None:
    """Writes a `.keras` file without dates, so that the server stores an unchanged model once."""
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
                    else:
                        shutil.copyfileobj(source, target)


def nest_outputs(model: Any, outputs: list[Any]) -> Any:
    return sys.modules["keras"].tree.pack_sequence_as(model.output, outputs)


def load_state(model: Any, path: Path) -> None:
    """Gives `model` the weights and the optimizer state in a `.keras` file."""
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    model.load_weights(path)
    with zipfile.ZipFile(path) as archive:
        _notes[model] = json.loads(archive.read("metadata.json")).get("fitd")
