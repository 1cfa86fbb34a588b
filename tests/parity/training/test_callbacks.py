"""The same callbacks in Keras and through the server: logs, weights, attributes and files."""

import time
from itertools import islice

import keras
import numpy as np
import pytest
from keras.callbacks import (
    CSVLogger,
    EarlyStopping,
    LambdaCallback,
    LearningRateScheduler,
    ModelCheckpoint,
    ReduceLROnPlateau,
    TerminateOnNaN,
)

import fitd
from parity import assert_all_close, assert_close, assert_same_state, load_strictly, normal

X = normal(12, 3)
Y = X @ np.float32([[1], [-2], [3]])
# Training passes these targets on its way, so val_loss falls for a few epochs and then rises.
HELD_OUT = X[:4], 0.5 * Y[:4]
COMMON = {
    "batch_size": 4,
    "epochs": 10,
    "shuffle": False,
    "validation_data": HELD_OUT,
    "verbose": 0,
}
ATTRIBUTES = (
    "best",
    "wait",
    "best_epoch",
    "stopped_epoch",
    "cooldown_counter",
    "best_weights",
    "seen",
)


def make_model(optimizer=None):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    metrics = ["mae", keras.metrics.BinaryAccuracy("hits")]
    model.compile(optimizer or keras.optimizers.SGD(0.02, momentum=0.3), "mse", metrics=metrics)
    return model


@pytest.fixture(scope="module")
def compiled():
    """Keras compiles it once."""
    return make_model()


@pytest.fixture
def compare(client, compiled):
    """Fits on both sides from zeros, each with callbacks from `make`. Gives our history."""

    def run(make, x=X, y=Y, own=None, compare_state=True, **options):
        for variable in compiled.weights + compiled.optimizer.variables:
            variable.assign(np.zeros(variable.shape, variable.dtype))
        compiled.optimizer.learning_rate = 0.02
        model, ours, theirs = make_model(), make("ours"), make("theirs")
        history = client.fit(model, x, y, callbacks=ours, **COMMON | options, **own or {})
        expected = compiled.fit(x, y, callbacks=theirs, **COMMON | options)
        assert history.epoch == expected.epoch
        assert model.stop_training == compiled.stop_training
        assert model.optimizer.iterations.numpy() == compiled.optimizer.iterations.numpy()
        if compare_state:
            assert_all_close(history.history, expected.history, "log")
            assert_same_state(model, compiled)
        for mine, other in zip(ours, theirs, strict=True):
            for name in ATTRIBUTES:
                if getattr(other, name, None) is None:
                    assert getattr(mine, name, None) is None, name
                else:
                    assert_all_close(getattr(mine, name), getattr(other, name), name)
        return history

    return run


def calls_of(history):
    return [event for event in history.job.events() if event.kind == "call"]


@pytest.mark.parametrize(
    ("options", "epochs"),
    [
        ({}, 7),
        ({"patience": 3, "restore_best_weights": True}, 9),
        ({"patience": 20, "restore_best_weights": True}, 10),
        ({"monitor": "loss", "min_delta": 1.0, "patience": 1}, 3),
        ({"monitor": "val_mae", "mode": "max", "patience": 2}, 3),
        ({"monitor": "hits", "patience": 1.5}, 3),
        ({"baseline": 0.0, "patience": 3, "restore_best_weights": True}, 7),
        ({"start_from_epoch": 6, "patience": 1, "restore_best_weights": True}, 8),
    ],
    ids=str,
)
def test_early_stopping(compare, options, epochs):
    history = compare(lambda _: [EarlyStopping(**options)])
    assert len(history.epoch) == epochs
    assert not calls_of(history)


@pytest.mark.filterwarnings("ignore:.*which is not available")
def test_epochs_without_validation_do_not_count(compare):
    def make(_):
        return [EarlyStopping(patience=2), ReduceLROnPlateau(patience=1, factor=0.5)]

    history = compare(make, validation_freq=2, initial_epoch=1)
    assert any('no "val_loss"' in (event.message or "") for event in history.job.events())


@pytest.mark.parametrize(
    "options",
    [
        {"patience": 1},
        {"patience": 0, "factor": 0.5, "min_lr": 0.004},
        {"patience": 1, "factor": 0.9, "cooldown": 3},
        {"patience": 2, "monitor": "loss", "min_delta": 2.0},
        {"patience": 2, "monitor": "loss", "mode": "max"},
    ],
    ids=str,
)
def test_reduce_lr_on_plateau(compare, options):
    history = compare(lambda _: [ReduceLROnPlateau(**options)])
    assert history.history["learning_rate"][-1] < 0.019
    assert not calls_of(history)


@pytest.mark.parametrize("schedule", [lambda epoch, rate: rate * 0.8, lambda epoch: 0.01 * epoch])
def test_a_schedule_runs_in_the_server(compare, schedule):
    history = compare(lambda _: [LearningRateScheduler(schedule)], initial_epoch=2, epochs=5)
    assert not calls_of(history)


