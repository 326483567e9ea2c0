"""Real models: the memory of four workers, and the time until a worker has its model."""

import ctypes
import functools
import gc
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
import transformers

import tensorbus
import tensorbus.torch
from reports import at_least, at_most, medians_of, print_head
from support import MIB, Child, command_line, memory_of

GPT2 = "openai-community/gpt2"
RESNET = "microsoft/resnet-50"
WORKERS = 4


@functools.cache
def folder_of(model: str) -> str:
    return huggingface_hub.snapshot_download(model, allow_patterns=["config.json", "model.safetensors"])


def work(pipe: Connection, model: str, folder: str, dtype: torch.dtype, on_bus: bool) -> None:
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    auto: Any = (
        transformers.AutoModelForCausalLM if model == GPT2 else transformers.AutoModelForImageClassification
    )
    inputs = torch.arange(64)[None] if model == GPT2 else torch.rand(1, 3, 224, 224, dtype=dtype)
    build = functools.partial(auto.from_pretrained, folder, dtype=dtype)
    module = tensorbus.torch.shared_module(model, build, tag=str(dtype)) if on_bus else build()
    with torch.inference_mode():
        logits = module(inputs).logits[0].float().numpy().tobytes()
    pipe.send((logits, sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))))
    del logits
    for drops_weights in False, True:
        pipe.recv()
        if drops_weights:
            module.to("meta")
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        pipe.send(None)
    pipe.recv()


def run_workers(model: str, dtype: torch.dtype, on_bus: bool) -> tuple[set[bytes], float, int]:
    """Their outputs, how many copies of the weights their summed PSS loses with them, and that PSS."""
    spawn = multiprocessing.get_context("spawn")
    pipes = [spawn.Pipe() for _ in range(WORKERS)]
    workers = [
        spawn.Process(target=work, args=(end, model, folder_of(model), dtype, on_bus)) for _, end in pipes
    ]
    for worker, (_, end) in zip(workers, pipes, strict=True):
        worker.start()
        end.close()
    outputs, sizes = zip(*(pipe.recv() for pipe, _ in pipes), strict=True)

    def summed_pss() -> int:
        return sum(memory_of(worker.pid, "Pss") for worker in workers)

    readings = [summed_pss()]
    for _ in range(2):
        for pipe, _ in pipes:
            pipe.send(None)
            pipe.recv()
        readings.append(summed_pss())
    for worker, (pipe, _) in zip(workers, pipes, strict=True):
        pipe.send(None)
        worker.join()
    whole, with_weights, without = readings
    return set(outputs), (with_weights - without) / sizes[0], whole


def print_memory() -> None:
    print_head(
        "Four workers", "Copies, shared_module", "Copies, from_pretrained", "Whole PSS of each way", "Outputs"
    )
    for model in GPT2, RESNET:
        for dtype in torch.float32, torch.bfloat16:
            outputs, copies, whole = run_workers(model, dtype, True)
            their_outputs, their_copies, their_whole = run_workers(model, dtype, False)
            print(
                f"| {model}, {str(dtype).removeprefix('torch.')} | {at_most(copies, 1.05)} "
                f"| {their_copies:.2f} | {whole / MIB:.0f} and {their_whole / MIB:.0f} MiB "
                f"| {'bit-equal' if len(outputs | their_outputs) == 1 else 'DIFFERENT'} |",
                flush=True,
            )


def time_to_touch(load: Callable[[], dict[str, torch.Tensor]], sums: set[int]) -> list[float]:
    """In a new process, so that nothing is mapped yet."""

    def timed() -> tuple[float, int]:
        start = time.perf_counter()
        tensors = load()
        total = sum(
            int(t.view(-1).view(torch.uint8)[:: os.sysconf("SC_PAGESIZE")].sum()) for t in tensors.values()
        )
        return time.perf_counter() - start, total

    seconds, total = Child(timed).result()
    sums.add(total)
    return [seconds]


def print_attach() -> None:
    print_head("From a name to every page touched", "connect and get", "load_file", "Times faster")
    for model in GPT2, RESNET:
        file = f"{folder_of(model)}/model.safetensors"
        command_line("load", model, file)
        loads = {
            "bus": lambda model=model: tensorbus.connect().get(model, framework="torch"),
            "file": functools.partial(safetensors.torch.load_file, file),
        }
        sums: set[int] = set()
        times = medians_of(
            {name: functools.partial(time_to_touch, load, sums) for name, load in loads.items()}, 21
        )
        assert len(sums) == 1
        verdict = at_least(times["file"] / times["bus"], 3)
        print(
            f"| {model} | {times['bus'] * 1e3:.1f} ms | {times['file'] * 1e3:.1f} ms | {verdict} |",
            flush=True,
        )


def time_until_ready(get: Callable[[], torch.nn.Module], outputs: set[bytes]) -> list[float]:
    """In a new process. The model must then give the same output, however it came."""

    def timed() -> tuple[float, bytes]:
        start = time.perf_counter()
        module = get()
        seconds = time.perf_counter() - start
        with torch.inference_mode():
            return seconds, module(torch.arange(2)[None]).logits.float().numpy().tobytes()

    seconds, output = Child(timed).result()
    outputs.add(output)
    return [seconds]


def print_ready() -> None:
    transformers.logging.disable_progress_bar()
    build = functools.partial(
        transformers.GPT2LMHeadModel.from_pretrained, folder_of(GPT2), dtype=torch.bfloat16
    )
    outputs: set[bytes] = set()
    with tempfile.TemporaryDirectory() as cache, tensorbus.connect() as bus:
        shared = functools.partial(tensorbus.torch.shared_module, GPT2, build, tag="bfloat16", cache=cache)

        def from_cache() -> list[float]:
            bus.delete(GPT2)
            return time_until_ready(shared, outputs)

        # This also does the imports that the first model of a process needs.
        shared()
        turns = {
            "from_pretrained": functools.partial(time_until_ready, build, outputs),
            "The bus": functools.partial(time_until_ready, shared, outputs),
            "The cache folder": from_cache,
        }
        times = medians_of(turns, 11)
    assert len(outputs) == 1
    print_head("GPT-2 in bfloat16, ready in a new worker", "Time", "Times sooner")
    for source, target in ("from_pretrained", 1), ("The bus", 10), ("The cache folder", 2):
        verdict = at_least(times["from_pretrained"] / times[source], target) if target > 1 else ""
        print(f"| {source} | {times[source] * 1e3:.1f} ms | {verdict} |", flush=True)
