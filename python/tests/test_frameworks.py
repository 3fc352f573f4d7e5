"""The examples for Hugging Face and Lightning, each started as its first lines say."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples/pytorch"
TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --standalone --local-addr 127.0.0.1"


@pytest.mark.parametrize(
    "package, launcher, example, steps",
    [
        ("accelerate", TORCHRUN, "with_accelerate.py", 16),
        ("transformers", TORCHRUN, "with_trainer.py", 8),
        ("lightning", "", "with_lightning.py", 16),
    ],
    ids=["accelerate", "trainer", "lightning"],
)
def test_every_step_goes_through_weft(tmp_path, package, launcher, example, steps):
    if not importlib.util.find_spec(package):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {package}")
    command = [sys.executable, *launcher.split(), EXAMPLES / example]
    settings = {"WEFT_TRACE": "traces", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        command,
        cwd=tmp_path,
        env=os.environ | settings,
        text=True,
        capture_output=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr

    # Each rank has data of its own, so only averaged gradients keep the weights equal.
    first, second = re.findall(r"weft: weights \[+([-\d.e, ]+)\]", done.stdout)
    assert first == second
    for rank in range(2):
        assert (tmp_path / f"traces/rank-{rank}.json").read_text().count('"AllReduce"') >= steps
