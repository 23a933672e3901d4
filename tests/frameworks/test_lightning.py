import pytest
import torch
from core.support import assert_same
from frameworks.setting import SAVED_AT, STEPS, batch, classes, llama, moved, new_optimizer, weights

import frugal_opt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


def fit(name, folder, steps, resume=None, in_backward=None, find_rate=False, **settings):
    """An epoch ends where the checkpoint is taken, since Lightning does not resume a loader in mid-epoch."""
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = llama()

        def training_step(self, inputs):
            return self.model(**inputs).loss

        def configure_optimizers(self):
            optimizer = new_optimizer(name, self.model)
            if in_backward is not None:
                self.handle = frugal_opt.step_in_backward(optimizer, **in_backward)
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=steps // SAVED_AT, default_root_dir=folder, **quiet, **settings
    )
    batches = [batch(index) for index in range(SAVED_AT * trainer.accumulate_grad_batches)]
    module, loader = Module(), torch.utils.data.DataLoader(batches, batch_size=None)
    if find_rate:
        lightning.pytorch.tuner.Tuner(trainer).lr_find(module, loader, num_training=2, update_attr=False)
    trainer.fit(module, loader, ckpt_path=resume, weights_only=True)
    assert trainer.global_step == steps
    return trainer


def assert_resumes(name, folder, **settings):
    first = fit(name, folder, SAVED_AT, **settings)
    first.save_checkpoint(folder / "saved.ckpt")
    resumed = fit(name, folder, STEPS, resume=folder / "saved.ckpt", **settings).lightning_module
    assert moved(resumed, since=weights(first.lightning_module))
    assert_same(weights(resumed), weights(fit(name, folder, STEPS, **settings).lightning_module))


@classes("GaLore", "AdaGradSNSM")
def test_resumes_with_clipping_and_accumulation(name, tmp_path):
    assert_resumes(name, tmp_path, gradient_clip_val=1.0, accumulate_grad_batches=2)


@classes("Frugal")
def test_step_in_backward(name, tmp_path):
    early, ordinary = (fit(name, tmp_path, STEPS, in_backward=mode).lightning_module for mode in ({}, None))
    assert early.handle.grad_norm > 0
    assert_same(weights(early), weights(ordinary))
    assert_resumes(name, tmp_path, in_backward={"max_grad_norm": 0.5})


def test_step_in_backward_follows_the_scaler(tmp_path):
    precision = pytest.importorskip("lightning.pytorch.plugins").MixedPrecision
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30, backoff_factor=2**-20)
    trainer = fit("LeanAdamW", tmp_path, SAVED_AT, in_backward={}, plugins=precision("16-mixed", "cpu", scaler))
    handle = trainer.lightning_module.handle
    assert (handle.skipped, scaler.get_scale()) == (1, 2**10) and 0.1 < handle.grad_norm < 10


def test_micro_batches_are_those_of_a_plain_loop(tmp_path):
    mode = {"max_grad_norm": 1.0, "micro_batches": 2}
    module = fit("LeanAdamW", tmp_path, SAVED_AT, in_backward=mode, accumulate_grad_batches=2).lightning_module

    optimizer = new_optimizer("LeanAdamW", model := llama())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    frugal_opt.step_in_backward(optimizer, **mode)
    for step in range(SAVED_AT):
        for index in range(2):
            (model(**batch(2 * step + index)).loss / 2).backward()
        optimizer.step()
        scheduler.step()
    assert_same(weights(module), weights(model))


def test_step_in_backward_after_the_rate_finder_and_with_weight_averaging(tmp_path):
    averaging = pytest.importorskip("lightning.pytorch.callbacks").WeightAveraging
    early, ordinary = (
        fit("LeanAdamW", tmp_path, STEPS, in_backward=mode, find_rate=True, callbacks=[averaging()]).lightning_module
        for mode in ({}, None)
    )
    assert early.handle.grad_norm > 0
    assert_same(weights(early), weights(ordinary))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gradient_clip_val": 1.0}, "pass max_grad_norm"),
        ({"gradient_clip_val": 1.0, "gradient_clip_algorithm": "value"}, "pass max_grad_norm"),
        ({"accumulate_grad_batches": 2}, "To accumulate gradients"),
    ],
)
def test_step_in_backward_refuses_lightnings_clipping_and_accumulation(tmp_path, settings, message):
    with pytest.raises(RuntimeError, match=message):
        fit("LeanAdamW", tmp_path, STEPS, in_backward={}, **settings)
