import os
import signal

import pytest
import torch
from torch.utils.data import DataLoader

import tensorbus
import tensorbus.torch
from gpu_support import DRIVER, FORKSERVER, IS_STAND_IN, has_started_cuda, queue_delay
from support import PATIENCE, eventually, on_bus

pytestmark = pytest.mark.usefixtures("installed")


def relay(inbox, outbox):
    while (tensor := inbox.get()) is not None:
        outbox.put(tensor[1:])
        del tensor


def negate(inbox, outbox):
    while (tensor := inbox.get()) is not None:
        tensor.copy_(-tensor.cpu())
        outbox.put(tensor)
        del tensor


def answer_with_last_elements(inbox, outbox):
    while True:
        outbox.put(inbox.get()[-1].item())


def start(*stages):
    """A pipeline of processes. Returns its queues."""
    queues = [FORKSERVER.Queue() for _ in range(len(stages) + 1)]
    for stage, inbox, outbox in zip(stages, queues, queues[1:], strict=False):
        FORKSERVER.Process(target=stage, args=(inbox, outbox)).start()
    return queues


@pytest.mark.usefixtures("no_collector")
def test_a_queue_lends_a_tensor_that_is_passed_on_comes_back_and_is_freed_with_no_collection():
    first, _, last = start(relay, negate)
    before = torch.cuda.memory_allocated()
    tensor = torch.arange(4).cuda()
    address = tensor.data_ptr()
    first.put(tensor)
    tail = last.get(timeout=PATIENCE)
    assert tail.untyped_storage() is tensor.untyped_storage()
    assert (tensor.data_ptr(), tensor.tolist()) == (address, [0, -1, -2, -3])
    del tensor, tail
    assert eventually(lambda: torch.cuda.memory_allocated() == before)


def test_a_queues_feeder_thread_waits_for_the_senders_stream_at_each_send():
    rounds, answers = start(answer_with_last_elements)
    sources = torch.arange(100).repeat_interleave(1000).reshape(100, 1000).cuda()
    buffer = tensorbus.torch.share_(torch.full((1000,), -1).cuda())
    with torch.cuda.stream(torch.cuda.Stream()):
        for number, source in enumerate(sources):
            queue_delay(1000)
            rounds.put(buffer.copy_(source))
            assert answers.get(timeout=PATIENCE) == number


def hold(inbox, outbox):
    tensor = inbox.get()
    outbox.put((os.getpid(), tensor.tolist()))
    signal.pause()


def test_a_killed_receiver_keeps_no_lent_memory():
    inbox, outbox = start(hold)
    before = torch.cuda.memory_allocated()
    inbox.put(torch.arange(4).cuda())
    holder, values = outbox.get(timeout=PATIENCE)
    assert values == [0, 1, 2, 3]
    assert torch.cuda.memory_allocated() > before
    os.kill(holder, signal.SIGKILL)
    assert eventually(lambda: torch.cuda.memory_allocated() == before)


class Numbered(torch.utils.data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return torch.full((3, 32, 32), float(index)), has_started_cuda()


@pytest.mark.parametrize("pin", [False, True])
def test_pinned_batches_are_the_workers_own_memory_and_workers_never_start_cuda(bus, pin):
    tensorbus.torch.install(bus, pin=pin)
    loader = DataLoader(Numbered(), 4, num_workers=2, pin_memory=True, multiprocessing_context=FORKSERVER)
    uploaded = torch.empty(100, 4, 3, 32, 32, device="cuda")
    pins_before = IS_STAND_IN and DRIVER.stand_in_pins()
    for target, (images, started) in zip(uploaded, loader, strict=True):
        assert (images.is_pinned(), on_bus(images), started.any()) == (True, pin, False)
        queue_delay(100)
        target.copy_(images, non_blocking=True)
    assert torch.equal(uploaded.cpu().reshape(400, -1), torch.arange(400.0)[:, None].expand(400, 3072))
    if IS_STAND_IN and pin:
        assert DRIVER.stand_in_pins() - pins_before < 50


def receive_a_host_tensor(inbox, outbox):
    outbox.put((on_bus(inbox.get()), has_started_cuda()))


def test_pinning_starts_cuda_in_no_process(bus):
    tensorbus.torch.install(bus, pin=True)
    inbox, outbox = start(receive_a_host_tensor)
    inbox.put(bus.zeros(1 << 16).torch())
    assert outbox.get(timeout=PATIENCE) == (True, False)
