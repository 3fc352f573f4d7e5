"""Every way to install that docs/installing.md gives, each into an environment of its own."""

import importlib.metadata
import os
import re
import runpy
import shutil
import subprocess
import sys
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import setuptools

REPOSITORY = Path(__file__).resolve().parents[2]
INSTALL = ("-m", "pip", "install", "--no-index", "--no-cache-dir", "--no-compile")

JOB = """
import torch, torch.distributed as dist, weft_torch

dist.init_process_group("weft")
x = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(x)
print(x.item(), weft_torch.__version__, weft_torch.__file__)
dist.destroy_process_group()
"""


def run(*command, cwd, fails=False, **env):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command, cwd=cwd, env=inherited | env, text=True, capture_output=True, timeout=600
    )
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stdout + done.stderr if fails else done.stdout


def environment(folder):
    """Returns the Python of a new environment, which shares this one's PyTorch and pip."""
    venv.create(folder, system_site_packages=True, symlinks=True)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository with the files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("clone")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=REPOSITORY).splitlines():
        if (REPOSITORY / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name, follow_symlinks=False)
    author = "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        run("git", *command, cwd=folder)
    return folder


def pack_setuptools(folder):
    """Makes the wheel that an isolated build would download."""
    site, release = Path(setuptools.__file__).parent.parent, f"setuptools-{setuptools.__version__}"
    installed = importlib.metadata.distribution("setuptools")
    records = {
        "METADATA": f"Metadata-Version: 2.1\nName: setuptools\nVersion: {setuptools.__version__}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
        "entry_points.txt": installed.read_text("entry_points.txt"),
    }
    with zipfile.ZipFile(folder / f"{release}-py3-none-any.whl", "w") as wheel:
        for path in [*site.glob("setuptools/**/*"), *site.glob("_distutils_hack/*")]:
            if not {"__pycache__", "tests"} & set(path.relative_to(site).parts):
                wheel.write(path, path.relative_to(site))
        for name, text in records.items():
            wheel.writestr(f"{release}.dist-info/{name}", text)


def from_clone(clone, folder):
    """Pip isolates this build from PyTorch, as it does by default."""
    pack_setuptools(folder)
    stale = f"build/lib.linux-{os.uname().machine}-{sys.implementation.cache_tag}/weft_torch"
    (clone / "python" / stale).mkdir(parents=True)
    (clone / "python" / stale / "stale.py").touch()
    run(environment(folder), *INSTALL, "--find-links", folder, "./python", cwd=clone)
    assert (clone / "python" / stale / "libweft.so").exists()
    assert not list(folder.rglob("stale.py"))


def from_git_url(clone, folder):
    url = f"git+file://{clone}#subdirectory=python"
    run(environment(folder), *INSTALL, "--no-build-isolation", url, cwd=folder)


def from_wheel_of_sdist(clone, folder):
    python, source = environment(folder), folder / "source"
    run("git", "clone", clone, source, cwd=folder)
    code = f"from setuptools.build_meta import build_sdist; build_sdist({str(folder)!r})"
    run(python, "-c", code, cwd=source / "python")
    shutil.rmtree(source)

    no_modules = {"GOPROXY": "off", "GOMODCACHE": str(folder / "no-modules")}
    build = (
        "-m",
        "pip",
        "wheel",
        "--no-index",
        "--no-cache-dir",
        "--no-build-isolation",
        "--no-deps",
    )
    run(python, *build, *folder.glob("*.tar.gz"), cwd=folder, **no_modules)
    run(python, *INSTALL, *folder.glob("*.whl"), cwd=folder, **no_compiler(folder))


def no_compiler(folder):
    return {"PATH": str(folder / "bin"), "CC": "false", "CXX": "false"}


WAYS = from_clone, from_git_url, from_wheel_of_sdist


@pytest.fixture(scope="module")
def installed(clone, tmp_path_factory):
    """Installs in all the ways at once, and returns the environment of the one asked for."""
    folders = {way: tmp_path_factory.mktemp(way.__name__) for way in WAYS}
    with ThreadPoolExecutor() as pool:
        outcomes = {way: pool.submit(way, clone, folder) for way, folder in folders.items()}

    def folder(way):
        outcomes[way].result()
        return folders[way]

    return folder


@pytest.mark.parametrize("way", WAYS)
def test_a_job_runs_with_no_compiler(installed, way):
    folder = installed(way)
    host = {"cwd": folder, **no_compiler(folder)}
    version = run("weft", "--version", **host).split()[-1]
    total, package_version, file = run(
        "weft", "run", "-n", "1", "--no-prefix", "python", "-c", JOB, **host
    ).split()
    assert (total, package_version) == ("1", version)
    assert Path(file).is_relative_to(folder)
    [metadata] = folder.rglob(f"weft_torch-{version}.dist-info/METADATA")
    assert 'init_process_group("weft")' in metadata.read_text()


