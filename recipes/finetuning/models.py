"""Loads the pretrained model, chooses what of it is trained, and saves the result."""

import functools
import hashlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

import frugal_opt
from common import storage
from common.errors import InputError

from .chat_data import stop_ids
from .settings import Settings
from .task import Task

_PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")


class _SavedAsLoaded(transformers.GenerationConfig):
    """transformers loads a `temperature` without `do_sample`, and refuses to save it once any option has changed."""

    def validate(self, strict: bool = False, *arguments: Any, **keywords: Any) -> None:
        super().validate(False, *arguments, **keywords)


def load_model(task: Task, settings: Settings, checkpoint: Path | None = None) -> tuple[Any, str | None]:
    """Ready to train. With LoRA it also returns a digest of the weights below, which no checkpoint holds."""
    # Trainer would load a checkpoint by its tensors' names, and lose those that are saved under others, as experts are.
    source = checkpoint if checkpoint and not settings.lora_rank else settings.model_name
    model, new = _pretrained(task, settings, str(source))
    is_new_end = task.end_id is not None and task.end_id not in stop_ids(model.generation_config)
    if is_new_end:  # a base model's own end token may not be the template's
        model.generation_config.eos_token_id = [*stop_ids(model.generation_config), task.end_id]
    if model.can_generate():
        model.generation_config = _SavedAsLoaded.from_dict(model.generation_config.to_dict())
    inner, digest = model, None
    if settings.lora_rank:
        content = hashlib.sha256()
        for param in (param for name, param in model.named_parameters() if name not in new):
            content.update(param.detach().flatten().view(torch.uint8).numpy().data)
        model, digest = _adapted(model, task, settings, checkpoint, new, is_new_end), content.hexdigest()
    _freeze(model, settings.freeze)
    if settings.chunked_loss and settings.generates:
        try:
            frugal_opt.chunk_loss(inner)
            collate = task.collator
            task.collator = lambda rows: collate(rows) | {"skip_logits": True}  # in a validation too
        except ValueError as error:  # a preset asks for it whatever the model, and only the memory differs
            print(f"Note: {error} The run goes on with the ordinary loss, which holds all the logits.")
    return model, digest


def _pretrained(task: Task, settings: Settings, source: str) -> tuple[Any, set[str]]:
    """Also the names of the weights that `source` lacks, such as a new head's."""
    sees = type(task.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not task.is_older
    auto_class: Any = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    auto_class = auto_class if settings.generates else transformers.AutoModelForSequenceClassification
    if quantization := getattr(task.config, "quantization_config", None):
        if quantization.get("quant_method") not in ("mxfp4", "fp8"):
            raise InputError(f"--model {settings.model_name} is quantized, and cannot be trained. Take the original.")
        task.config.quantization_config = quantization | {"dequantize": True}
        if source != settings.model_name:
            del task.config.quantization_config
    # Or transformers would fetch binaries from the hub and run them, and ask the hub to convert a model's files.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "YES")
    options: dict[str, Any] = {"use_kernels": False, "attn_implementation": None, "trust_remote_code": False}
    options |= {"config": task.config, "dtype": getattr(torch, settings.weights_dtype), "output_loading_info": True}

    def freeze(model: Any, parts: Sequence[str] = ()) -> None:
        if sees and settings.generates:  # text gives the vision tower no gradient
            model.requires_grad_(False)
            for part in (model.get_decoder(), model.get_output_embeddings()):
                part.requires_grad_(True)
        _freeze(model, parts)

    load = auto_class.from_pretrained
    if settings.pack_weights:
        early = functools.partial(freeze, parts=settings.freeze)
        load = functools.partial(frugal_opt.load_packed, model_class=auto_class, device=settings.device, freeze=early)
    try:  # a head for another number of labels is replaced
        model, found = load(source, ignore_mismatched_sizes=not settings.generates, **options)
    except (OSError, ValueError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]  # the rest lists every kind of model
        raise InputError(f"Cannot load --model {source} for --task {settings.task}: {reason}") from error
    if quantization:  # or transformers 5.17 quantizes it again as it saves, and leaves that out of the config
        vars(model).pop("_weight_conversions", None)
    new = {*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])}
    if new and source != settings.model_name:
        raise InputError(f"Cannot resume: {source} has no weights for {min(new)}. Has --model changed? Restore it.")
    freeze(model)
    transformers.logging.disable_progress_bar()
    return model, new


def _adapted(model: Any, task: Task, settings: Settings, checkpoint: Path | None, new: set[str], new_end: bool) -> Any:
    """LoRA on every linear layer. What the pretrained model never learnt is trained in full."""
    import peft

    if checkpoint:
        return peft.PeftModel.from_pretrained(model, checkpoint, is_trainable=True, torch_device="cpu")
    frozen = [name.removesuffix(".weight") for name, param in model.named_parameters() if not param.requires_grad]
    config = peft.LoraConfig(
        task_type="CAUSAL_LM" if settings.generates else "SEQ_CLS",
        r=settings.lora_rank,
        lora_alpha=2 * settings.lora_rank,
        target_modules="all-linear",
        exclude_modules=frozen or None,
        modules_to_save=sorted({name.rpartition(".")[0] for name in new}) or None,
    )
    if task.end_id is not None:
        names = {layer: name for name, layer in model.named_modules()}
        ends = [model.get_input_embeddings(), model.get_output_embeddings()]
        norms = [layer.weight.detach().norm(dim=1) for layer in ends]
        # No adapter of the layers can point at a token whose row was never trained.
        if new_end or settings.chat_template or any(each[task.end_id] < each.median() / 2 for each in norms):
            config.trainable_token_indices = {names[layer]: list(task.control_ids) for layer in ends}
    return peft.get_peft_model(model, config)


def _freeze(model: Any, parts: Sequence[str]) -> None:
    """A part is whole words of a parameter's name, so layer.1 does not reach layer.10."""
    named = list(model.named_parameters(remove_duplicate=False))
    for part in parts:
        if not (found := [param for name, param in named if f".{part.strip('.')}." in f".{name}."]):
            examples = ", ".join(name for name, _ in named[:: max(1, len(named) // 4)])
            raise InputError(f"--freeze {part} is in no parameter's name. The names are like these: {examples}.")
        for param in found:
            param.requires_grad_(False)
    if not any(param.requires_grad for _, param in named):
        raise InputError("--freeze leaves nothing to train. Name fewer parts.")


def save_model(model: Any, task: Task, settings: Settings, folder: Path, replaces: bool = False) -> None:
    """With its tokenizer and its processor's files. A model with adapters is saved as those."""
    with storage.atomic(folder) as partial:
        # Trainer has turned the cache off, which would make the saved model generate slowly.
        model.config.use_cache = getattr(task.config.get_text_config(), "use_cache", True)
        model.save_pretrained(partial)
        model.config.use_cache = False
        task.tokenizer.save_pretrained(partial)
        if model.can_generate():
            model.generation_config.save_pretrained(partial)
        own_template = () if task.has_new_template else ("chat_template.json",)
        for name in (*_PROCESSOR_FILES, *own_template) if task.config.sub_configs else ():
            if path := cached_file(settings.model_name, name, _raise_exceptions_for_missing_entries=False):
                shutil.copyfile(path, partial / name)
        if replaces:
            storage.remove_files(folder, [path.name for path in partial.iterdir()])


def save_result(model: Any, task: Task, settings: Settings, run: Path) -> None:
    if settings.lora_rank:
        save_model(model, task, settings, run / "adapter")
        model = model.cpu().float().merge_and_unload()  # 16-bit weights would round most of the change away
    save_model(model, task, settings, run / "model")
