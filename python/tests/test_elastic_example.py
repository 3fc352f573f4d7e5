"""examples/pytorch/elastic_ddp.py, with ranks killed all over it."""

import argparse
import multiprocessing
import multiprocessing.connection
import os
import random
import re
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import threading
from itertools import count
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import weft_torch

EXAMPLE = str(Path(__file__).resolve().parents[2] / "examples/pytorch/elastic_ddp.py")
FORK = multiprocessing.get_context("fork")  # saves importing torch in every replacement
LIMIT = 60


def test_under_weft_run_with_rank_0_killed(tmp_path):
    if not shutil.which("weft"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("install the wheel first")
    command = ["weft", "run", "-n", "2", "--restarts", "1", sys.executable, "-u", EXAMPLE]
    done = subprocess.run(
        [*command, "--kill-rank", "0"], cwd=tmp_path, text=True, capture_output=True, timeout=LIMIT
    )
    assert done.returncode == 0, done.stdout + done.stderr
    # Rank 1 had finished step 99, or was finishing it.
    assert re.findall(r"with (\d) ranks from step (\d+)", done.stdout) in (
        [("2", "0"), ("2", step)] for step in ("99", "100")
    )
    ends = re.findall(r"\[(\d)\] member (\d) ends with weights (\w+)", done.stdout)
    # A restarted survivor would be a new member.
    assert sorted(end[:2] for end in ends) == [("0", "2"), ("1", "1")]
    assert len({end[2] for end in ends}) == 1
    assert not list(tmp_path.iterdir()), "it wrote a checkpoint"


def job(fates, steps, wait=LIMIT, replace=True):
    """Runs the example, and returns the final weights by member, and the number of deaths.

    fates lists for each rank what its process and then its replacements do first.
    """
    options = argparse.Namespace(steps=steps, wait=wait, kill_rank=None, kill_step=None)
    reserved = socket.socket()
    reserved.bind(("127.0.0.1", 0))
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    env = {"WORLD_SIZE": str(len(fates)), "WEFT_TOKEN": os.urandom(32).hex()}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserved.getsockname()[1])}
    running, weights, deaths = {}, {}, 0

    def process(rank, replacement, fate, pipe):
        os.environ.update(env, RANK=str(rank), WEFT_REPLACEMENT=str(replacement))
        main = runpy.run_path(EXAMPLE)["main"]
        join = weft_torch.join
        weft_torch.join = lambda: (join(), fate and fate())
        model = main(options).model
        final = torch.nn.utils.parameters_to_vector(model.parameters())
        pipe.send((weft_torch.member_id(), final.tolist()))
        dist.destroy_process_group()

    def start(rank, replacement):
        reader, writer = FORK.Pipe(duplex=False)
        fate = fates[rank].pop(0) if fates[rank] else None
        child = FORK.Process(target=process, args=(rank, replacement, fate, writer))
        child.start()
        writer.close()
        running[child.sentinel] = child, rank, reader

    try:
        for rank in range(len(fates)):
            start(rank, 0)
        while running:
            ended = multiprocessing.connection.wait(running, LIMIT)
            assert ended, "the job hangs"
            child, rank, reader = running.pop(ended[0])
            child.join()
            assert child.exitcode in (0, -signal.SIGKILL)
            if child.exitcode == 0:
                weights.update([reader.recv()])
            else:
                deaths += 1
                if replace:
                    start(rank, 1)
    finally:
        reserved.close()
        for child, _, _ in running.values():
            child.kill()
            child.join()
    return weights, deaths


def check(weights, steps):
    """The replicas are identical, and no step was lost, repeated or only partly summed."""
    first, *others = weights.values()
    assert all(other == first for other in others)
    undisturbed, _ = job([[]], steps)
    assert first == pytest.approx(undisturbed[0], abs=1e-5)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def at_line(wanted):
    """Dies at the first line of the example for which wanted(frame) holds."""

    def trace(frame, event, _):
        if frame.f_code.co_filename != EXAMPLE:
            return None
        if event == "line" and wanted(frame):
            die()
        return trace

    return lambda: sys.settrace(trace)


def after_lines(n, reached):
    def wanted(frame):
        reached[frame.f_lineno] = True
        return next(lines) == n

    lines = count()
    return at_line(wanted)


def line_of(text):
    lines = Path(EXAMPLE).read_text().splitlines()
    [number] = [i + 1 for i, line in enumerate(lines) if text in line]
    return number


def at_text(text):
    number = line_of(text)
    return at_line(lambda frame: frame.f_lineno == number)


def in_backward():
    def after_forward(module, _, output):
        if isinstance(module, torch.nn.Tanh):
            output.register_hook(die)

    torch.nn.modules.module.register_module_forward_hook(after_forward)


def after(seconds):
    """Dies wherever it then is, inside a call too, and after some ten steps at the latest."""
    lines = count()
    return lambda: (threading.Timer(seconds, die).start(), at_line(lambda _: next(lines) > 140)())


def test_a_kill_at_every_line():
    """Each replacement gets one line further than the last, until one has made a whole step."""
    reached = FORK.RawArray("b", 1000)
    fates = [after_lines(n, reached) for n in range(35)] + [in_backward]
    weights, deaths = job([fates, [], []], steps=10)
    assert deaths == 36
    assert reached[line_of("state.step += 1")], "too few lines for a whole step"
    assert weights.keys() == {1, 2, 38}
    check(weights, 10)


@pytest.mark.parametrize(
    "text", ["dist.broadcast_object_list", "weft_torch.grow(", "copy = State()"]
)
def test_the_oldest_member_dies_while_a_newcomer_comes_in(text):
    def once_another_has_died():
        shrink = weft_torch.shrink
        weft_torch.shrink = lambda: (shrink(), at_text(text)())

    in_step_5 = at_line(
        lambda frame: "loss" in frame.f_locals and frame.f_locals["state"].step == 5
    )
    weights, deaths = job([[once_another_has_died], [], [in_step_5]], steps=10)
    assert deaths == 2
    assert len(weights) == 3 and 1 in weights
    check(weights, 10)


@pytest.mark.parametrize("behind", [0, 1])
def test_survivors_a_step_apart(behind):
    def miss_a_step():
        """As if the first allreduce had failed here alone, which takes luck with a real kill."""
        backward = torch.Tensor.backward

        def fail(loss):
            torch.Tensor.backward = backward
            backward(loss)
            dist.recv(torch.zeros(1), src=2)

        torch.Tensor.backward = fail

    fates = [[], [], [at_text("state.step += 1")]]
    fates[behind].append(miss_a_step)
    weights, _ = job(fates, steps=10)
    assert weights.keys() == {0, 1, 3}
    check(weights, 10)


def test_kills_at_random_times():
    """Two ranks die over and over, so that deaths also fall in the recovery from another."""
    times = random.Random(1)
    fates = [after(times.uniform(0, 0.03)) for _ in range(8)]
    weights, deaths = job([fates[:4], [], fates[4:], []], steps=120)
    assert deaths == 8
    assert len(weights) == 4 and {1, 3} < weights.keys()
    check(weights, 120)


@pytest.mark.parametrize("text", ["loss.backward()", "dist.barrier()"])
def test_no_replacement_comes(text):
    weights, _ = job([[at_text(text)], [], []], steps=10, wait=0.1, replace=False)
    assert weights.keys() == {1, 2}
    check(weights, 10)
