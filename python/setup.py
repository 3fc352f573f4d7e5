"""Builds the Go library into the wheel. The rest is in pyproject.toml."""

# setuptools has no annotations.
# mypy: allow-subclassing-any, disable-error-code="import-untyped"

import os
import shutil
import subprocess
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

REPOSITORY = Path(__file__).resolve().parent.parent


class BuildWithLibrary(build_py):
    def run(self) -> None:
        super().run()
        if shutil.which("go") is None or not (REPOSITORY / "go.mod").exists():
            raise SystemExit("weft-torch is built in a clone of weft, with Go and a C compiler")
        library = Path(self.build_lib, "weft_torch", "libweft.so").resolve()
        if self.editable_mode:
            library = REPOSITORY / "python" / "weft_torch" / library.name
        build = ["go", "build", "-buildmode=c-shared", "-ldflags=-s -w", "-o", str(library)]
        environment = {**os.environ, "CGO_ENABLED": "1"}
        subprocess.run([*build, "./cmd/libweft"], cwd=REPOSITORY, env=environment, check=True)
        library.with_suffix(".h").unlink()


class PlatformSpecific(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class WheelForAnyPython(bdist_wheel):
    """ctypes ties the wheel to the platform, but to no version of Python."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    distclass=PlatformSpecific,
    cmdclass={"build_py": BuildWithLibrary, "bdist_wheel": WheelForAnyPython},
)
