import atexit
import contextlib
import importlib
import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from weft_torch import MismatchError, RankError, WeftError


def store():
    return dist.group.WORLD.get_group_store()


def press_ctrl_c(after=0.5):
    threading.Timer(after, os.kill, (os.getpid(), signal.SIGINT)).start()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def ddp_loss():
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    return model(torch.ones(4)).sum(), model


def test_mismatch_shows_both_calls(ranks):
    def body(rank):
        with pytest.raises(MismatchError, match=r"(?s)float32.*int32"):
            dist.all_reduce(torch.ones(4, dtype=[torch.float32, torch.int32][rank]))

    ranks(2, body)


def test_a_bool_does_not_match_a_byte(ranks):
    def body(rank):
        with pytest.raises(MismatchError, match=r"x bool.*x uint8"):
            dist.all_reduce(torch.ones(3, dtype=[torch.bool, torch.uint8][rank]))

    ranks(2, body)


def test_mismatched_bitwise_ops_are_an_error(ranks):
    def body(rank):
        with pytest.raises(MismatchError, match=r"int64, and\).*int64, or\)"):
            dist.all_reduce(torch.tensor([5 + rank]), [dist.ReduceOp.BAND, dist.ReduceOp.BOR][rank])

    ranks(2, body)


@pytest.mark.parametrize("call", ["all_gather", "send"])
@pytest.mark.parametrize(
    ("first", "second", "text"),
    [
        (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, "Float8_e5m2fnuz"),
        (torch.float8_e8m0fnu, torch.uint8, "Float8_e8m0fnu"),
        (torch.complex32, torch.float16, "ComplexHalf"),
    ],
)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_dtypes_that_weft_lacks_match_only_themselves(ranks, call, first, second, text):
    def body(rank):
        world, dtype = dist.group.WORLD, [first, second][rank]
        mine, both = (torch.zeros(n, dtype=torch.uint8).view(dtype) for n in (8, 16))
        with pytest.raises(MismatchError, match=text):
            if call == "all_gather":
                world._allgather_base(both, mine).wait()
            (world.recv if rank else world.send)([mine], 1 - rank, 0).wait()
            dist.barrier()

    ranks(2, body)


def test_a_short_message_is_an_error(ranks, device):
    def body(rank):
        with pytest.raises(WeftError, match=r"mismatched calls: rank 0 .*3 .* rank 1 .*4"):
            x = torch.ones(3 + rank, device=device)
            (dist.irecv if rank else dist.isend)(x, 1 - rank).wait(timedelta(seconds=60))
            dist.barrier()

    ranks(2, body)


def test_destroy_raises_what_only_closing_finds(ranks, tmp_path):
    def body(rank):
        if rank == 0:
            dist.send(torch.ones(1), 1)
        dist.barrier()
        found = ""
        try:
            dist.destroy_process_group()
        except MismatchError as error:
            found = str(error)
        dist.init_process_group("weft", f"file://{tmp_path}/again", world_size=2, rank=rank)
        dist.barrier()
        return found

    assert "Send" in "".join(ranks(2, body))


def test_exit_prints_what_only_closing_finds(ranks, capfd):
    def body(rank):
        dist.broadcast(torch.ones(1), src=rank)
        atexit._run_exitfuncs()  # which a forked process skips

    ranks(2, body)
    assert "MismatchError at exit: " in capfd.readouterr().err


def test_bad_arguments_leave_the_group_usable(ranks):
    def body(rank):
        x, world = torch.ones(4), dist.group.WORLD
        for text, call in {
            "has 7 elements, but needs 8": lambda: world._allgather_base(torch.ones(7), x),
            "is Half, but must be Float": lambda: world._reduce_scatter_base(
                x, torch.ones(8).half()
            ),
            "1 tensors for 2 ranks": lambda: dist.all_gather([x], x),
            "do not split": lambda: dist.all_to_all_single(x, x.clone(), [3, 3], [2, 2]),
            "needs integers": lambda: dist.all_reduce(x, dist.ReduceOp.BOR),
            "not defined for Float8": lambda: dist.all_reduce(x.to(torch.float8_e5m2fnuz)),
            "Avg needs floats": lambda: dist.all_reduce(x.int(), dist.ReduceOp.AVG),
            "root 5": lambda: dist.broadcast(x, 5),
            "SparseCPU": lambda: dist.broadcast(x.to_sparse(), 0),
            "tag is -1": lambda: dist.recv(x, 0 if rank else 1, tag=-1),
        }.items():
            with pytest.raises((ValueError, RuntimeError), match=text):
                call()
        dist.all_reduce(x)
        assert x.tolist() == [2] * 4

    ranks(2, body)


