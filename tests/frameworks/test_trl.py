"""TRL's SFT, DPO and GRPO trainers, with `configure_trainer`."""

import pytest
from core.support import assert_same
from frameworks.setting import classes, llama, moved, options_for, weights
from frameworks.test_trainer import assert_resumes, logged

import frugal_opt

trl = pytest.importorskip("trl")

ROWS = {
    "SFT": lambda number: {"prompt": f"{number} and one:", "completion": f" {number + 1}"},
    "DPO": lambda number: {"prompt": f"{number} and one:", "chosen": f" {number + 1}", "rejected": " none"},
    "GRPO": lambda number: {"prompt": f"{number} and one:"},
}


def kinds(*quick, among=ROWS):
    return pytest.mark.parametrize(
        "kind", [k if k in quick else pytest.param(k, marks=pytest.mark.slow) for k in among]
    )


def high_tokens(completion_ids, **_):
    return [sum(ids) / 1000 for ids in completion_ids]


def configured(kind, folder, name="LeanAdamW", in_backward=False, **arguments):
    from datasets import Dataset
    from recipes.chat_helpers import byte_tokenizer

    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 1}
    defaults = {"max_steps": 4, "save_steps": 3, "per_device_train_batch_size": 2, "learning_rate": 3e-3}
    defaults |= {"logging_steps": 1, "use_cpu": True, "bf16": False, "disable_tqdm": True, "report_to": []}
    parts = {"train_dataset": Dataset.from_list([*map(ROWS[kind], range(16))]), "processing_class": tokenizer}
    if kind == "DPO":
        parts["ref_model"] = llama(**sizes)
    if kind == "GRPO":
        defaults |= {"num_generations": 2, "max_completion_length": 3}
        parts["reward_funcs"] = high_tokens
    args = getattr(trl, f"{kind}Config")(str(folder), **defaults | arguments)
    trainer = getattr(trl, f"{kind}Trainer")(llama(**sizes), args=args, **parts)
    frugal_opt.configure_trainer(trainer, name, step_in_backward=in_backward, **options_for(name))
    return trainer


def gradients_held(trainer):
    """Fills with the number of gradients alive as each backward pass ends."""
    held, step = [], trainer.training_step

    def training_step(*args):
        loss = step(*args)
        held.append(sum(param.grad is not None for param in trainer.model.parameters()))
        return loss

    trainer.training_step = training_step
    return held


@kinds("SFT", "DPO", "GRPO")
@classes("LeanAdamW")
def test_resumes_with_accumulation(kind, name, tmp_path):
    assert_resumes(lambda folder: configured(kind, folder, name, gradient_accumulation_steps=2), tmp_path)


@kinds("GRPO")
@classes("LeanAdamW")
def test_step_in_backward_equals_the_ordinary_mode(kind, name, tmp_path):
    arguments = {"max_grad_norm": 0, "save_strategy": "no"} | ({"steps_per_generation": 2} if kind == "GRPO" else {})
    (ordinary := configured(kind, tmp_path, name, **arguments)).train()
    early = configured(kind, tmp_path, name, in_backward=True, **arguments)
    start, held = weights(early.model), gradients_held(early)
    early.train()
    assert held == [0] * 4 and moved(early.model, since=start)
    assert_same(weights(early.model), weights(ordinary.model))
    assert logged(early, "grad_norm") == pytest.approx(logged(ordinary, "grad_norm"), rel=1e-5)


@kinds("DPO", among=("SFT", "DPO"))
@classes("LeanAdamW")
def test_micro_batches_hold_no_gradient_and_resume(kind, name, tmp_path):
    held = []

    def make(folder):
        trainer = configured(kind, folder, name, in_backward=True, gradient_accumulation_steps=2)
        held.append(gradients_held(trainer))
        return trainer

    if name == "LeanMuon":
        with pytest.raises(ValueError, match=r"orthogonalised.*LeanAdamW"):
            make(tmp_path).train()
    else:
        assert_resumes(make, tmp_path)
        assert held == [[0] * 8, [0] * 2]


def test_grpo_refuses_micro_batches_and_its_remedy_corrects_for_moved_weights(tmp_path):
    with pytest.raises(ValueError, match="gradient_accumulation_steps=1 and steps_per_generation=2"):
        configured("GRPO", tmp_path, in_backward=True, gradient_accumulation_steps=2)

    def keeps_the_generating_policy(**arguments):
        (trainer := configured("GRPO", tmp_path, max_steps=1, save_strategy="no", **arguments)).train()
        return "old_per_token_logps" in trainer._buffered_inputs[1]

    assert keeps_the_generating_policy(in_backward=True, steps_per_generation=2)
    assert not keeps_the_generating_policy(gradient_accumulation_steps=2), "the refusal may no longer be needed"
