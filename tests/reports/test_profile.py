import pytest
import torch
from torch import nn

import frugal_opt

WIDTH, BATCH = 96, 32
MATRIX = 4 * WIDTH * WIDTH


def mlp(device="cpu"):
    torch.manual_seed(0)
    layers = [part for _ in range(4) for part in (nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh())]
    return nn.Sequential(*layers).to(device)


def train(model, optimizer, steps, batch=BATCH):
    for _ in range(steps):
        model(torch.randn(batch, WIDTH, device=model[0].weight.device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def measured(model, optimizer, count=2, **options):
    with frugal_opt.profile(model, optimizer, quiet=True, **options) as memory:
        train(model, optimizer, count)
    return memory


def labels(memory):
    return [(step.number, step.label) for step in memory.steps]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, frugal_opt.GaLore, frugal_opt.LeanAdamW])
def test_each_part_is_what_it_holds(kind, device):
    model = mlp(device)
    optimizer = kind(model.parameters(), lr=1e-3)
    largest = measured(model, optimizer).largest
    assert largest.weights == largest.gradients == 4 * MATRIX
    # A GPU's allocator rounds each block up.
    assert largest.state == pytest.approx(frugal_opt.state_bytes(optimizer), abs=0 if device == "cpu" else 12 * 512)
    if device == "cpu":  # the input and four outputs, and a few of their size for the loss
        assert 5 <= largest.activations / (4 * BATCH * WIDTH) < 11


@pytest.mark.gpu
def test_the_peak_on_a_gpu_is_torchs_own():
    model = mlp("cuda")
    torch.cuda.reset_peak_memory_stats()
    assert measured(model, frugal_opt.GaLore(model)).peak_bytes == torch.cuda.max_memory_allocated()


def test_a_block_that_lives_for_a_moment_sets_the_peak():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.register_step_post_hook(lambda *_: torch.empty(10**7, dtype=torch.uint8))
    assert measured(model, optimizer).at_peak == (4 * MATRIX, 4 * MATRIX, 0, 0, 10**7, 0)


def test_the_next_refresh_is_awaited_and_shows_its_scratch_space():
    model = mlp()
    memory = measured(model, frugal_opt.GaLore(model, update_gap=6), count=15)
    assert labels(memory) == [(1, "refresh"), (2, ""), (7, "refresh")]
    ordinary, refresh = (max(moment.usage.scratch for moment in step.moments) for step in memory.steps[1:])
    assert refresh > ordinary
    assert refresh >= 3 * 8 * WIDTH * WIDTH  # the float64 solver's own workspace is seen too


def test_a_change_of_block_is_a_refresh_and_frees_the_old_state():
    model = mlp()
    memory = measured(model, frugal_opt.BAdam(model, update_gap=4, freeze_inactive=True), count=9)
    assert labels(memory) == [(1, ""), (2, ""), (4, "refresh")]
    assert (memory.largest.state, memory.largest.gradients) == (2 * MATRIX, MATRIX)


@pytest.mark.parametrize("kind", [frugal_opt.GaLore, frugal_opt.Frugal])
def test_a_refresh_out_of_reach_is_named_or_forced(kind):
    model = mlp()
    optimizer = kind(model)
    train(model, optimizer, 1)
    with pytest.warns(UserWarning, match=r"No refresh was measured.* 19[78] steps away"):
        assert measured(model, optimizer).notes
    assert labels(measured(model, optimizer, force_refresh=True)) == [(1, ""), (2, "refresh")]


@pytest.mark.parametrize("in_backward", [False, True])
def test_training_is_unchanged_and_nothing_is_left_behind(in_backward):
    def run(profiled):
        model = mlp()
        optimizer = frugal_opt.LeanAdamW(model, update_gap=3)
        if in_backward:
            frugal_opt.step_in_backward(optimizer)
        (measured if profiled else train)(model, optimizer, 6)
        weight = model[0].weight
        hooks = (weight._backward_hooks, weight._post_accumulate_grad_hooks, optimizer._optimizer_step_post_hooks)
        return model.state_dict(), torch.get_rng_state(), [len(each or ()) for each in hooks]

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)
    assert not torch.autograd._profiler_enabled()