@pytest.mark.parametrize("way", ["blocking", "wait", "future", "ddp"])
def test_death_names_the_rank(ranks, way):
    def body(rank):
        loss, _model = ddp_loss()
        dist.barrier()
        if rank == 1:
            store().wait(["ready"])
            die()
        store().set("ready", "")
        with pytest.raises(RuntimeError, match="rank 1") as caught:
            if way == "ddp":
                loss.backward()
            elif way == "blocking":
                dist.all_reduce(torch.ones(1))
            else:
                work = dist.all_reduce(torch.ones(1), async_op=True)
                (work if way == "wait" else work.get_future()).wait()
        if way in ("blocking", "wait"):
            assert isinstance(caught.value, RankError)
            assert isinstance(caught.value, dist.DistBackendError)
            assert caught.value.rank == 1

    ranks(2, body, killed=[1])


def test_timeouts(ranks):
    def body(rank):
        dist.barrier()
        group = dist.new_group(timeout=timedelta(seconds=3))
        if rank == 1:
            store().wait(["timed out"])
            return
        work = dist.barrier(group, async_op=True)
        with pytest.raises(WeftError, match="still running"):
            work.wait(timedelta(milliseconds=10))
        with pytest.raises(RankError, match="rank 1"):
            work.wait()
        store().set("timed out", "")

    ranks(2, body)


@pytest.mark.parametrize("own", [0.3, 60])
def test_a_calls_own_timeout_replaces_the_groups(ranks, own):
    def body(rank):
        group = dist.new_group()
        group._get_backend(torch.device("cpu")).set_timeout(timedelta(seconds=60.3 - own))
        options = dist.AllreduceOptions()
        options.timeout = timedelta(seconds=own)
        if rank == 1:
            store().wait(["timed out"]) if own < 1 else time.sleep(2)
        with pytest.raises(RankError, match="rank 1") if own < 1 else contextlib.nullcontext():
            group.allreduce([torch.ones(1)], options).wait(timedelta(seconds=30))
        store().set("timed out", "")

    ranks(2, body)


def test_an_open_receive_outlasts_the_timeout(ranks):
    def body(rank):
        dist.group.WORLD._get_backend(torch.device("cpu")).set_timeout(timedelta(seconds=0.2))
        got = [torch.zeros(1), torch.zeros(1)]
        if rank == 0:
            work, future = dist.irecv(got[0], 1), dist.irecv(got[1], 1, tag=1).get_future()
            store().wait(["sent"])
            work.wait()
            future.wait()
            assert [t.item() for t in got] == [1, 1]
        else:
            time.sleep(2)
            dist.send(torch.ones(1), 0)
            dist.send(torch.ones(1), 0, tag=1)
            store().set("sent", "")

    ranks(2, body)


def test_monitored_barrier_where_pytorch_keeps_it_for_gloo(ranks, monkeypatch):
    def only_gloo(group=None, timeout=None, wait_all_ranks=False):
        return "PyTorch's own"

    def body(rank):
        dist.monitored_barrier()
        assert dist.monitored_barrier(None, 60.0, wait_all_ranks=True) is None
        assert dist.monitored_barrier(dist.new_group(backend="gloo")) == "PyTorch's own"

    older = SimpleNamespace(__version__=type(torch.__version__)("2.11.0"))
    monkeypatch.setattr(importlib.import_module("weft_torch._monitor"), "torch", older)
    monkeypatch.setattr(dist.distributed_c10d, "monitored_barrier", only_gloo)
    ranks(2, body)


def test_monitored_barrier_names_the_late_rank(ranks):
    def body(rank):
        world = dist.group.WORLD
        dist.monitored_barrier()
        if rank == 1:
            store().wait(["0", "2"])
            return None
        with pytest.raises(RankError, match="Rank 1 failed to pass monitoredBarrier") as caught:
            world.monitored_barrier(timedelta(seconds=1))
        store().set(str(rank), "")
        return caught.value.rank

    assert ranks(3, body)[0] == 1


def test_abort_ends_the_peers_calls(ranks):
    def body(rank):
        group = dist.new_group()
        dist.barrier()
        if rank == 1:
            dist.distributed_c10d._abort_process_group(group)
        else:
            with pytest.raises(RankError, match=r"rank 1 .*aborted"):
                dist.barrier(group)
        dist.barrier()

    ranks(2, body)


@pytest.mark.parametrize("way", ["blocking", "ddp"])
def test_ctrl_c_ends_a_stuck_call_and_tells_the_peer(ranks, way):
    def body(rank):
        loss, _model = ddp_loss()
        if rank == 1:
            store().wait(["interrupted"])
            with pytest.raises(RankError, match="Ctrl-C"):
                dist.recv(torch.ones(1), 0)
            return
        press_ctrl_c()
        with pytest.raises(KeyboardInterrupt):
            try:
                loss.backward() if way == "ddp" else dist.all_reduce(torch.ones(1))
            except RuntimeError:
                time.sleep(1)  # the interrupt comes with the next instruction
        store().set("interrupted", "")

    ranks(2, body, timeout=60)


