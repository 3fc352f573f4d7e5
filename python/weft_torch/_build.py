"""Compiles the C++ extension. setup.py loads this file by its path, without the package."""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import zlib
from pathlib import Path

import torch

PACKAGE = Path(__file__).resolve().parent


def file_name() -> str:
    """Names the extension by all that it depends on. CPU and CUDA builds of a release share one."""
    release = re.sub(r"\+(?!git).*", "", torch.__version__)
    abi = "" if torch.compiled_with_cxx11_abi() else "-oldabi"
    sources = [*sorted((PACKAGE / "csrc").glob("*pp")), PACKAGE / "weft.h"]
    digest = zlib.crc32(b"".join(source.read_bytes() for source in sources))
    return f"_C.{digest:08x}.torch-{release}{abi}{sysconfig.get_config_var('EXT_SUFFIX')}"


def build(out_dir: Path) -> Path:
    """Compiles the extension for the installed PyTorch, and returns its path in out_dir."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    torch_dir = Path(torch.__file__).parent
    # Conda keeps PyTorch's headers, and pybind11's, with the environment's.
    roots = [torch_dir / "include", Path(sys.base_prefix, "include")]
    includes = [Path(sysconfig.get_path("include"))]
    for root in roots:
        if (root / "ATen").exists() or root == roots[0]:
            includes += [root, root / "torch/csrc/api/include"]
    flags = ["-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-Wall"]
    flags += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    flags += [flag for folder in includes for flag in ("-isystem", str(folder))]
    # No search path is stored: importing torch has loaded these libraries already.
    libraries = [f"-L{torch_dir / 'lib'}", "-ltorch_cpu", "-lc10", "-ldl"]

    target = Path(out_dir, file_name()).resolve()
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        compiled, linked = f"{scratch}/module.o", f"{scratch}/module.so"
        for arguments in (
            [*flags, "-c", "csrc/module.cpp", "-o", compiled],
            ["-shared", "-s", compiled, *libraries, "-o", linked],
        ):
            subprocess.run([*compiler, *arguments], cwd=PACKAGE, check=True)
        os.replace(linked, target)  # a running job may have the old one mapped
    return target