@pytest.mark.parametrize(("bound", "held"), [(0, 1), (1.5, 2)])
def test_stepping_in_backward_holds_a_bucket_and_one_gradient(bound, held, bucket_bytes):
    bucket_bytes(bound * MATRIX)
    model = mlp()
    optimizer = frugal_opt.GaLore(model)
    frugal_opt.step_in_backward(optimizer)
    memory = measured(model, optimizer)
    assert memory.setup.in_backward
    assert (memory.largest.gradients, memory.largest.state) == (held * MATRIX, frugal_opt.state_bytes(optimizer))
    assert memory.largest.scratch > 6 * MATRIX > memory.largest.activations


def test_gradients_from_before_the_start_are_freed_when_they_are():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    model(torch.ones(WIDTH)).sum().backward()
    with frugal_opt.profile(model, optimizer, quiet=True) as memory:
        optimizer.zero_grad()
        train(model, optimizer, 1, batch=2000)
    assert memory.steps[0].moments[0].usage.gradients == memory.largest.gradients == 4 * MATRIX
    assert memory.at_peak.gradients < 4 * MATRIX


@pytest.mark.parametrize("by_name", [False, True])
def test_a_closures_forward_pass_is_not_scratch(by_name):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())

    def closure():
        model(torch.ones(2000, WIDTH)).sum().backward()
        return "loss"

    with frugal_opt.profile(model, optimizer, quiet=True) as memory:
        assert (optimizer.step(closure=closure) if by_name else optimizer.step(closure)) == "loss"
    assert memory.largest.scratch < MATRIX < memory.largest.activations


def test_tied_and_sparse_tensors_are_counted_once():
    table = nn.Embedding(1000, WIDTH, sparse=True)
    model = nn.ModuleList([table, table])
    optimizer = torch.optim.SparseAdam(model.parameters())
    with frugal_opt.profile(model, optimizer, quiet=True) as memory:
        table(torch.arange(10)).square().sum().backward()
        optimizer.step()
    assert (memory.largest.weights, memory.largest.state) == (table.weight.nbytes, 2 * table.weight.nbytes)
    assert 0 < memory.largest.gradients < table.weight.nbytes / 10


def test_it_prints_a_table_and_writes_the_page_even_after_an_error(tmp_path, capsys):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(torch.OutOfMemoryError), frugal_opt.profile(model, optimizer, html=tmp_path / "page.html"):
        train(model, optimizer, 1)
        model(torch.ones(5000, WIDTH))
        raise torch.OutOfMemoryError
    for text in (capsys.readouterr().out, (tmp_path / "page.html").read_text()):
        assert "step 2 (unfinished)" in text
        assert "activations take" in text
    assert not torch.autograd._profiler_enabled()


def test_misuse_gets_a_reason(tmp_path):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(TypeError, match="needs the model"):
        measured(optimizer, model)
    with pytest.raises(ValueError, match="steps=0"):
        measured(model, optimizer, steps=0)
    with pytest.raises(ValueError, match="no folder"):
        measured(model, optimizer, html=tmp_path / "nowhere" / "page.html")
    with pytest.raises(ValueError, match="frugal-opt memory"):
        measured(on_meta := mlp("meta"), torch.optim.SGD(on_meta.parameters()))
    with pytest.warns(UserWarning, match="no whole step"), frugal_opt.profile(model, optimizer, quiet=True) as memory:
        with pytest.raises(RuntimeError, match="one profiler at a time"):
            measured(model, optimizer)
        with pytest.raises(RuntimeError, match="after its `with` block"):
            _ = memory.peak_bytes


def test_a_users_profiler_between_recordings_is_left_alone():
    model = mlp()
    optimizer = frugal_opt.GaLore(model, update_gap=3)
    with frugal_opt.profile(model, optimizer, quiet=True) as memory:
        train(model, optimizer, 2)
        with torch.autograd.profiler.profile() as theirs:
            train(model, optimizer, 2)
        train(model, optimizer, 3)
    assert any(event.name == "aten::tanh" for event in theirs.function_events)
    assert labels(memory) == [(1, "refresh"), (2, ""), (7, "refresh")]


def test_a_users_profiler_that_takes_over_costs_the_profile_but_not_the_run():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.warns(UserWarning, match="Another profiler"), frugal_opt.profile(model, optimizer) as memory:
        with torch.autograd.profiler.profile() as theirs:
            train(model, optimizer, 3)
        train(model, optimizer, 1)
    assert sum(event.name == "aten::tanh" for event in theirs.function_events) == 12
    assert not memory.steps
    assert not torch.autograd._profiler_enabled()
