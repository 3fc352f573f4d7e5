"""Builds the Go library, the weft command and the C++ extension. The rest is in pyproject.toml."""

# setuptools has no annotations.
# mypy: allow-subclassing-any, disable-error-code="import-untyped, import-not-found"

import functools
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py
from setuptools.command.sdist import sdist

# isort: split
from distutils.command.build_scripts import build_scripts  # setuptools provides this

HERE = Path(__file__).resolve().parent
# The Go module is around this folder in a clone, and inside it in a source distribution.
GO_MODULE = HERE / "go" if (HERE / "PKG-INFO").exists() else HERE.parent

# Has `go list` print a package's files, those for other systems too.
GO_FILES = "".join(
    "{{range .KINDFiles}}{{$.Dir}}/{{.}}\n{{end}}".replace("KIND", kind)
    for kind in ("Go", "Cgo", "C", "H", "S", "Embed", "IgnoredGo", "IgnoredOther")
)

COMPILE = """
import pathlib, runpy, sys
package = pathlib.Path(sys.argv[1])
runpy.run_path(str(package / "_build.py"))["build"](package)
"""

# The newest symbols of the C++ runtime that every distribution has, by its glibc.
CXX_RUNTIMES = {
    (2, 28): {"GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)},
    (2, 31): {"GLIBCXX": (3, 4, 28), "CXXABI": (1, 3, 12), "GCC": (7, 0, 0)},
    (2, 34): {"GLIBCXX": (3, 4, 29), "CXXABI": (1, 3, 13), "GCC": (7, 0, 0)},
    (2, 35): {"GLIBCXX": (3, 4, 30), "CXXABI": (1, 3, 13), "GCC": (12, 0, 0)},
    (2, 39): {"GLIBCXX": (3, 4, 33), "CXXABI": (1, 3, 15), "GCC": (14, 0, 0)},
}


def go(*arguments: str, module: Path = GO_MODULE) -> str:
    if not (module / "go.mod").exists():
        raise SystemExit(
            f"weft's Go source is not in {module}: build in a whole clone, or from the sdist"
        )
    if shutil.which("go") is None:
        raise SystemExit("building weft-torch needs Go on the PATH; a wheel needs no compiler")
    env = os.environ | {"CGO_ENABLED": "1", "GOWORK": "off"}
    done = subprocess.run(["go", *arguments], cwd=module, env=env, stdout=subprocess.PIPE)
    if done.returncode:
        raise SystemExit(
            f"go {arguments[0]} failed. It needs a C compiler, and Go's modules, which only"
            " the sdist holds: see docs/installing.md"
        )
    return done.stdout.decode()


def go_build(package: str, mode: str, output: Path, *link_flags: str) -> None:
    flags = " ".join(["-s", "-w", *link_flags])
    go("build", "-trimpath", f"-buildmode={mode}", f"-ldflags={flags}", f"-o={output}", package)


def licenses(*packages: str) -> bytes:
    """Returns the notices of the Go code that is linked in, which must go with the binaries."""
    folders = {"Go": Path(go("env", "GOROOT").strip())}
    template = "{{with .Module}}{{if not .Main}}{{.Path}} {{$.ImportPath}} {{$.Dir}}{{end}}{{end}}"
    for line in go("list", "-deps", f"-f={template}", *packages).splitlines():
        module, package, folder = line.split(" ", 2)  # a vendored module has no Dir of its own
        folders[module] = Path(folder, *[".."] * (package.count("/") - module.count("/")))
    return b"".join(
        f"=== {module}: {file.name}\n\n".encode() + file.read_bytes() + b"\n"
        for module, folder in sorted(folders.items())
        for file in sorted([*folder.glob("LICENSE*"), *folder.glob("NOTICE*")])
    )


@functools.cache
def find_torch() -> tuple[str, dict[str, str]]:
    """Returns the version of the user's PyTorch, and an environment in which Python finds it.

    The extension works only with the PyTorch that it was compiled for, so one that pip
    installed for the build would not do. Pip hides the user's with these two variables.
    """
    unhidden = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    code = "import importlib.metadata as m; print(m.version('torch'))"
    for env in (dict(os.environ), unhidden):
        done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True)
        if done.returncode == 0:
            # An older weft_torch, perhaps a broken one, must not load with it.
            return done.stdout.decode().strip(), env | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    raise SystemExit(
        f"weft-torch is compiled for the PyTorch that it will run with, and {sys.executable}"
        " has none. Install PyTorch first. If you have, turn off build isolation:"
        " --no-build-isolation for pip and uv, --no-isolation for python -m build"
    )


