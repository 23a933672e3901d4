import pytest
import torch

from common.cpu_precision import slow_products_note


@pytest.mark.parametrize(
    ("device", "weights", "mixed", "named"),
    [
        ("cpu", "bfloat16", "no", ("bfloat16", "--weights-dtype")),
        ("cpu", "float32", "float16", ("float16", "--mixed-precision")),
        ("cpu", "float32", "no", None),
        ("cuda", "bfloat16", "no", None),
    ],
)
def test_a_cpu_without_16_bit_products_gets_a_note(monkeypatch, device, weights, mixed, named):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    note = slow_products_note(device, weights, mixed)
    assert all(word in note for word in named) if named else note is None


@pytest.mark.parametrize(("dtype", "short"), [("bfloat16", "bf16"), ("float16", "fp16")])
def test_the_note_follows_onednn(dtype, short):
    supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{short}_supported")()
    assert (slow_products_note("cpu", dtype, "no") is None) == supported
