import multiprocessing
import os
import signal
import socket
import time
import traceback
from datetime import timedelta
from itertools import count
from multiprocessing.connection import wait

import pytest
import torch
import torch._dynamo  # or each rank that makes an optimizer would import it
import torch.distributed as dist
import weft_torch  # noqa: F401

os.environ["WEFT_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["WEFT_NCCL_FILES"] = "0"  # this machine's nccl.conf must not sway a test
torch.set_num_threads(1)

# A shell starts a background job with Ctrl-C ignored, and Python then leaves it so.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Forking saves importing torch in every rank. This process never loads the library.
FORK = multiprocessing.get_context("fork")
LIMIT = 120


@pytest.fixture
def ranks(tmp_path):
    """Runs body(rank) in n processes, and returns what each returned."""
    jobs = count()

    def run(n, body, backend="weft", env=(), killed=(), timeout=LIMIT):
        store = f"file://{tmp_path}/store{next(jobs)}"

        def main(rank, pipe):
            try:
                os.environ.update(env)
                if backend:
                    dist.init_process_group(backend, store, timedelta(seconds=timeout), n, rank)
                result = body(rank)
                if dist.is_initialized():
                    dist.destroy_process_group()
                pipe.send((result, ""))
            except BaseException:
                pipe.send((None, f"rank {rank}: {traceback.format_exc()}"))

        started = []
        try:
            for rank in range(n):
                reader, writer = FORK.Pipe(duplex=False)
                process = FORK.Process(target=main, args=(rank, writer))
                process.start()
                writer.close()
                started.append((process, reader))
            deadline = time.monotonic() + LIMIT
            answers = [(None, "" if r in killed else f"rank {r} hangs\n") for r in range(n)]
            awaited = {reader: r for r, (_, reader) in enumerate(started) if r not in killed}
            while awaited and (ready := wait(list(awaited), deadline - time.monotonic())):
                rank = awaited.pop(ready[0])
                answers[rank] = ready[0].recv()
                if answers[rank][1]:  # the others may be waiting for it
                    deadline = min(deadline, time.monotonic() + 2)
                    continue
                started[rank][0].join(LIMIT)
                assert started[rank][0].exitcode == 0
        finally:
            for process, _ in started:
                process.kill()
                process.join()
        if failures := "".join(failure for _, failure in answers):
            pytest.fail(failures, pytrace=False)
        return [result for result, _ in answers]

    return run


@pytest.fixture
def port():
    """A port that stays bound, so that only a listener which names it can have it."""
    with socket.socket() as reserved:
        reserved.bind(("", 0))
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield reserved.getsockname()[1]


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    # Counting devices, unlike using one, leaves CUDA usable in forked children.
    if request.param == "cuda" and not torch.cuda.device_count():
        pytest.skip("needs a GPU")
    return request.param