def oldest_glibc(binaries: Iterable[bytes]) -> tuple[int, ...] | None:
    """Returns the glibc from which on every distribution can load these, if that is known."""
    newest: dict[str, tuple[int, ...]] = {}
    for binary in binaries:
        binary = binary.replace(b"GLIBC_ABI_DT_RELR", b"GLIBC_2.36")
        for name, text in re.findall(rb"\0(GLIBC|GLIBCXX|CXXABI|GCC)_(\d+(?:\.\d+)+)\b", binary):
            library, version = name.decode(), tuple(map(int, text.split(b".")))
            newest[library] = max(version, newest.get(library, ()))
    if "GLIBC" not in newest:
        return None
    for glibc, runtime in CXX_RUNTIMES.items():
        if all(newest.get(library, ()) <= version for library, version in runtime.items()):
            return max(glibc, newest["GLIBC"][:2])
    return None


class BuildPackage(build_py):
    def run(self) -> None:
        _, torch_env = find_torch()
        package = Path(HERE if self.editable_mode else self.build_lib, "weft_torch").resolve()
        if not self.editable_mode:
            shutil.rmtree(package, ignore_errors=True)  # an earlier build's files would ship
        super().run()
        go_build("./cmd/libweft", "c-shared", package / "libweft.so")
        (package / "libweft.h").unlink()
        (package / "licenses.txt").write_bytes(licenses("./cmd/libweft", "./cmd/weft"))
        if subprocess.run([sys.executable, "-c", COMPILE, package], env=torch_env).returncode:
            raise SystemExit(
                "the extension did not compile. It needs a C++20 compiler (set CXX to choose"
                " one) and Python's headers"
            )


class BuildCommand(build_scripts):
    """The command is the Go program itself, so it runs whatever state PyTorch is in."""

    def run(self) -> None:
        release = (
            f"-X=github.com/weftccl/weft/cmd/weftcmd.release={self.distribution.get_version()}"
        )
        # As a position-independent program, it shares the library's compiled packages.
        go_build("./cmd/weft", "pie", Path(self.build_dir, "weft").resolve(), release)

    def get_source_files(self) -> list[str]:
        return []


class Wheel(bdist_wheel):
    def run(self) -> None:
        # Wheels for different PyTorches get different names. A build tag starts with a digit.
        self.build_number = "0_torch" + re.sub(r"[^\w.]", "_", find_torch()[0])
        super().run()

    def get_tag(self) -> tuple[str, str, str]:
        python, abi, system = super().get_tag()
        files = (path.read_bytes() for path in Path(self.bdist_dir).rglob("*") if path.is_file())
        glibc = oldest_glibc(file for file in files if file.startswith(b"\x7fELF"))
        # With a C++ runtime newer than the system's, the tag would shut out this very host.
        if glibc and glibc <= tuple(map(int, re.findall(r"\d+", platform.libc_ver()[1]))):
            system = re.sub("^linux", f"manylinux_{glibc[0]}_{glibc[1]}", system)
        return python, abi, system


class SourceWithGo(sdist):
    """Adds the Go source and the modules that it imports, so that building needs no network."""

    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        super().make_release_tree(base_dir, files)
        module = Path(base_dir, "go").resolve()
        listing = go("list", f"-f={GO_FILES}", "./...")
        paths = [Path(line).resolve().relative_to(GO_MODULE) for line in listing.splitlines()]
        for path in [Path("go.mod"), Path("go.sum"), *paths]:
            if not path.name.endswith("_test.go"):
                (module / path.parent).mkdir(parents=True, exist_ok=True)
                shutil.copy(GO_MODULE / path, module / path)
        go("mod", "vendor", "-o", str(module / "vendor"))


class Compiled(Distribution):
    def has_ext_modules(self) -> bool:
        return True


if __name__ == "__main__":
    setup(
        distclass=Compiled,
        scripts=["weft"],
        cmdclass={
            "build_py": BuildPackage,
            "build_scripts": BuildCommand,
            "bdist_wheel": Wheel,
            "sdist": SourceWithGo,
        },
    )
