"""Whole programs that train with given settings, one for a plain loop and one for Trainer."""

from frugal_opt.reports.estimate.costs import FUSED_ADAMW
from frugal_opt.reports.estimate.estimator import Option
from frugal_opt.reports.estimate.workload import Workload


def programs(option: Option, model_class: str) -> dict[str, str]:
    """Each under its heading. A first comment names what the user has to supply."""
    workload = option.workload
    given = "# `checkpoint` is your model's name or folder. {} has `input_ids` and `labels` of {} tokens."
    batch, row = f"{workload.batch_size} x {workload.seq_len}", workload.seq_len
    needs_ours = option.optimizer != FUSED_ADAMW or workload.chunked_loss
    plain = f"transformers.{model_class}.from_pretrained(checkpoint"
    packed = f'frugal_opt.load_packed(checkpoint, transformers.{model_class}, device="{workload.device}"'
    start = {
        f"# Start it with torchrun --nproc-per-node {workload.shards}.": workload.shards > 1,
        f"import {'frugal_opt, ' * needs_ours}torch, transformers": True,
        # A cast after loading would round the rotary frequencies too.
        f"model = {packed if workload.pack_weights else plain}, dtype={workload.weight_dtype})": True,
        "model.config.use_cache = False": True,
        "frugal_opt.chunk_loss(model)": workload.chunked_loss,
    }
    found = {"In a plain loop": _joined({given.format("Each of `batches`", batch): True} | start | _loop(option))}
    if workload.shards == 1 or workload.device != "cpu":  # on CPUs, Trainer takes DDP in place of FSDP2
        start = {given.format("Each row of `dataset`", row): True} | start
        found["With Trainer"] = _joined(start | _trainer(option))
    return found


def _joined(lines: dict[str, bool]) -> str:
    return "\n".join(line for line, is_needed in lines.items() if is_needed)


def _keywords(workload: Workload) -> str:
    return f', state_dtype="{workload.state_dtype}"' if workload.state_dtype else ""


def _loop(option: Option) -> dict[str, bool]:
    workload, passes = option.workload, option.workload.grad_accumulation
    optimizer = f"frugal_opt.{option.optimizer}(model, lr={workload.lr:g}{_keywords(workload)})"
    if option.optimizer == FUSED_ADAMW:
        optimizer = f"torch.optim.AdamW(model.parameters(), lr={workload.lr:g}, fused=True)"
    micro_batches = f", micro_batches={passes}" * (passes > 1)
    is_mixed, is_sharded, inner = workload.dtype == "mixed", workload.shards > 1, "    " * (1 + (passes > 1))
    is_scaled = workload.dtype == "float16" and workload.step_in_backward  # GradScaler refuses other float16 gradients
    loss = f"loss / {passes}" if passes > 1 else "loss"
    return {
        "model.gradient_checkpointing_enable()": workload.activation_checkpointing,
        "from torch.distributed.fsdp import fully_shard": is_sharded,
        "for part in reversed([*model.modules()]):": is_sharded,
        "    if part is model or isinstance(part, transformers.GradientCheckpointingLayer):": is_sharded,
        "        fully_shard(part)": is_sharded,
        "model.train()" if is_sharded else f'model.to("{workload.device}").train()': True,
        f"optimizer = {optimizer}": True,
        f"frugal_opt.step_in_backward(optimizer, max_grad_norm=1.0{micro_batches})": workload.step_in_backward,
        f'scaler = torch.amp.GradScaler("{workload.device}")': is_scaled,
        "for count, batch in enumerate(batches, 1):" if passes > 1 else "for batch in batches:": True,
        "    batch = {name: value.to(model.device) for name, value in batch.items()}": workload.device != "cpu",
        f'    with torch.autocast("{workload.device}", torch.bfloat16):': is_mixed,
        f"{'    ' * (1 + is_mixed)}loss = model(**batch).loss": True,
        f"    {'scaler.scale' * is_scaled}({loss}).backward()".replace(" (loss)", " loss"): True,
        f"    if count % {passes} == 0:": passes > 1,
        f"{inner}torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)": not workload.step_in_backward,
        f"{inner}scaler.step(optimizer)\n{inner}scaler.update()" if is_scaled else f"{inner}optimizer.step()": True,
        f"{inner}optimizer.zero_grad()": True,
    }


def _trainer(option: Option) -> dict[str, bool]:
    workload = option.workload
    arguments = {
        f"learning_rate={workload.lr:g}": True,
        f"per_device_train_batch_size={workload.batch_size}": True,
        f"gradient_accumulation_steps={workload.grad_accumulation}": workload.grad_accumulation > 1,
        "gradient_checkpointing=True": workload.activation_checkpointing,
        "bf16=True": workload.dtype == "mixed",
        "fp16=True": workload.dtype == "float16" and workload.step_in_backward,
        "use_cpu=True": workload.device == "cpu",
        'fsdp=True, fsdp_config={"version": 2}': workload.shards > 1,
    }
    options = _keywords(workload) + ", step_in_backward=True" * workload.step_in_backward
    return {
        'args = transformers.TrainingArguments(\n    "run",': True,
        **{f"    {argument},": is_needed for argument, is_needed in arguments.items()},
        ")": True,
        "trainer = transformers.Trainer(model, args, train_dataset=dataset)": True,
        f"frugal_opt.configure_trainer(trainer, frugal_opt.{option.optimizer}{options})": (
            option.optimizer != FUSED_ADAMW  # which is Trainer's default
        ),
        "trainer.train()": True,
    }
