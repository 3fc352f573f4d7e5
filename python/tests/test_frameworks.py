"""The examples for Hugging Face and Lightning, each started as its first lines say."""

import importlib.util
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples/pytorch"
TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --standalone --local-addr 127.0.0.1"
RUNS = {  # by package: the launcher, the example and its steps
    "accelerate": (TORCHRUN, "with_accelerate.py", 16),
    "transformers": (TORCHRUN, "with_trainer.py", 8),
    "lightning": ("", "with_lightning.py", 16),
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Runs the examples side by side, and returns each one's folder and outcome."""
    folders = {package: tmp_path_factory.mktemp(package) for package in RUNS}
    env = os.environ | {"WEFT_TRACE": "traces", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}

    def run(package):
        (launcher, example, _), folder = RUNS[package], folders[package]
        command = [sys.executable, *launcher.split(), EXAMPLES / example]
        return folder, subprocess.run(
            command, cwd=folder, env=env, text=True, capture_output=True, timeout=300
        )

    with ThreadPoolExecutor() as pool:
        return dict(zip(RUNS, pool.map(run, RUNS), strict=True))


@pytest.mark.parametrize("package", RUNS)
def test_every_step_goes_through_weft(finished, package):
    if not importlib.util.find_spec(package):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {package}")
    (folder, done), steps = finished[package], RUNS[package][2]
    assert done.returncode == 0, done.stderr

    # Each rank has data of its own, so only averaged gradients keep the weights equal.
    first, second = re.findall(r"weft: weights \[+([-\d.e, ]+)\]", done.stdout)
    assert first == second
    for rank in range(2):
        assert (folder / f"traces/rank-{rank}.json").read_text().count('"AllReduce"') >= steps