@pytest.mark.parametrize("order", [1, -1])
def test_a_schedule_sees_a_reduced_rate(compare, order):
    def make(_):
        scheduler = LearningRateScheduler(lambda epoch, rate: rate * 1.1)
        return [scheduler, ReduceLROnPlateau(patience=1, factor=0.5)][::order]

    assert calls_of(compare(make))


@pytest.mark.parametrize(
    ("name", "options", "count"),
    [
        ("{epoch:02}-{val_loss:.1f}.keras", {}, 5),
        ("best.keras", {"save_best_only": True}, 1),
        ("{epoch}.keras", {"save_best_only": True, "initial_value_threshold": 0.3}, 2),
        ("{epoch}.keras", {"save_best_only": True, "monitor": "mae", "mode": "max"}, 1),
        ("{epoch}-{batch}.weights.h5", {"save_weights_only": True, "save_freq": 4}, 3),
    ],
    ids=str,
)
def test_model_checkpoint(compare, tmp_path, name, options, count):
    history = compare(lambda side: [ModelCheckpoint(tmp_path / side / name, **options)], epochs=5)
    assert not calls_of(history)
    names = sorted(path.name for path in (tmp_path / "theirs").iterdir())
    assert sorted(path.name for path in (tmp_path / "ours").iterdir()) == names
    assert len(names) == count

    def load(path):
        if path.suffix == ".keras":
            return load_strictly(path)
        model = make_model()
        model.optimizer.build(model.trainable_variables)
        model.load_weights(path)
        return model

    for saved in names:
        assert_same_state(load(tmp_path / "ours" / saved), load(tmp_path / "theirs" / saved))


@pytest.mark.parametrize("steps_per_execution", [1, 100])
def test_terminate_on_nan(compare, steps_per_execution):
    y = np.where(np.arange(12)[:, None] == 5, np.nan, Y)
    own = {"steps_per_execution": steps_per_execution}
    history = compare(lambda _: [TerminateOnNaN()], y=y, own=own, compare_state=False)
    assert history.model.optimizer.iterations.numpy() == 2
    assert np.isnan([history.history["loss"], history.history["val_loss"]]).all()


def test_terminate_on_nan_can_fail_the_job(client):
    with pytest.raises(fitd.Error, match="loss is inf at batch 1 of epoch 1"):
        client.fit(
            make_model(), X, Y * 1e30, callbacks=[TerminateOnNaN(raise_error=True)], **COMMON
        )


class Recorder(keras.callbacks.Callback):
    """`seen` has a number for each hook, and all that came with it."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def note(self, hook, number, logs):
        self.seen.append([hook, number, dict(logs or {})])

    def on_train_begin(self, logs=None):
        self.note(0, 0, self.params)

    def on_epoch_begin(self, epoch, logs=None):
        self.note(1, epoch, logs)

    def on_train_batch_begin(self, batch, logs=None):
        self.note(2, batch, logs)

    def on_train_batch_end(self, batch, logs=None):
        self.note(3, batch, logs)

    def on_test_begin(self, logs=None):
        self.note(4, 0, logs)

    def on_test_end(self, logs=None):
        self.note(5, 0, logs)

    def on_epoch_end(self, epoch, logs=None):
        self.note(6, epoch, logs | {"kernel": self.model.get_weights()[0]})

    def on_train_end(self, logs=None):
        self.note(7, 0, logs)

    def on_predict_batch_end(self, batch, logs=None):
        self.note(8, batch, logs)


def test_python_callbacks_get_every_hook(compare, tmp_path):
    def make(side):
        return [Recorder(), ReduceLROnPlateau(), CSVLogger(tmp_path / side), Recorder()]

    compare(make, epochs=3, initial_epoch=1)
    ours, theirs = (
        np.genfromtxt(tmp_path / s, delimiter=",", names=True) for s in ("ours", "theirs")
    )
    assert ours.dtype.names == theirs.dtype.names
    assert_close(ours.tolist(), theirs.tolist())


def test_evaluate_and_predict_call_their_hooks(client, compiled):
    ours, theirs = Recorder(), Recorder()
    client.evaluate(compiled, *HELD_OUT, callbacks=[ours], verbose=0)
    client.predict(compiled, HELD_OUT[0], callbacks=[ours], verbose=0)
    compiled.evaluate(*HELD_OUT, callbacks=[theirs], verbose=0)
    compiled.predict(HELD_OUT[0], callbacks=[theirs], verbose=0)
    assert_all_close(ours.seen, theirs.seen, "hook")


class Acting(keras.callbacks.Callback):
    """Calls `act` with the model and the hook's arguments."""

    def __init__(self, hook, act):
        super().__init__()
        setattr(self, hook, lambda *arguments, **_: act(self.model, *arguments))


def stop_at(place):
    def act(model, number, logs=None):
        model.stop_training = number == place

    return act


def set_rate(model, number, logs=None):
    model.optimizer.learning_rate = 0.01 * (number + 1)


