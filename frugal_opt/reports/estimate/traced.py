"""Any transformers model: built on the meta device, and run on fake tensors to see what its forward pass keeps."""

import copy
import functools
import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.modules.module import register_module_module_registration_hook
from torch.overrides import TorchFunctionMode

from frugal_opt.interop.chunked_loss import obstacle_to_chunking
from frugal_opt.interop.model_shapes import PUBLISHED
from frugal_opt.reports.estimate.config_checks import checked_config
from frugal_opt.reports.estimate.llama import Llama
from frugal_opt.reports.estimate.skeleton import TokenBytes, layers_of
from frugal_opt.reports.estimate.workload import Workload

# Each architecture has its own names for how many parts it has, so no check of the config can know them all.
MOST_MODULES = 100_000


class _FusedAttention(TorchFunctionMode):
    """Keeps what a GPU's fused attention would.

    With dropout a CPU keeps the whole matrix of scores. And transformers spells out the causal mask for fake tensors.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.scaled_dot_product_attention and len(args) == 3:
            mask = kwargs.get("attn_mask")
            is_bias = mask is not None and mask.is_floating_point()
            kwargs = kwargs | {"dropout_p": 0.0, "attn_mask": mask if is_bias else None}
        return func(*args, **kwargs)


class _Watched:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self.was_called = function, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.was_called = True
        return self._function(*args, **kwargs)


class Traced:
    def __init__(self, model: str) -> None:
        self.name, self.config = model, checked_config(model, PUBLISHED)
        self.notes: list[str] = []
        self._token_bytes: dict[tuple[str, int], TokenBytes] = {}
        self._has_own_loss = False  # as a trace has shown. `chunk_loss` replaces only transformers' usual one

    def module(self, workload: Workload) -> nn.Module:
        import transformers

        config = copy.deepcopy(self.config)
        config.use_cache = False
        declared = getattr(transformers, str((config.architectures or [""])[0]), None)
        kinds = (transformers.AutoModelForCausalLM, transformers.AutoModelForSeq2SeqLM, transformers.AutoModel)
        built = itertools.count(1)

        def count(*_: Any) -> None:
            if next(built) > MOST_MODULES:
                raise ValueError(f"it has more than {MOST_MODULES:,} modules. Check its numbers of layers and experts.")

        try:
            with torch.device("meta"), register_module_module_registration_hook(count):
                if declared is not None:
                    return declared._from_config(config, dtype=workload.weight_dtype)
                kind = next((kind for kind in kinds if type(config) in kind._model_mapping), kinds[-1])
                return kind.from_config(config, dtype=workload.weight_dtype, trust_remote_code=False)
        except Exception as error:  # each architecture checks its config in its own way
            raise ValueError(f"transformers cannot build the model {self.name!r}: {error}") from error

    @functools.cached_property
    def _sample(self) -> Any:
        return self.module(Workload())

    @property
    def model_class(self) -> str:
        return type(self._sample).__name__

    @property
    def can_chunk_loss(self) -> bool:
        if not self._token_bytes:
            self.token_bytes(Workload(seq_len=8))
        return not self._has_own_loss and obstacle_to_chunking(self._sample) is None

    def token_bytes(self, workload: Workload) -> TokenBytes:
        key = workload.dtype, workload.seq_len
        if key not in self._token_bytes:
            self._token_bytes[key] = self._find_token_bytes(workload)
        return self._token_bytes[key]

    def _find_token_bytes(self, workload: Workload) -> TokenBytes:
        config = self.config.get_text_config()
        width = getattr(config, "hidden_size", None)
        if not isinstance(width, int) or not getattr(config, "vocab_size", None):
            self._note("This is no language model, so activations are left out. frugal_opt.profile measures them.")
            return TokenBytes(0, 0, 0, 0, 0, 0, 0, 0)
        mlp = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
        mlp = (mlp if isinstance(mlp, int) else 4 * width) * (getattr(config, "num_experts_per_tok", None) or 1)
        like_llama = Llama(width, mlp, 1, 1, config.vocab_size).token_bytes(workload)
        try:
            return self._trace(workload, like_llama)
        except Exception:  # routing among experts, for one, needs real values
            self._note(
                "This model cannot run without real values, so its activations are those of a LLaMA of its size. "
                "frugal_opt.profile measures them."
            )
            return like_llama

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _trace(self, workload: Workload, like_llama: TokenBytes) -> TokenBytes:
        model: Any = self.module(workload).train()
        has_head = model.get_output_embeddings() is not None
        length = min(workload.seq_len, getattr(self.config, "max_position_embeddings", None) or workload.seq_len)
        if has_head:
            model.loss_function = _Watched(model.loss_function)
        with FakeTensorMode(allow_non_fake_inputs=True):
            for part in model.modules():
                for tensors in (part._parameters, part._buffers):
                    for name, tensor in tensors.items():
                        if tensor is not None:
                            tensors[name] = torch.empty(
                                tensor.shape, dtype=tensor.dtype, requires_grad=tensor.requires_grad
                            )
            # The difference that one more sequence makes leaves out the weights, which are kept too.
            vocabulary = like_llama.vocabulary * has_head
            two, three = (_kept_bytes(model, (batch, length), workload, vocabulary) for batch in (2, 3))
        self._has_own_loss = not (has_head and model.loss_function.was_called)
        inside, outside, logits = ((three[part] - two[part]) / length for part in ("inside", "outside", "logits"))
        layer = inside / max(1, len(layers_of(model)))
        for_weights = round(like_llama.for_weights * min(1, layer / like_llama.layer))
        return like_llama._replace(
            layer=layer, for_weights=for_weights, outside=outside, logits=logits, vocabulary=vocabulary
        )


def _kept_bytes(model: nn.Module, shape: tuple[int, int], workload: Workload, vocabulary: int) -> Counter[str]:
    """Inside the layers, outside them, and of the logits' size."""
    kept: dict[int, tuple[torch.UntypedStorage, str]] = {}
    entered: list[nn.Module] = []

    def keep(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        outer_part = "logits" if tensor.ndim and tensor.shape[-1] == vocabulary else "outside"
        kept.setdefault(id(storage), (storage, "inside" if entered else outer_part))

    def leave(*_: Any) -> None:
        entered.pop()

    hooks = [layer.register_forward_pre_hook(lambda layer, _: entered.append(layer)) for layer in layers_of(model)]
    hooks += [layer.register_forward_hook(leave) for layer in layers_of(model)]
    tokens = torch.zeros(shape, dtype=torch.long)
    with (
        torch.autograd.graph.saved_tensors_hooks(keep, lambda packed: packed),
        torch.autocast("cpu", torch.bfloat16, enabled=workload.dtype == "mixed"),
        _FusedAttention(),
    ):
        model(input_ids=tokens, **({"labels": tokens} if vocabulary else {}))
    for hook in hooks:
        hook.remove()
    return sum((Counter({part: storage.nbytes()}) for storage, part in kept.values()), Counter())