@pytest.mark.parametrize("way", WAYS)
def test_every_linked_module_has_its_license(installed, way):
    folder = installed(way)
    [licenses] = folder.rglob("site-packages/weft_torch/licenses.txt")
    binaries = folder / "bin/weft", licenses.with_name("libweft.so")
    linked = re.findall(r"\tdep\t(\S+)", run("go", "version", "-m", *binaries, cwd=folder))
    assert "golang.org/x/sys" in linked
    assert set(linked) <= set(re.findall(r"^=== (\S+): LICENSE", licenses.read_text(), re.M))


def test_the_command_examines_a_host_and_a_job(installed):
    folder = installed(from_wheel_of_sdist)
    host = {"cwd": folder, **no_compiler(folder)}
    assert "shared memory" in run("weft", "doctor", **host).lower()
    run("weft", "bench", "-n", "2", "-b", "8", "-e", "8", WEFT_TRACE="traces", **host)
    run("weft", "trace", "traces", **host)
    assert "AllReduce" in (folder / "traces/merged.json").read_text()


def test_the_wheels_name_says_what_it_needs(installed):
    folder = installed(from_wheel_of_sdist)
    [wheel] = folder.glob("*.whl")
    _, _, build, python, abi, system = wheel.stem.split("-")
    assert build == "0_torch" + importlib.metadata.version("torch").replace("+", "_")
    assert python == abi == "cp{}{}".format(*sys.version_info)

    binaries = [folder / "bin/weft", *folder.rglob("weft_torch/*.so")]
    headers = run("objdump", "-p", *binaries, cwd=folder)
    needed = max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers)))
    promised = re.fullmatch(rf"manylinux_2_(\d+)_{os.uname().machine}", system)
    assert promised and int(promised[1]) >= needed
    assert not re.search(r"R(UN)?PATH\s+(\S*:)?/", headers), "it refers to this host's folders"


def test_the_remedy_for_another_pytorch_works(installed):
    folder = installed(from_git_url)
    [extension] = folder.rglob("weft_torch/_C.*")
    extension.rename(extension.with_name(re.sub(r"torch-[\d.]+", "torch-2.10.0.", extension.name)))
    job = folder / "bin/weft", "run", "-n", "1", folder / "bin/python", "-c", JOB
    [remedy] = re.findall("Run `(.*?)`", run(*job, cwd=folder, fails=True))
    run(*remedy.split(), cwd=folder)
    assert extension.exists()
    run(*job, cwd=folder)


@pytest.mark.parametrize(
    "symbols, glibc",
    [
        ("GLIBC_2.2.5 GLIBC_2.17", (2, 28)),
        ("GLIBC_2.34 GLIBC_2.7 GLIBCXX_3.4.9", (2, 34)),
        ("GLIBC_2.34 GLIBCXX_3.4.30", (2, 35)),
        ("GLIBC_2.17 CXXABI_1.3.15", (2, 39)),
        ("GLIBC_2.34 GLIBC_ABI_DT_RELR", (2, 36)),
        ("GLIBC_2.34 GLIBCXX_3.4.99", None),
        ("GLIBCXX_3.4.21", None),
    ],
)
def test_the_tag_follows_the_newest_symbol(symbols, glibc):
    oldest_glibc = runpy.run_path(REPOSITORY / "python/setup.py")["oldest_glibc"]
    assert oldest_glibc([f" {symbols} ".replace(" ", "\0").encode()]) == glibc


@pytest.mark.parametrize(
    "lacking, remedy",
    [("torch", "Install PyTorch first"), ("go", "needs Go on the PATH"), ("source", "whole clone")],
)
def test_a_build_says_what_it_lacks(tmp_path, lacking, remedy):
    shutil.copytree(REPOSITORY / "python", tmp_path / "python", ignore=lambda *_: ["build"])
    if lacking != "source":
        (tmp_path / "go.mod").touch()
    python, code = sys.executable, "from setuptools.build_meta import *; build_wheel('.')"
    if lacking == "torch":
        venv.create(tmp_path / "bare", symlinks=True)
        pack_setuptools(tmp_path)
        [wheel] = tmp_path.glob("*.whl")
        python, code = tmp_path / "bare/bin/python", f"import sys; sys.path += ['{wheel}']; {code}"
    assert remedy in run(python, "-c", code, cwd=tmp_path / "python", fails=True, PATH="")
