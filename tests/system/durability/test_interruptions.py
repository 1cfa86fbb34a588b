"""Pauses, cancels, turns, stops and crashes that meet each other."""

import random

import pytest

import wire
from resuming import (
    ALWAYS,
    dense,
    every_kind_of_state,
    follow,
    follow_to_epoch,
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
