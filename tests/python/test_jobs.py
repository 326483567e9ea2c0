"""Leases and owned channels. The process tests have what does not depend on the language."""

import pickle

import numpy as np
import pytest
import torch

import tensorbus
from support import PATIENCE, Child, becomes_empty, members_of, run, run_python, start_python


def test_a_job_whose_block_raises_comes_first_again_and_at_last_moves(bus, broker):
    jobs, seen = bus.channel("jobs", framework="numpy"), []
    jobs.send(torch.zeros(1)), jobs.send(torch.ones(1))
    for _ in range(2):
        with pytest.raises(ZeroDivisionError), jobs.lease(0, attempts=2) as job:  # noqa: PT012
            seen.append((job.attempt, job.value.tolist(), type(job.value)))
            raise ZeroDivisionError
    with run(jobs.alease()) as job:
        seen.append((job.attempt, job.value.tolist(), type(job.value)))
    assert seen == [(1, [0], np.ndarray), (2, [0], np.ndarray), (1, [1], np.ndarray)]
    assert 'has moved to channel "jobs.failed"' in broker.process.stderr.readline()
    assert (bus.channel("jobs.failed").recv(0).tolist(), jobs.depth()) == ([0], 0)
    del job
    assert becomes_empty(bus)


def test_a_job_that_cannot_be_converted_uses_up_its_attempts(bus):
    jobs = bus.channel("jobs", framework="numpy")
    jobs.send(torch.ones(1, dtype=torch.complex64).conj())
    with pytest.raises(tensorbus.InvalidArgument, match="conjugate"):
        jobs.lease(0, attempts=1)
    assert (jobs.depth(), bus.channel("jobs.failed").depth()) == (0, 1)


ENDINGS = {
    "with bus.channel('frames', owned=True) as frames: frames.send(1)": None,
    "with bus: (frames := bus.channel('frames', owned=True)).send(1)": None,
    "(frames := bus.channel('frames', owned=True)).send(1); frames.finish()": None,
    "with bus.channel('frames', owned=True) as frames: frames.send(1); 1 / 0": tensorbus.OwnerGone,
    "with bus: (frames := bus.channel('frames', owned=True)).send(1); 1 / 0": tensorbus.OwnerGone,
    "(frames := bus.channel('frames', owned=True)).send(1); 1 / 0": tensorbus.OwnerGone,
    "bus.channel('frames', owned=True).send(1)": tensorbus.OwnerGone,
}


@pytest.mark.parametrize("program", ENDINGS)
def test_only_an_owner_that_closes_cleanly_finishes_its_channel(bus, program):
    frames = bus.channel("frames")
    start_python(f"import tensorbus; bus = tensorbus.connect()\n{program}").communicate()
    received = iter(frames)
    assert next(received) == 1
    with pytest.raises(ENDINGS[program] or StopIteration):
        next(received)


def test_an_unpickled_handle_does_not_own_and_finds_what_is_left(bus):
    owner = bus.channel("frames", owned=True, framework="tensorbus")
    pickled = pickle.dumps(owner)
    Child(lambda: pickle.loads(pickled).close()).result()
    keeper = pickle.loads(pickled)
    owner.send(np.ones(1))
    owner.close()
    assert [type(frame) for frame in pickle.loads(pickled)] == [tensorbus.Tensor]
    assert list(keeper) == []


def test_a_client_is_called_by_its_script_unless_it_has_a_label(bus, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import support, tensorbus\nc = tensorbus.connect().channel('c')\n"
        "print(support.members_of('c')[0]['label'])"
    )
    assert (
        run_python("import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0])", script) == "train.py\n"
    )
    owner = tensorbus.connect(label="camera 1").channel("frames", owned=True)
    assert Child(lambda: [member["label"] for member in members_of("frames")]).result() == ["camera 1"] * 2
    with pytest.raises(tensorbus.Unavailable, match=r'owned by pid .* "camera 1"'):
        bus.channel("frames", owned=True)
    owner.send(0, PATIENCE)


def test_a_subscription_keeps_its_framework(bus):
    news = bus.subscribe("news", overflow="block", framework="torch")
    bus.publish("news", np.ones(2))
    assert (news.depth(), type(news.recv())) == (1, torch.Tensor)
