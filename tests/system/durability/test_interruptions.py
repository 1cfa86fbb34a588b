"""Pauses, cancels, turns, stops and crashes that meet each other."""

import random

import numpy as np
import pytest

import wire
from resuming import (
    ALWAYS,
    checkpoints,
    dense,
    every_kind_of_state,
    follow,
    follow_to_epoch,
    resumes,
    story,
    with_frozen_layers,
)


@pytest.mark.parametrize("make", [every_kind_of_state, with_frozen_layers])
def test_a_cancel_gives_the_same_weights_after_a_pause_and_a_stop(start_server, make):
    server = start_server()

    def cancel_at_a_call(*before):
        job_id = wire.submit(server, **make()).id
        follow_to_epoch(server, job_id, 1)
        if before:
            server.client.job(job_id).pause()
        for step in before:
            step()
        return wire.cancel(server, job_id).result_model_id

    expected = cancel_at_a_call()
    assert expected
    assert cancel_at_a_call(server.restart, server.kill, server.start) == expected


def test_a_job_that_is_paused_at_a_call_is_put_away(start_server):
    server = start_server("--checkpoint-interval", 9999)
    expected = story(follow(server, wire.submit(server, **every_kind_of_state()).id))
    job = server.client.job(wire.submit(server, **every_kind_of_state()).id)
    call = follow_to_epoch(server, job.id, 2)
    job.pause()
    assert len(checkpoints(server)) == 1
    assert server.client.status().memory_used_bytes == 0
    job.resume()
    events = follow(server, job.id, after=call.sequence - 1)
    assert resumes(events) == ["resuming in epoch 3, after 0 of its 6 batches"]
    assert story(list(wire.watch(server, job.id))) == expected


def test_a_pause_does_not_hide_a_bad_label(start_server):
    """The label is in the first batch, and the epoch is one long execution."""
    server = start_server()
    x, y = wire.blobs(400_000)
    y[0] = 7
    execution = {"steps_per_execution": len(x), "threads": 1}
    fields = {"batch_size": 1, "shuffle": False, "execution": execution}
    job_id = wire.submit(server, data=wire.inline(x, y.astype(np.uint8)), **fields).id
    spent = server.client.status().metrics["process_cpu_seconds_total"]
    wire.eventually(
        lambda: (
            server.client.status().metrics["process_cpu_seconds_total"] > spent + 0.1
            or wire.get_job(server, job_id).HasField("end_time")
        )
    )
    server.client.job(job_id).pause()
    server.client.job(job_id).resume()
    assert "row 0: " in wire.wait(server, job_id).error.message


@pytest.mark.parametrize("crashes", [1, 2])
def test_a_fit_that_crashes_fail_keeps_the_weights_of_its_checkpoint(start_server, crashes):
    server = start_server("--max-crashes", crashes, *ALWAYS)

    def stand_in_the_second_epoch():
        job_id = wire.submit(server, **every_kind_of_state()).id
        follow_to_epoch(server, job_id, 1)
        return job_id

    expected = wire.cancel(server, stand_in_the_second_epoch()).result_model_id
    job_id = stand_in_the_second_epoch()
    for count in range(crashes):
        wire.watch_until(server, job_id, "state", 2 * count + 2)
        server.kill()
        server.start()
    ended = wire.wait(server, job_id)
    assert ended.error.code == wire.Code.ABORTED.value[0]
    assert ended.result_model_id == expected


def test_a_fit_that_no_longer_fits_after_a_restart_keeps_its_weights(start_server):
    server = start_server()
    job = wire.submit(server, model=dense(50_000), epochs=2, callbacks=["ClientCallback"])
    follow_to_epoch(server, job.id, 1)
    server.flags += ["--memory-limit", "1M"]
    ended = wire.wait(server.restart(), job.id)
    assert ended.error.code == wire.Code.RESOURCE_EXHAUSTED.value[0]
    assert wire.download(server, ended.result_model_id)


@pytest.mark.full
@pytest.mark.parametrize("make", [every_kind_of_state, with_frozen_layers])
@pytest.mark.parametrize("flags", [(), ALWAYS])
def test_pauses_turns_and_restarts_change_nothing_that_callbacks_see(start_server, make, flags):
    server = start_server("--workers", 1, "--max-crashes", 1000, *flags)
    expected = story(follow(server, wire.submit(server, **make()).id))
    wire.submit_endless(server)
    job_id = wire.submit(server, **make()).id
    chance = random.Random(0)

    def interrupt(_):
        if chance.random() < 0.5:
            return
        server.client.job(job_id).pause()
        if chance.random() < 0.2:
            chance.choice([server.kill, server.stop])()
            server.start()
        server.client.job(job_id).resume()

    assert story(follow(server, job_id, interrupt)) == expected
