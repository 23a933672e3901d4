"""Builds the package, installs it outside the checkout and trains with it. Nothing is downloaded."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

from frugal_opt.kernels import cpu_build

ROOT = Path(__file__).parent.parent
SOURCE = ["frugal_opt", "kernels", "recipes", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"]
LIBRARY = "frugal_opt/kernels/libfrugal_cpu.so"
TEMPLATES = ROOT / "frugal_opt/reports/render/templates"

TRAIN = """
import importlib.util, json, warnings
import torch, frugal_opt

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.Tanh(), torch.nn.Linear(96, 64))
inputs, losses = torch.randn(32, 64), []
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    optimizer = frugal_opt.LeanAdamW(model.parameters(), lr=3e-3)
    for _ in range(40):
        optimizer.zero_grad()
        loss = (model(inputs) - inputs).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
print(json.dumps({
    "learned": losses[-1] < losses[0] / 2,
    "backends": sorted({each.backend.split()[0] for each in frugal_opt.describe(optimizer).parameters}),
    "warnings": [str(each.message) for each in caught if each.category is RuntimeWarning],
    "files": [frugal_opt.__file__, importlib.util.find_spec("frugal_opt.kernels.triton_backend").origin],
}))
"""

# The checkout's library comes from the same sources, as loading it checks, and compiling them again takes half a
# minute. So this compiler only reads each unit with its headers, and hands over that library when asked to link.
REUSING_COMPILER = """
for output; do :; done
case " $* " in
    *" -shared "*) cp "$BUILT_LIBRARY" "$output" ;;
    *) exec $REAL_COMPILER "$@" -E ;;
esac
"""


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    """An empty environment that borrows torch and pip from this one, but not its frugal_opt."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin" / "python"
        # A folder that a .pth file names is searched, but its own .pth files, such as an editable install's, are not.
        borrowed = [path for path in sys.path if path.endswith("-packages")]
        (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(borrowed))

    def pip(self, command, *arguments, **variables):
        offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]
        own = ["--ignore-installed", "--no-compile"] if command == "install" else []
        run(self.python, "-m", "pip", command, *offline, *own, *arguments, cwd=self.folder, **variables)

    def train(self, backend, files_in=None):
        result = json.loads(run(self.python, "-c", TRAIN, cwd=self.folder))
        assert result["learned"] and result["backends"] == [backend]
        assert all(Path(file).is_relative_to(files_in or self.folder) for file in result["files"])
        return result["warnings"]


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "an environment")


def copy_of_the_source(folder):
    folder.mkdir()
    for name in SOURCE:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
        else:
            shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    source = copy_of_the_source(tmp_path_factory.mktemp("sdist") / "a checkout")
    (source / "kernels" / "libfrugal_cpu.so").write_bytes(b"left by an editable install")
    run(sys.executable, "-c", "from setuptools import build_meta; build_meta.build_sdist('dist')", cwd=source)
    return next((source / "dist").iterdir())


def test_the_sdist_has_every_kernel_source_and_template_and_no_binary(sdist):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    sources = [path for pattern in ("*.py", "*.h", "*.cpp") for path in (ROOT / "kernels").rglob(pattern)]
    assert {path.relative_to(ROOT).as_posix() for path in (*sources, *TEMPLATES.iterdir())} <= names
    assert not any(name.endswith(".so") for name in names) and "kernels/__init__.py" not in names


