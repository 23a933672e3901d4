"""What each option means, written once. It completes the classes' docstrings, from which `docs/api.md` is made."""

import inspect
import re
import textwrap

from frugal_opt.options import COMMON_DEFAULTS, CommonOptions

_MEANINGS = """
params: A module, its parameters, its named parameters, or a list of groups. A module is best, since its
    layer types show each parameter's role.
lr: The learning rate, as a float or a tensor. A tensor on a GPU costs a synchronisation each step.
betas: How slowly the momentum and the second moment forget, as in `torch.optim.AdamW`.
momentum: How slowly the momentum forgets. It takes the place of the first beta.
alpha: How slowly the second moment forgets. It takes the place of the second beta.
eps: Added to the root of the second moment, so that nothing is divided by zero.
weight_decay: Decoupled, as in AdamW, and applied before the update.
amsgrad: Only `False` is allowed.
compress: The roles that get the options below: any of `"matrix"`, `"embedding"`, `"head"` and `"dense"`.
rank: How many directions the subspace has. An integer, or a fraction of the matrix's short side (rounded,
    and at least 1). It is clamped to that side.
density: The share of the parameters that has state. `rank` takes its place where it is given.
projection: How the subspace is chosen: `"svd"`, `"power"`, `"tracking"`, `"random"`, `"srht"`, `"topk"`
    or `"columns"`. See docs/methods.md#subspaces.
side: Which side of a matrix is projected: the `"short"` one, the `"long"` one, the `"input"` one (the stored
    columns) or `"both"`.
tucker: Gives a tensor of more than two dimensions a basis for each of them, where it would be taken for a matrix
    or a stack of matrices. See docs/methods.md#tuckers-form.
update_gap: The steps between refreshes, which choose a new subspace or move on to the next block.
on_refresh: What a refresh does with the moments: `"reset"` them, `"keep"` them as they are, or `"carry"` them
    into the new subspace.
block_order: The order in which blocks take their turns: `"descending"` (from the last), `"ascending"`,
    `"random"` or `"mirror"` (from both ends inwards).
blocks: One name prefix, or a list of them, for each block. A parameter in no block is not trained. `None`
    finds the model's layers.
exclude: Any of `"embedding"` and `"head"`, which are then not trained.
always_train: Name prefixes or roles that are trained in every turn, with moments that never restart.
    See docs/methods.md#always-trained-modules.
update_ratio: Trains this share of every matrix in each turn, in place of one block.
    See docs/methods.md#a-share-of-every-matrix.
freeze_inactive: Turns `requires_grad` off outside the active block, which saves the other blocks' gradients
    and part of the backward pass. `unfreeze` ends it. See docs/memory.md#badam.
master_weights: Trains the active block of a 16-bit model in float32.
stateful: The rule inside the subspace: `"adam"`, `"sgdm"` (momentum, as a moving average) or `"lion"`.
scale: Multiplies the step inside the subspace.
state_free: The rule for the remainder: `"sign"` steps along its sign, and `"sgd"` along the remainder itself.
state_free_lr_scale: Multiplies the remainder's step.
step_size: Divides the step by the root of a second moment that each subset shares: a moving `"average"` or a
    running `"sum"` of the squared gradient. `None` divides by nothing.
subset: Which weights share one second moment: a `"row"` or a `"column"` of the stored matrix, the whole
    `"tensor"`, or, for an integer k, each run of k elements. `"auto"` keeps one for each index of the long
    side, or for each stored row with `side="input"`.
subset_reduction: Whether a subset's squared gradients enter as their `"mean"`, which suits AdamW's rates, or as
    their `"sum"`, which is the paper's form and needs far higher rates.
bias_correction: Corrects the compressed parameters' moments for their start at zero, as Adam does.
nesterov: Steps along `b1 M + (1 - b1) L` in place of the momentum `M`, where `L` is the new gradient in the
    subspace. It needs the momentum rule, `"sgdm"`.
column_guard: Scales each column's gradients to about the median column's, so that one badly
    scaled input cannot stall a layer. It needs a shared step size or orthogonalisation.
    See docs/methods.md#safeguards.
subset_guard: Keeps one large gradient after a quiet spell from throwing its subset far. It needs a shared
    step size.
max_step: No compressed weight moves more than this many times `lr` in one step. `None` sets no limit.
embedding_lr_scale: How many times longer the steps of embedding and head are. Their weight decay stays AdamW's.
    `"auto"` gives 1, except early in a language model's pre-training. See docs/methods.md#the-boost.
head_momentum: Gives the head full momentum in place of a subspace, or the embeddings where there is no head.
orthogonalize: Orthogonalises each compressed parameter's update, as Muon does. See docs/methods.md#leanmuon.
update_rms: The root mean square that an orthogonalised update gets, roughly, in units of `lr`.
state_bits: The bits of the compressed parameters' full-size momentum: 4, 8 or 32. `None` leaves it to
    `state_dtype`. See docs/memory.md#momentum-in-4-or-8-bits.
correct_bias: galore-torch's name for `bias_correction`.
update_proj_gap: galore-torch's name for `update_gap`: the steps between changes of subspace.
proj_type: galore-torch's name for the side that is projected: `"std"` (the short one), `"reverse_std"` (the long
    one), `"left"`, `"right"` or `"full"` (both). See docs/migration.md#from-galore-torch.
no_deprecation_warning: Accepted as in galore-torch, and without effect.
maximize: Ascends the gradient.
seed: Seeds subspaces, block orders and rounding. torch's global generator is never used.
backend: What computes the step: `"torch"`, `"triton"` or `"cpu"`.
    `"auto"` takes the device's fused backend where that has a kernel, and warns once if it cannot load.
    A backend that is named raises instead.
role: `"matrix"`, `"embedding"`, `"head"` or `"dense"`, in place of the inferred role.
    See docs/methods.md#roles.
state_dtype: The dtype of moments and bases: `"float32"`, `"bfloat16"` (or those torch dtypes)
    or `"8bit"`. `None` follows the weights. See docs/memory.md#the-states-dtype.
rounding: How 16-bit weights and state are rounded: `"stochastic"`, `"kahan"` or `"nearest"`. `"auto"` is
    stochastic, and keeps a correction where the steps are too small for the weights.
    See docs/memory.md#16-bit-weights.
foreach: Accepted, and without effect.
fused: Accepted, and without effect.
capturable: Only `False` is allowed.
differentiable: Only `False` is allowed.
step_in_backward: `True`, or a dict of the arguments of `step_in_backward`,
    which is then called on the new optimizer. It is no group option.
    See docs/step-in-backward.md#from-a-configuration-file.
"""

