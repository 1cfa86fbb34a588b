"""Everything that is timed, each with the settings worth trying. To add a peer, add a row.

As a program it is one trainer with one setting, which stays warm between rounds:

    trainers.py TRAINER SETTING WORKLOAD

For each number read from standard input it trains that many epochs. It writes a line of JSON when
it is ready, at its first finished step, and at the end of each epoch.
"""

import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch_models import TORCH_MODELS
from workloads import WORKLOADS, Workload

Setting = dict[str, Any]
Report = Callable[[str, float], None]

ON_CPU = ("--device", "cpu")  # As the peers are.


def train_fitd(work: Workload, setting: Setting, rounds: Iterable[int], report: Report) -> None:
    from harness import Server

    work.compile(**setting)
    with tempfile.TemporaryDirectory() as directory, Server(Path(directory), *ON_CPU) as server:
        model = Path(directory, "model.keras")
        work.model.save(model)
        data = server.client.upload(work.x, work.y)
        report("ready", work.steps)
        for number, epochs in enumerate(rounds):
            began, waiting = time.perf_counter(), number == 0
            job = server.client.submit(
                model,
                data,
                None,
                work.batch_size,
                epochs,
                sparse_adam=work.sparse_adam,
                cache_frozen=False,
            )
            ends = []
            for event in job.events():
                if waiting and event.kind in ("batch", "epoch"):
                    report("first_step", time.perf_counter() - began)
                    waiting = False
                if event.kind == "epoch":
                    ends.append(event.time.timestamp())
            job.wait(verbose=0)
            job.delete()
            # Reported only now, so that saving the result overlaps with no peer's round.
            for end in ends:
                report("epoch_end", end)


def train_keras(work: Workload, setting: Setting, rounds: Iterable[int], report: Report) -> None:
    from keras.callbacks import LambdaCallback

    def on_first_step(batch: int, logs: dict[str, float]) -> None:
        if next(calls) == 0:
            float(logs["loss"])  # Waits for an asynchronous back end.
            report("first_step", time.perf_counter() - began)

    work.compile(**setting)
    on_epoch = LambdaCallback(on_epoch_end=lambda *_: report("epoch_end", time.perf_counter()))
    report("ready", work.steps)
    calls = itertools.count()
    for number, epochs in enumerate(rounds):
        began = time.perf_counter()
        if number == 0:  # A batch callback slows Keras down, so only the warm-up epoch has one.
            callbacks = [on_epoch, LambdaCallback(on_train_batch_end=on_first_step)]
            work.model.fit(work.x, work.y, work.batch_size, 1, verbose=0, callbacks=callbacks)
        rest = epochs - 1 if number == 0 else epochs
        work.model.fit(work.x, work.y, work.batch_size, rest, verbose=0, callbacks=[on_epoch])


def train_torch(work: Workload, setting: Setting, rounds: Iterable[int], report: Report) -> None:
    """The loop that a PyTorch user writes, with the data in memory and no accuracy."""
    import torch

    model, x, y = TORCH_MODELS[work.name](torch.nn), torch.tensor(work.x), torch.tensor(work.y)
    weights = sum(parameter.numel() for parameter in model.parameters() if parameter.ndim > 1)
    matrices = [w for w in work.model.weights if w.ndim > 1 and w.name != "bias"]
    assert weights == sum(w.value.numel() for w in matrices), "the two models differ"
    if x.ndim == 4:
        x, model = x.permute(0, 3, 1, 2), model.to(memory_format=torch.channels_last)
    if work.loss == "binary_crossentropy":
        loss, y = torch.nn.BCEWithLogitsLoss(), y.reshape(-1, 1)
    else:
        loss, y = torch.nn.CrossEntropyLoss(), y if y.is_floating_point() else y.long()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizers = [torch.optim.SparseAdam([parameters.pop(0)])] if work.sparse_adam else []
    optimizers.append(torch.optim.Adam(parameters, fused=True))
    if setting["compile"]:
        model = torch.compile(model)
    report("ready", work.steps)
    steps = itertools.count()
    for epochs in rounds:
        began = time.perf_counter()
        for _ in range(epochs):
            for rows in torch.randperm(len(x)).split(work.batch_size):
                model.zero_grad()
                loss(model(x[rows]), y[rows]).backward()
                for optimizer in optimizers:
                    optimizer.step()
                if next(steps) == 0:
                    report("first_step", time.perf_counter() - began)
            report("epoch_end", time.perf_counter())


@dataclass(frozen=True)
class Trainer:
    train: Callable[[Workload, Setting, Iterable[int], Report], None]
    keras_backend: str  # Builds the model, whoever trains it.
    settings: dict[str, Setting]
    python: str = sys.executable
    workloads: Container[str] = tuple(WORKLOADS)


def _keras_settings(*xla: bool) -> dict[str, Setting]:
    return {
        f"{steps} per execution, XLA {'on' if jit else 'off'}": {
            "steps_per_execution": steps,
            "jit_compile": jit,
        }
        for jit in xla
        for steps in (1, 32)
    }


_DENSE = [name for name in WORKLOADS if name != "sparse-embedding"]  # Keras has no sparse Adam.

TRAINERS = {
    "fitd": Trainer(train_fitd, "jax", {"defaults": {}}),
    "Keras on TensorFlow": Trainer(
        train_keras, "tensorflow", _keras_settings(False, True), workloads=_DENSE
    ),
    # Without XLA, JAX dispatches each operation from Python, which never wins.
    "Keras on JAX": Trainer(train_keras, "jax", _keras_settings(True), workloads=_DENSE),
    "PyTorch": Trainer(
        train_torch,
        "torch",
        {"eager": {"compile": False}, "torch.compile": {"compile": True}},
        python=os.environ.get("PYTORCH_PYTHON", sys.executable),
        workloads=TORCH_MODELS,
    ),
}


def main(name: str, setting: str, workload: str) -> None:
    trainer = TRAINERS[name]
    os.environ.update(KERAS_BACKEND=trainer.keras_backend, JAX_PLATFORMS="cpu")
    reports, sys.stdout = sys.stdout, sys.stderr
    import keras

    def report(what: str, value: float) -> None:
        print(json.dumps([what, value]), file=reports, flush=True)

    work = WORKLOADS[workload](keras)
    work.name = workload
    trainer.train(work, trainer.settings[setting], map(int, sys.stdin), report)


if __name__ == "__main__":
    main(*sys.argv[1:])