@pytest.mark.parametrize("build", ["reused", pytest.param("compiled", marks=pytest.mark.slow)])
def test_a_wheel_from_the_sdist_trains_with_its_kernels(sdist, environment, tmp_path, build):
    (tmp_path / "compiler.sh").write_text(REUSING_COMPILER)
    reuse = {
        "CXX": shlex.join(["sh", str(tmp_path / "compiler.sh")]),
        "REAL_COMPILER": " ".join(cpu_build._compiler()),
        "BUILT_LIBRARY": str(cpu_build.LIBRARY),
    }
    environment.pip("wheel", sdist, "--wheel-dir", tmp_path, **reuse if build == "reused" else {})
    (wheel,) = tmp_path.glob("*.whl")
    assert "-py3-none-" in wheel.name and not wheel.name.endswith("-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0] for name in archive.namelist() if ".dist-info/" not in name} == {"frugal_opt"}
        assert {f"frugal_opt/kernels/{path.name}" for path in (ROOT / "kernels").glob("*.py")} < set(archive.namelist())
        assert {path.relative_to(ROOT).as_posix() for path in TEMPLATES.iterdir()} < set(archive.namelist())
        binary = archive.read(LIBRARY)
    if sys.platform == "linux":  # nothing ties it to one torch, Python or OpenMP, or to a recent C library
        assert not re.search(rb"libtorch|libc10|libpython|PyInit|libgomp|libstdc\+\+", binary)
        assert all(int(minor) <= 17 for minor in re.findall(rb"GLIBC_2\.(\d+)", binary))
    environment.pip("install", wheel)
    assert environment.train("cpu") == []
    printed = run(environment.folder / "bin" / "frugal-opt", "check", "--model", "llama-tiny", cwd=tmp_path)
    assert (tmp_path / "frugal-opt-check.md").read_text() in printed and "Passed, in" in printed
    assert all(f"| {name} " in printed for name in ("LeanAdamW", "LeanMuon", "GaLore"))


@pytest.fixture(scope="module")
def installed(sdist, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("installed") / "an environment")
    environment.pip("install", sdist, CXX="/no/such/compiler")
    return environment


def test_every_file_of_the_recipes_is_installed_inside_the_package(installed):
    (folder,) = installed.folder.glob("lib/*/site-packages/frugal_opt/_recipes")
    ours, theirs = (
        {path.relative_to(root) for pattern in ("*.py", "*.toml", "*.jinja") for path in root.rglob(pattern)}
        for root in (folder, ROOT / "recipes")
    )
    assert ours == theirs


@pytest.mark.slow
def test_the_installed_commands_compare_optimizers_and_fine_tune_the_result(installed, tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"{number} and one make {number + 1}.\n" for number in range(999)))
    (tmp_path / "common.py").write_text("raise SystemExit('a file of the user was imported')")
    shared = ["--data", "text.txt", "--steps", 2, "--batch-size", 2, "--seq-len", 16, "--eval-tokens", 64]
    shared += ["--cache-dir", "cache", "--device", "cpu"]
    compared = ["--optimizer", "AdamW", "LeanAdamW", "--out", "first"]
    run(installed.folder / "bin" / "frugal-opt", "pretrain", *shared, *compared, cwd=tmp_path)
    tuned = ["--preset", "7b-24gb", "--model", "first/LeanAdamW/model", "--out", "second"]
    run(installed.python, "-m", "frugal_opt", "finetune", *shared, *tuned, cwd=tmp_path)
    assert json.loads((tmp_path / "second" / "summary.json").read_text())["status"] == "finished"


def test_without_a_compiler_it_installs_and_says_how_to_build(installed):
    (warning,) = installed.train("torch")
    assert "python -m frugal_opt.kernels.cpu_build" in warning


@pytest.mark.slow
def test_the_kernels_can_be_built_after_installing(sdist, environment):
    environment.pip("install", sdist, CXX="false")
    run(environment.python, "-m", "frugal_opt.kernels.cpu_build", cwd=environment.folder)
    assert environment.train("cpu") == []


@pytest.mark.slow
def test_a_git_url(environment, tmp_path):
    source = copy_of_the_source(tmp_path / "repository")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Add everything"]):
        run(*git, *arguments, cwd=source)
    environment.pip("install", f"git+{source.as_uri()}")
    assert environment.train("cpu") == []


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "variables"), [("cpu", {}), ("torch", {"CXX": "false"})])
def test_an_editable_install(environment, tmp_path, backend, variables):
    source = copy_of_the_source(tmp_path / "a checkout")
    environment.pip("install", "--editable", source, **variables)
    assert len(environment.train(backend, files_in=source)) == (backend == "torch")
