import pytest
import torch

from common.flags import presets, with_preset
from common.precision import slow_products_note


@pytest.mark.parametrize(
    ("device", "weights", "mixed", "named"),
    [
        ("cpu", "bfloat16", "no", ("bfloat16", "--weights-dtype")),
        ("cpu", "float32", "float16", ("float16", "--mixed-precision")),
        ("cpu", "float32", "no", None),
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


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), "float16"), ((8, 0), "bfloat16")])
def test_the_presets_compute_in_what_the_card_has(monkeypatch, capability, dtype):
    for name, value in {"is_available": True, "device_count": 1, "get_device_capability": capability}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    assert with_preset({"preset": "7b-24gb"}, "finetune")["weights_dtype"] == dtype
    for name in presets("pretrain"):
        assert {"float16", "bfloat16"} & set(with_preset({"preset": name}, "pretrain").values()) == {dtype}
    for own in ({"device": "cpu"}, {"weights_dtype": "bfloat16"}):
        assert with_preset({"preset": "7b-24gb"} | own, "finetune")["weights_dtype"] == "bfloat16"
    assert (slow_products_note("cuda", "bfloat16", "no") is None) == (dtype == "bfloat16")