@pytest.mark.parametrize("way", ["between calls", "in wait", "own handler"])
def test_ctrl_c_that_is_handled_leaves_the_group_usable(ranks, way):
    def body(rank):
        x = torch.ones(1)
        if rank == 1:
            store().wait(["calling"])
            time.sleep(1.5)  # past the grace period, after which a stuck call is aborted
            dist.all_reduce(x)
        elif way == "own handler":
            seen = []
            signal.signal(signal.SIGINT, lambda *_: seen.append(1))
            press_ctrl_c(0.1)
            store().set("calling", "")
            dist.all_reduce(x)
            while not seen:
                time.sleep(0.01)
        else:
            work = dist.all_reduce(x, async_op=True) if way == "in wait" else None
            with pytest.raises(KeyboardInterrupt):
                press_ctrl_c(0.1)
                work.wait() if work else time.sleep(60)
            store().set("calling", "")
            work.wait() if work else dist.all_reduce(x)
        assert x.item() == 2

    ranks(2, body)


def test_ctrl_c_in_a_wait_loses_no_copied_result(ranks):
    def body(rank):
        x = torch.ones(3, 2).t()
        if rank == 1:
            store().wait(["calling"])
            time.sleep(0.4)  # after the signal, and within its grace period
            dist.all_reduce(x)
        else:
            work = dist.all_reduce(x, async_op=True)
            with pytest.raises(KeyboardInterrupt):
                store().set("calling", "")
                press_ctrl_c(0.1)
                work.wait()
                time.sleep(60)
            work.wait()
        assert x.unique().item() == 2

    ranks(2, body)


def test_ctrl_c_ends_a_join(ranks):
    def body(_):
        with pytest.raises(KeyboardInterrupt):
            press_ctrl_c()
            dist.init_process_group("weft", store=dist.HashStore(), rank=1, world_size=2)

    ranks(1, body, backend=None)


def test_group_made_off_the_main_thread(ranks):
    def body(rank):
        made = []
        thread = threading.Thread(target=lambda: made.append(dist.new_group()))
        thread.start()
        thread.join()
        x = torch.ones(1)
        dist.all_reduce(x, group=made[0])
        assert x.item() == 2

    ranks(2, body)


class CallsWeft(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, _):
        try:
            dist.barrier()
        except WeftError as error:
            dist.destroy_process_group()
            return str(error)


def test_forked_loader_gets_an_error_and_harms_nothing(ranks):
    def body(rank):
        loader = torch.utils.data.DataLoader(
            CallsWeft(), batch_size=None, num_workers=1, sampler=[0], multiprocessing_context="fork"
        )
        for _ in range(2):
            (text,) = loader
            assert "forked" in text
            x = torch.ones(1)
            dist.all_reduce(x)
            assert x.item() == 2

    ranks(2, body)


@pytest.mark.parametrize(("victim", "transport"), [(0, "shm"), (1, "socket")])
def test_forked_child_does_not_hide_a_death(ranks, victim, transport):
    def body(rank):
        dist.barrier()
        if rank == victim:
            store().wait(["ready"])
            if os.fork() == 0:
                try:
                    store().wait(["noticed"])
                finally:
                    os._exit(0)
            die()
        store().set("ready", "")
        try:
            with pytest.raises(RankError) as caught:
                dist.barrier(async_op=True).wait(timedelta(seconds=30))
        finally:
            store().set("noticed", "")
        assert caught.value.rank == victim

    # Heartbeats cannot be what notices.
    ranks(2, body, killed=[victim], env={"WEFT_PEER_TIMEOUT": "1h", "WEFT_TRANSPORT": transport})


def test_forked_ranks_are_not_taken_for_one_process(ranks, capfd):
    """They would hand their thread to Go's scheduler at every look, and so change cores."""
    ranks(2, lambda _: None, env={"WEFT_LOG": "debug", "GOMAXPROCS": "2"})
    assert capfd.readouterr().err.count("yields_to_goroutines=false") == 2


class FullStore(dist.Store):
    def set(self, key, value):
        raise OSError("the disk is full")


@pytest.mark.parametrize(
    ("env", "text"),
    [
        ({"WEFT_TRANSPORT": "pigeon"}, 'WEFT_TRANSPORT="pigeon"'),
        ({"WEFT_LIBRARY": "/no/such.so"}, "WEFT_LIBRARY='/no/such.so'"),
        ({"WEFT_LIBRARY": "libm.so.6"}, "weft_abi_version"),
    ],
)
def test_bad_settings(ranks, env, text):
    def body(_):
        with pytest.raises(WeftError, match=text):
            dist.init_process_group("weft", store=dist.HashStore(), rank=0, world_size=1)

    ranks(1, body, backend=None, env=env)


def test_store_failure_is_the_cause(ranks):
    def body(_):
        full = FullStore()
        with pytest.raises(WeftError, match=r"store failed.*the disk is full"):
            dist.init_process_group("weft", store=full, rank=0, world_size=2)

    ranks(1, body, backend=None)


def test_another_pytorch_is_told_how_to_rebuild(ranks):
    def body(_):
        torch.__version__ = "2.0.1+cpu"
        with pytest.raises(WeftError, match=r"torch-2\.0\.1\..* -m weft_torch.rebuild"):
            dist.init_process_group("weft", store=dist.HashStore(), rank=0, world_size=1)
        assert "weft_torch/_C." not in Path("/proc/self/maps").read_text()

    ranks(1, body, backend=None)
