"""The package as users meet it: installed, in new interpreters."""

import importlib.metadata
import os
import subprocess
import sys

import pytest

SCRIPT = """
import os, torch, torch.distributed as dist  # no weft_torch: the entry point is enough

dist.init_process_group("weft")
x = torch.ones(1)
dist.all_reduce(x)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    os._exit(1)
dist.destroy_process_group()
dist.init_process_group("weft")
dist.all_reduce(x, async_op=True).get_future().wait()
os.write(1, f"sum {x.item()}\\n".encode())
"""


@pytest.fixture(autouse=True)
def installed():
    if not importlib.metadata.entry_points(group="torch.backends", name="weft"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("install the wheel first")


def python(*arguments, cwd, **env):
    command, env = [sys.executable, *arguments], os.environ | env
    done = subprocess.run(command, cwd=cwd, env=env, text=True, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_torchrun_with_a_restart_and_a_second_group(tmp_path, port):
    (tmp_path / "job.py").write_text(SCRIPT)
    options = f"--nproc-per-node 2 --max-restarts 1 --master-addr 127.0.0.1 --master-port {port}"
    # The store's loopback address is what keeps the job on loopback here.
    output = python(
        "-m",
        "torch.distributed.run",
        *options.split(),
        "job.py",
        cwd=tmp_path,
        WEFT_SOCKET_IFNAME="",
    )
    assert output == "sum 4.0\n" * 2


@pytest.mark.parametrize("autoload", ["0", "1"])
def test_import_before_torch(tmp_path, autoload):
    code = "import weft_torch, torch; print(torch.distributed.Backend.WEFT)"
    assert python("-c", code, cwd=tmp_path, TORCH_DEVICE_BACKEND_AUTOLOAD=autoload) == "weft\n"