_ARGS = re.compile(r"^Args:\n((?: .*\n)+)\n?", re.MULTILINE)
_ENTRY = re.compile(r"^([*\w]+)(?: \(.*?\))?: (.*(?:\n .*)*)", re.MULTILINE)


def entries(section: str) -> dict[str, str]:
    """The `name: text` entries of a docstring's section. Further lines of an entry are indented."""
    return dict(_ENTRY.findall(textwrap.dedent(section)))


MEANINGS = entries(_MEANINGS)
COMMON = {name: COMMON_DEFAULTS.get(name, False) for name in CommonOptions.__annotations__}


def complete_docstring(cls: type) -> None:
    """Lists every argument under `Args`. An entry that the class has there already follows the shared meaning."""
    if cls.__doc__ is None:  # as all are under python -OO
        return
    text = inspect.cleandoc(cls.__doc__) + "\n"
    own = entries("".join(_ARGS.findall(text)))
    _, *names, _ = inspect.signature(vars(cls)["__init__"]).parameters
    labels = {name: name for name in names} | {name: f"{name} (default {value!r})" for name, value in COMMON.items()}
    lines = (
        f"{label}: " + "\n    ".join(filter(None, (MEANINGS.get(name), own.get(name))))
        for name, label in labels.items()
    )
    head, example, rest = _ARGS.sub("", text).partition("Example:")
    listed = textwrap.indent("\n".join(lines), "    ")
    cls.__doc__ = f"{head.rstrip()}\n\nArgs:\n{listed}\n\n{example}{rest}".rstrip()
