import atexit
import os
import signal
import threading
import time
from datetime import timedelta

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


def test_tags_out_of_order_are_an_error(ranks):
    def body(rank):
        if rank == 0:
            dist.send(torch.ones(1), 1, tag=1)
        else:
            with pytest.raises(MismatchError, match="expected tag 2 from rank 0, which sent tag 1"):
                dist.recv(torch.ones(1), 0, tag=2)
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
            "must be torch.float32": lambda: world._reduce_scatter_base(x, torch.ones(8).half()),
            "1 tensors for 2 ranks": lambda: dist.all_gather([x], x),
            "do not split": lambda: dist.all_to_all_single(x, x.clone(), [3, 3], [2, 2]),
            "needs integers": lambda: dist.all_reduce(x, dist.ReduceOp.BOR),
            "not defined for torch.float8": lambda: dist.all_reduce(x.to(torch.float8_e5m2fnuz)),
            "Avg needs floats": lambda: dist.all_reduce(x.int(), dist.ReduceOp.AVG),
            "root 5": lambda: dist.broadcast(x, 5),
            "only all_reduce": lambda: dist.broadcast(x.to_sparse(), 0),
            "pass src": lambda: dist.recv(x),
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


def test_ctrl_c_as_a_call_ends_loses_no_result(ranks):
    def body(rank):
        x = torch.ones(3, 2).t()
        if rank == 1:
            store().wait(["calling"])
            time.sleep(0.4)  # after the signal, and within its grace period
            dist.all_reduce(x)
        else:
            _abi.SLICE = 60  # so that one wait sees both the signal and the end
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
        with pytest.raises(WeftError, match="store failed") as caught:
            dist.init_process_group("weft", store=full, rank=0, world_size=2)
        assert "the disk is full" in str(caught.value.__cause__)

    ranks(1, body, backend=None)