@pytest.mark.parametrize("hook", ["on_epoch_begin", "on_batch_end", "on_epoch_end"])
@pytest.mark.parametrize("act", [stop_at(1), set_rate], ids=["stop", "rate"])
def test_python_callbacks_steer_the_job(compare, hook, act):
    compare(lambda _: [Acting(hook, act)], epochs=3)


def test_the_server_monitors_what_python_logs(compare):
    def score(epoch, logs):
        logs["score"] = [1, 3, 2, 2, 9][epoch]

    def make(_):
        stopping = EarlyStopping("score", mode="max", patience=2, restore_best_weights=True)
        return [LambdaCallback(on_epoch_end=score), stopping]

    assert compare(make).history["score"] == [1, 3, 2, 2]


def test_a_subclass_runs_in_python(compare):
    class Stopping(EarlyStopping):
        pass

    assert calls_of(compare(lambda _: [Stopping(patience=1, restore_best_weights=True)]))


def shift_weights(model, *_):
    model.set_weights([weight + 1 for weight in model.get_weights()])


@pytest.mark.parametrize(
    ("hook", "act", "message"),
    [
        ("on_train_begin", shift_weights, "the model's weights"),
        ("on_batch_end", shift_weights, "the model's weights"),
        ("on_test_begin", shift_weights, "the model's weights"),
        ("on_epoch_end", shift_weights, "the model's weights"),
        ("on_epoch_end", lambda model, *_: setattr(model, "trainable", False), "what is trainable"),
        (
            "on_epoch_end",
            lambda model, *_: setattr(model.optimizer, "momentum", 0.9),
            "the optimizer",
        ),
    ],
)
def test_other_changes_are_errors(client, hook, act, message):
    job = client.submit(make_model(), X, Y, callbacks=[Acting(hook, act)], **COMMON)
    with pytest.raises(fitd.Error, match=f"a callback changed {message}"):
        job.wait()
    assert list(job.events())[-1].state == "cancelled"


def test_resetting_a_state_is_an_error(client):
    layer = keras.layers.SimpleRNN(1, stateful=True)
    model = keras.Sequential([keras.Input((3, 1), batch_size=4), layer])
    model.compile("sgd", "mse")
    layer.states[0].assign(np.ones((4, 1)))
    reset = LambdaCallback(on_epoch_end=lambda *_: layer.reset_state())
    with pytest.raises(fitd.Error, match="reset_states=True"):
        client.fit(model, X[..., None], Y, 4, callbacks=[reset], verbose=0)
    assert (layer.states[0].numpy() == 1).all()


def test_a_scheduled_optimizer_has_no_rate_to_set(client):
    model = make_model(keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 9)))
    with pytest.raises(fitd.Error, match="the optimizer has a schedule"):
        client.fit(model, X, Y, callbacks=[ReduceLROnPlateau()], **COMMON)
    rates = []
    watch = Acting("on_epoch_end", lambda m, *_: rates.append(float(m.optimizer.learning_rate)))
    client.fit(model, X, Y, callbacks=[watch], **COMMON | {"epochs": 3})
    assert_close(rates, [0.075, 0.025, 0])


def test_a_late_answer_is_an_error(client):
    model, recorder = make_model(), Recorder()
    job = client.submit(model, X, Y, callbacks=[recorder], callback_timeout=0.01, **COMMON)
    while job.state in ("queued", "running"):
        time.sleep(0.02)
    with pytest.raises(fitd.Error, match="went on without the Python callbacks in epoch 1"):
        job.wait()
    assert len(job.wait().epoch) == 10


@pytest.mark.parametrize("count", [4, None])
def test_a_loop_over_events_runs_the_callbacks(client, count):
    epochs, ends = [], []
    callback = LambdaCallback(
        on_epoch_end=lambda epoch, _: epochs.append(epoch), on_train_end=ends.append
    )
    job = client.submit(make_model(), X, Y, callbacks=[callback], callback_timeout=20, **COMMON)
    seen = (event.epoch for event in job.events(after=1) if event.kind == "epoch")
    assert list(islice(seen, count)) == epochs
    assert job.wait().epoch == epochs == list(range(10))
    assert len(ends) == 1


def test_a_model_that_is_no_keras_object(client, capsys):
    callbacks = [
        Acting("on_epoch_begin", set_rate),
        ReduceLROnPlateau(),
        EarlyStopping(verbose=1),
        "TerminateOnNaN",
    ]
    history = client.fit(make_model().to_json(), X, Y, callbacks=callbacks, **COMMON)
    assert_close(history.history["learning_rate"], 0.01 * (np.array(history.epoch) + 1))
    assert capsys.readouterr().out == f"EarlyStopping: stopping after epoch {len(history.epoch)}\n"


def test_averages_come_before_the_best_weights(client):
    ours, theirs = (make_model(keras.optimizers.SGD(0.02, use_ema=True)) for _ in range(2))
    client.fit(ours, X, Y, callbacks=[EarlyStopping(restore_best_weights=True)], **COMMON)
    theirs.fit(X, Y, callbacks=[EarlyStopping(restore_best_weights=True)], **COMMON)
    assert_same_state(ours, theirs)
