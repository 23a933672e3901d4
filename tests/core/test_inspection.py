"""`describe` foretells the state, and `state_bytes` counts it."""

from types import SimpleNamespace

import pytest
import torch
from core.support import assert_same, build, every_variant, new_model, snapshot, train

import frugal_opt


@every_variant
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_forecast_is_what_gets_allocated(name, options, dtype):
    model = new_model(dtype)
    optimizer = build(name, model, **options)
    before, description = snapshot(optimizer), frugal_opt.describe(optimizer)
    assert_same(snapshot(optimizer), before)
    train(optimizer, 1)
    for row, (label, param) in zip(description.parameters, model.named_parameters(), strict=True):
        tensors = [value for value in optimizer.state[param].values() if value.ndim]
        assert row.state_bytes == sum(tensor.untyped_storage().nbytes() for tensor in tensors)
        assert (row.name, row.shape) == (label, param.shape)
        assert any(line.startswith(label) and row.role in line for line in description.splitlines())
    assert description.state_bytes == frugal_opt.state_bytes(optimizer) < 2 * sum(p.nbytes for p in model.parameters())


def test_other_optimizers_are_counted_but_not_described():
    model = new_model()
    adamw = train(torch.optim.AdamW(model.parameters()), 1)
    assert frugal_opt.state_bytes(adamw) == sum(2 * param.nbytes + 4 for param in model.parameters())
    with pytest.raises(TypeError, match="AdamW"):
        frugal_opt.describe(adamw)
    with pytest.raises(TypeError, match="LanguageModel"):
        frugal_opt.state_bytes(model)


def test_foreign_state_counts_as_what_it_holds():
    optimizer = torch.optim.SGD([param := torch.zeros(1000)])
    shared, sparse = torch.zeros(10), torch.eye(1000)[0].to_sparse()
    optimizer.state[param] = {"twice": [shared, shared], "helper": SimpleNamespace(basis=torch.zeros(5)), "few": sparse}
    assert frugal_opt.state_bytes(optimizer) == 4 * 10 + 4 * 5 + (8 + 4)


def test_the_guards_are_shown_where_they_act():
    def methods(name, **options):
        return {row.name: row.method for row in frugal_opt.describe(build(name, new_model(), **options)).parameters}

    lean = methods("LeanAdamW")
    assert lean["layers.0.2.weight"] == (
        "Nesterov in rank 2 (tracking), SGD on the rest, step size per 40 values, column and subset guard, up to 4 lr"
    )
    assert lean["embed.weight"] == "SGD, step size per 32 values, column guard, up to 30 lr"
    assert lean["layers.0.2.bias"] == "Adam"
    assert "guard" not in str([methods("AdamSN"), methods("LeanAdamW", subset=1)["layers.0.2.weight"]])


def llama(width=2048, mlp=5461, vocabulary=32_000, layers=24, keys=2048, dtype=torch.float32):
    attention = [(width, width), (keys, width), (keys, width), (width, width)]
    layer = [*attention, (mlp, width), (mlp, width), (width, mlp), (width,), (width,)]
    shapes = [(vocabulary, width), *layer * layers, (width,), (vocabulary, width)]
    return [torch.nn.Parameter(torch.empty(shape, dtype=dtype, device="meta")) for shape in shapes]


def test_lean_keeps_within_its_sizes():
    small, large = llama(), llama(4096, 14_336, 128_256, 32, 1024, torch.bfloat16)
    assert sum(param.numel() for param in large) == 8_030_261_248  # Llama-3-8B
    assert frugal_opt.describe(frugal_opt.LeanAdamW(small)).state_bytes <= 0.4 * sum(param.numel() for param in small)
    assert frugal_opt.describe(frugal_opt.LeanAdamW(large)).state_bytes <= 1.4e9


@pytest.mark.parametrize(
    ("name", "options", "bytes_each"),
    [
        ("PartitionedOptimizer", {}, 8.00),
        ("AdamSN", {}, 4.20),
        ("GaLore", {"rank": 512}, 3.11),
        ("Frugal", {"density": 0.25}, 2.59),
        ("AdamSNSM", {"rank": 512}, 1.87),
        ("Frugal", {"density": 0}, 0.78),
        ("LeanAdamW", {}, 0.37),
    ],
    ids=str,
)
def test_state_at_llama_1b(name, options, bytes_each):
    params = llama()
    total = frugal_opt.describe(getattr(frugal_opt, name)(params, **options)).state_bytes
    assert round(total / sum(param.numel() for param in params), 2) == bytes_each


def rates(optimizer):
    return {row.role: (row.rate, row.remainder_rate) for row in frugal_opt.describe(optimizer).parameters}


def test_each_roles_rate_is_shown_and_the_boost_is_foretold():
    model = new_model()
    optimizer = frugal_opt.LeanAdamW(model, lr=0.01)
    expected = {"embedding": (None, 0.02), "matrix": (0.004, 0.01), "dense": (0.01, None), "head": (0.002, 0.02)}
    assert rates(optimizer) == expected
    lines = [line.split() for line in frugal_opt.describe(optimizer).splitlines()]
    assert ["head", "1", "1.00e-02", "2.00e-03", "2.00e-02"] in lines
    assert rates(train(optimizer, 1)) == expected

    optimizer.param_groups[0]["lr"] = 0.02
    optimizer.state[model.embed.weight]["step"].fill_(449)  # the boost has faded to two thirds
    assert rates(optimizer)["embedding"] == (None, pytest.approx(0.02 * 2 * 2 / 3))


def test_a_trained_table_is_foretold_no_boost_and_an_unread_one_a_bound():
    model = new_model()
    with torch.no_grad():
        model.embed.weight += 3 * model.embed.weight[:, :1].clone()
    assert rates(frugal_opt.LeanAdamW(model, lr=0.01))["embedding"] == (None, 0.01)
    assert "up to 8.00e-02" in frugal_opt.describe(frugal_opt.LeanAdamW(llama(layers=2), lr=0.01))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamSN", {"subset_reduction": "sum"}),
        ("GaLore", {"projection": "columns", "rank": 1.0}),
        ("Frugal", {"density": 0, "state_free_lr_scale": 0.1}),
    ],
    ids=str,
)
def test_the_rate_is_how_far_a_gradient_of_ones_moves_a_weight(name, options):
    param = torch.zeros(64, 36, requires_grad=True)
    optimizer = getattr(frugal_opt, name)([param], lr=0.01, **options)
    (rate,) = filter(None, rates(optimizer)["matrix"])
    param.grad = torch.ones_like(param)
    optimizer.step()
    assert rate != 0.01
    torch.testing.assert_close(param, torch.full_like(param, -rate))
