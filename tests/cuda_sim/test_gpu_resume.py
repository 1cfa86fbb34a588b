"""Checkpoints on the simulated GPU."""

import pytest

import wire
from resuming import ALWAYS, every_kind_of_state, follow, lines, resumes, story, with_frozen_layers


def start(start_server, cuda_sim, *flags, **env):
    return start_server("--device", "cuda", "--cuda-module", cuda_sim, *flags, env=env)


def restarting(server, end, *places):
    def interrupt(call):
        if (call.progress.epoch, call.progress.batch) in places:
            getattr(server, end)()
            server.start()

    return interrupt


@pytest.mark.parametrize(("end", "flags"), [("stop", ()), ("kill", ALWAYS)])
def test_a_resume_changes_no_bit(start_server, cuda_sim, end, flags):
    server = start(start_server, cuda_sim, *flags)
    expected = story(follow(server, wire.submit(server, **every_kind_of_state()).id))
    job = wire.submit(server, **every_kind_of_state())
    events = follow(server, job.id, restarting(server, end, (1, 1), (2, 3)))
    assert len(resumes(events)) == 2
    assert story(events) == expected


def test_streaming_data_goes_on_in_the_middle_of_its_ring(start_server, cuda_sim):
    server = start(start_server, cuda_sim, CUDA_SIM_MEMORY="250000")
    expected = story(follow(server, wire.submit(server, **with_frozen_layers()).id))
    job = wire.submit(server, **with_frozen_layers())
    events = follow(server, job.id, restarting(server, "stop", (0, 6), (1, 20)))
    assert any("streams" in line for line in lines(events))
    assert len(resumes(events)) == 2
    assert story(events) == expected


def test_a_job_moves_from_a_gpu_to_the_cpu(start_server, cuda_sim):
    server = start(start_server, cuda_sim)
    expected = follow(server, wire.submit(server, **every_kind_of_state()).id)
    server.flags = ["--device", "cpu"]
    job = wire.submit(server, **every_kind_of_state())
    events = follow(server, job.id, restarting(server, "stop", (2, 3)))
    assert wire.final(events).device == "cpu"
    assert sum("last bits may differ" in line for line in lines(events)) == 1
    for ours, theirs in zip(wire.history(events), wire.history(expected), strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-2)
