"""Ships kernels/ and recipes/ inside the package, and compiles the CPU kernels where there is a compiler.

Everything else is in pyproject.toml.
"""

import runpy
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

KERNELS, RECIPES = "frugal_opt.kernels", "frugal_opt._recipes"
cpu_build = runpy.run_path(str(Path(__file__).parent / "kernels" / "cpu_build.py"))


class BuildLibrary(build_ext):
    """The library is loaded by ctypes, so its name has no Python version in it."""

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + cpu_build["LIBRARY"].suffix

    def build_extension(self, ext: Extension) -> None:
        library = Path(self.get_ext_fullpath(ext.name))
        library.unlink(missing_ok=True)  # an earlier build's must not be shipped if this one fails
        try:
            cpu_build["build"](library)
        except cpu_build["BuildError"] as error:
            raise CompileError(f"{error} frugal_opt will use its torch backend on CPUs.") from error


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


recipe_packages = [RECIPES, *(f"{RECIPES}.{name}" for name in (*find_packages("recipes"), "presets"))]

setup(
    packages=[*find_packages(include=["frugal_opt*"]), KERNELS, f"{KERNELS}.cpu", *recipe_packages],
    package_dir={KERNELS: "kernels", RECIPES: "recipes"},
    # The sources are installed too: they tell whether the library is current, and can be built later.
    package_data={
        f"{KERNELS}.cpu": ["*.h", "*.cpp"],
        f"{RECIPES}.presets": ["*.toml"],
        f"{RECIPES}.finetuning": ["*.jinja"],
        "frugal_opt.reports.render": ["templates/*"],
    },
    ext_modules=[Extension(f"{KERNELS}.{cpu_build['LIBRARY'].stem}", sources=[], optional=True)],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForAnyPython},
)
