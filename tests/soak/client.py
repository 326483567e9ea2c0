"""Usage: client.py BOARD SLOT SEED. As client.cpp, it uses every route until it is killed."""

import collections
import contextlib
import os
import random
import signal
import sys
import time
import traceback

import numpy as np

import tensorbus

CLIENTS = 32
FAULTS, RESTING, STEPS, LAST_PUT, LAST_SENT = 0, 1, 2, 2 + CLIENTS, 2 + 2 * CLIENTS
TASKS_DONE = 4 + 4 * CLIENTS

board = np.memmap(sys.argv[1], np.int64, "r+")
slot, seed = map(int, sys.argv[2:])
dice = random.Random(seed)
held = collections.deque()


def make(first):
    whole = bus.empty((2 << dice.randrange(12),), "int64").numpy()
    whole[:] = np.arange(first, first + len(whole))
    return {"first": first, "whole": whole, "tail": whole[1:]}


def any_value():
    return dice.choice(held) if held and dice.random() < 0.5 else make(dice.randrange(1 << 32))


def check_whole(value):
    whole, tail = np.asarray(value["whole"]), np.asarray(value["tail"])
    assert tail.ctypes.data == whole.ctypes.data + 8, "views no longer alias"
    assert (whole == np.arange(value["first"], value["first"] + len(whole))).all(), "a byte is wrong"


def hold(value):
    check_whole(value)
    held.append(value)
    if len(held) > 8:
        check_whole(held.popleft())


def put_own():
    first = int(board[LAST_PUT + slot]) + 1
    bus.put(str(slot), make(first), readonly=dice.random() < 0.25)
    board[LAST_PUT + slot] = first


def get_other():
    other = dice.randrange(CLIENTS)
    if least := int(board[LAST_PUT + other]):
        hold(bus.get(str(other)))
        assert held[-1]["first"] >= least, "a name has gone back"


def add_to_ledger():
    number = int(board[LAST_SENT + slot]) + 1
    ledger.send([slot, make(number)], timeout=0)
    board[LAST_SENT + slot] = number


def call():
    first = dice.randrange(1 << 32)
    with contextlib.suppress(tensorbus.WorkerLost):
        for number, part in enumerate(service.stream(make(first), timeout=0.05), first + 1):
            check_whole(part)
            assert part["first"] == number, "an answer is another call's, or out of turn"


def serve():
    for request in server.recv_many(2, timeout=0, window=0.002):
        check_whole(request.value)
        request.reply(make(request.value["first"] + 1))


def work_on_a_task():
    with tasks.lease(timeout=0, attempts=1 << 32) as task:
        check_whole(task.value)
        board[TASKS_DONE + task.value["first"]] += 1
        assert board[TASKS_DONE + task.value["first"]] <= task.attempt, "a task that was done has come back"


def fork_a_checker():
    if dice.random() < 0.05 and os.fork() == 0:
        reporting_faults(check_and_send)


def check_and_send():
    for value in held:
        check_whole(value)
        bus.publish("news", value, copy=False)


ACTIONS = [
    put_own,
    get_other,
    add_to_ledger,
    fork_a_checker,
    call,
    serve,
    work_on_a_task,
    lambda: hold(bus.get_or_create("made", any_value, tag=str(dice.randrange(2)), timeout=0.05)),
    lambda: jobs.send(any_value(), timeout=0, copy=False),
    lambda: hold(jobs.recv(timeout=0)),
    lambda: bus.publish("news", any_value(), copy=False),
    lambda: hold(news.recv(timeout=0)),
    lambda: hold(bus.redeem(bus.ticket(any_value(), linger=0))),
]


def run():
    while True:
        if not board[RESTING]:
            with contextlib.suppress(tensorbus.Timeout):
                dice.choice(ACTIONS)()
        board[STEPS + slot] += 1
        time.sleep(dice.random() / 50)


def reporting_faults(work):
    try:
        work()
    except Exception:
        traceback.print_exc()
        board[FAULTS] = 1
    os._exit(0)


signal.signal(signal.SIGCHLD, signal.SIG_IGN)
bus = tensorbus.connect()
ledger, tasks, server, service = (
    bus.channel("ledger"),
    bus.channel("tasks"),
    bus.serve("next"),
    bus.service("next"),
)
jobs, news = bus.channel("jobs", 16), bus.subscribe("news", overflow="drop_oldest")
reporting_faults(run)
