"""`step_in_backward` as a keyword of every class, for tools that build an optimizer from a configuration."""

import copy
import pickle
import types

import pytest
from core.support import assert_same, build, every_class, new_model, snapshot

import frugal_opt


def train(model, optimizer, passes=1):
    for _ in range(2):
        for _ in range(passes):
            (model.loss() / passes).backward()
            assert all(param.grad is None for param in model.parameters())
        optimizer.step()
    return snapshot(optimizer)


@every_class
def test_equals_the_function(name):
    by_keyword, by_function = new_model(), new_model()
    optimizer = build(name, by_function)
    assert optimizer.backward_handle is None
    assert frugal_opt.step_in_backward(optimizer) is optimizer.backward_handle
    assert_same(train(by_keyword, build(name, by_keyword, step_in_backward=True)), train(by_function, optimizer))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
def test_a_copy_goes_on_as_the_original_does_until_the_handle_is_removed(duplicate):
    arguments = types.MappingProxyType({"max_grad_norm": 0.01, "micro_batches": 2})
    optimizer = build("LeanAdamW", model := new_model(), step_in_backward=arguments)
    train(model, optimizer, passes=2)
    twins = duplicate(duplicate((model, optimizer)))
    assert_same(train(*twins, passes=2), train(model, optimizer, passes=2))
    optimizer.backward_handle.remove()
    assert optimizer.backward_handle is None and duplicate(optimizer).backward_handle is None


def test_bad_values_are_named():
    with pytest.raises(ValueError, match="step_in_backward='false' is not allowed"):
        build("LeanAdamW", new_model(), step_in_backward="false")
    with pytest.raises(TypeError, match="Did you mean 'max_grad_norm'"):
        build("LeanAdamW", new_model(), step_in_backward={"max_norm": 1.0})
    with pytest.raises(ValueError, match="no option step_in_backward=True"):
        build("LeanAdamW", [{"params": new_model().parameters(), "step_in_backward": True}])
