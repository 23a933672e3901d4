import contextlib
import dataclasses
import gc
import sys

import pytest
import torch
from distributed.ranks import Ranks

# The longest groups start first, so that both workers end on short ones.
LONGEST = ("ranks", "test_triton_steps", "test_ranks", "test_packaging", "test_triton_builds", "test_docs")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))
    for item in items:
        if (needed := item.get_closest_marker("needs_torch")) and torch.__version__ < needed.args[0]:
            item.add_marker(pytest.mark.skip(reason="needs torch {} for {}".format(*needed.args)))
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
    items.sort(key=lambda item: LONGEST.index(group_of(item)) if group_of(item) in LONGEST else len(LONGEST))


def group_of(item):
    """Under pytest-xdist, a file's tests share their fixtures, and the distributed tests share their ranks."""
    return "ranks" if "ranks" in item.fixturenames else item.path.stem


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """`ranks(3).run(function, ...)`. A pool in which a test failed is replaced."""
    pools = {}

    def pool(size, backend="gloo"):
        if (size, backend) not in pools or not pools[size, backend].processes:
            pools[size, backend] = Ranks(size, tmp_path_factory.mktemp("ranks") / "store", backend)
        return pools[size, backend]

    yield pool
    for started in pools.values():
        started.close()


@pytest.fixture
def three_shards():
    """A mesh in which this process is the first of three ranks, and nothing is exchanged."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=3, store=FakeStore())
    yield init_device_mesh("cpu", (3,))
    torch.distributed.destroy_process_group()


@pytest.fixture
def cuda():
    """`cuda("sm_75", count=2)` gives this machine stand-in cards until the test ends. See tests/cuda/stand_in.py."""
    from tests.cuda.machine import installed

    with contextlib.ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(installed(*args, **kwargs))


@pytest.fixture
def fresh_verdicts(monkeypatch):
    """As in a new process, no kernel has been tried and no fallback has been warned of."""
    from frugal_opt import backends
    from tests.cuda.machine import forget_verdicts

    forget_verdicts(monkeypatch)
    yield
    backends.choose.cache_clear()


@pytest.fixture(autouse=True)
def frozen_heap():
    """Much of the tested code collects garbage, and walking the libraries' objects takes longer than a test does."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report their objects as leaks


@pytest.fixture
def bucket_bytes(monkeypatch):
    """Sets the bound of the buckets in `step_in_backward`. By default, a tiny model fits in one."""
    return lambda size: [
        monkeypatch.setattr(f"frugal_opt.backward.buckets.{limit}_BYTES", size) for limit in ("LEAST", "MOST")
    ]


@pytest.fixture(autouse=True)
def fresh_accelerate_state():
    """accelerate keeps its settings for the whole process."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture(autouse=True)
def quick_interpreter():
    """Checks for overflow take a third of Triton's interpreter's time, and the noise's hash wraps by design."""
    if interpreter := sys.modules.get("triton.runtime.interpreter"):
        builder = interpreter.interpreter_builder
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


@pytest.fixture
def float32_products(monkeypatch):
    """For comparisons that one rounding of an orthogonalised operand to bfloat16 would upset."""
    from frugal_opt.specs.rule import arithmetic_dtype

    monkeypatch.setattr("frugal_opt.numerics.newton_schulz.operand_dtype", lambda dtype, _: arithmetic_dtype(dtype))
