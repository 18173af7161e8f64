"""Builds the model that a SOURCE names, and says how it is called."""

import contextlib
import importlib.util
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)
LARGEST_BUFFER = 1 << 24
# BERT has a causal head too, so the order matters.
HEADS = (
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "CAUSAL_LM",
    "IMAGE_CLASSIFICATION",
)


DTYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
CHECKPOINTS = (
    "The model uses torch.utils.checkpoint, and the file does not: stock saves every activation, "
    "and lean chooses what to recompute."
)


class Refusal(Exception):
    """Bad input, with a message for the user."""


@dataclass
class Input:
    # Each with its name, if it has one.
    axes: list[tuple[str | None, int]]
    is_int: bool = False

    @property
    def shape(self) -> list[int]:
        return [size for _, size in self.axes]


@dataclass
class HubOptions:
    # Of the inputs that are not given.
    batch: int
    is_pretrained: bool = False


@dataclass
class Source:
    module: nn.Module
    inputs: list[Input]
    # The names of its arguments, where they cannot go by position.
    keywords: list[str] = field(default_factory=list)
    is_classifier: bool = False
    # The type of its weights, where they were built in another.
    stated_dtype: torch.dtype | None = None
    notes: list[str] = field(default_factory=list)
    # Its name or folder, if it is from Hugging Face.
    hub_name: str = ""
    has_dropout: bool = True
    # It is known once the model has been called.
    returns_loss: bool = False
    # For each buffer that has been met, whether the file makes it a frozen weight.
    is_learned: dict[str, bool] = field(default_factory=dict)

    @property
    def input_dtype(self) -> torch.dtype:
        floats = (weight.dtype for weight in self.module.parameters() if weight.is_floating_point())
        return next(floats, torch.float32)

    def dtype(self) -> str:
        """The file's `dtype`, which is that of most of the weights."""
        sizes = Counter[torch.dtype]()
        for weight in self.module.parameters():
            if weight.is_floating_point():
                sizes[self.stated_dtype or weight.dtype] += weight.numel()
        usual = max(sizes, key=sizes.__getitem__, default=torch.float32)
        name = DTYPES.get(usual, "f32")
        if others := [dtype for dtype in sizes if DTYPES.get(dtype) != name]:
            count, types = sum(sizes[dtype] for dtype in others), ", ".join(map(str, others))
            self.notes.append(
                f"{count:,} parameters are in {types}, and the file has them in {name}."
            )
        return name


class Called(nn.Module):
    """The model, with tensors by position in and one tensor out."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.inner, self.keywords = source.module, source.keywords
        self.found_loss = partial(setattr, source, "returns_loss", True)

    def forward(self, *inputs: Tensor) -> Tensor:
        if self.keywords:
            result = self.inner(**dict(zip(self.keywords, inputs, strict=False)))
        else:
            result = self.inner(*inputs)
        leaves = torch.utils._pytree.tree_leaves(result)
        numbers = [x for x in leaves if isinstance(x, Tensor) and x.requires_grad and not x.dim()]
        loss = result.get("loss") if isinstance(result, Mapping) else None
        if loss is not None or len(numbers) == 1:
            self.found_loss()
            return (numbers[0] if loss is None else loss).reshape(-1)
        if isinstance(result, Mapping):
            result = result.get("logits", result.get("last_hidden_state", dict(result)))
        leaves = torch.utils._pytree.tree_leaves(result)
        outputs = [x for x in leaves if isinstance(x, Tensor) and x.is_floating_point()]
        if not outputs:
            raise Refusal("the model returns no tensor of floats")
        if len(outputs) == 1:
            return outputs[0] if outputs[0].dim() else outputs[0][None]
        if outputs[0].dim() == 2 and all(x.shape[1:] == outputs[0].shape[1:] for x in outputs):
            return torch.cat(outputs)
        return torch.cat([x.reshape(-1) for x in outputs])


class _LargeOnMeta(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in FACTORIES and args:
            shape = args if isinstance(args[0], int) else args[0]
            if math.prod(shape) > LARGEST_BUFFER:
                kwargs = {**kwargs, "device": "meta"}
        return func(*args, **kwargs)


def _to_meta(_module: nn.Module, _name: str, weight: nn.Parameter | None) -> Any:
    if weight is None or weight.is_meta or nn.parameter.is_lazy(weight):
        return None
    # A weight that two modules share has to stay one weight.
    on_meta = nn.Parameter(weight.detach().to("meta"), weight.requires_grad)
    return vars(weight).setdefault("_on_meta", on_meta)


@contextlib.contextmanager
def _without_weights() -> Iterator[None]:
    """Buffers stay real, since the file says what range their values have."""
    hook = nn.modules.module.register_module_parameter_registration_hook(_to_meta)
    with hook, _LargeOnMeta():
        yield


def _stand_ins(module: nn.Module) -> None:
    """Each tensor on the meta device becomes one value on the CPU, expanded to its shape."""
    made: dict[int, tuple[Tensor, Tensor]] = {}
    for part in module.modules():
        for name, old in (*part._parameters.items(), *part._buffers.items()):
            if old is not None and old.is_meta:
                new = torch.ones((), dtype=old.dtype).expand(old.shape)
                new = nn.Parameter(new, old.requires_grad) if name in part._parameters else new
                setattr(part, name, made.setdefault(id(old), (old, new))[1])


def _torchvision(name: str, inputs: list[Input]) -> Source:
    from torchvision import models

    known = models.list_models()
    if name not in known:
        near = ", ".join(get_close_matches(name, known, 4, 0.4))
        raise Refusal(f"torchvision has no model `{name}`" + (near and f"; the nearest are {near}"))
    options: dict[str, Any] = {"weights": None}
    if name not in models.list_models(models) + models.list_models(models.video):
        options["weights_backbone"] = None
    if name in ("googlenet", "inception_v3"):
        options["init_weights"] = False
    side = 299 if name == "inception_v3" else 224
    default = Input([("batch", 8), (None, 3), (None, side), (None, side)])
    return Source(models.get_model(name, **options), inputs or [default], is_classifier=True)


def _pretrained(built: Any, name: str, config: Any) -> Any:
    try:
        model = built.from_pretrained(
            name, config=config, dtype=torch.float32, use_safetensors=True
        )
    except OSError as error:
        raise Refusal(f"the weights of `{name}` cannot be loaded: {error}") from error
    # Loading unfreezes what the model's own constructor freezes, such as Whisper's positions.
    with torch.device("meta"):
        as_built = dict(built(config).named_parameters(remove_duplicate=False))
    for path, parameter in model.named_parameters():
        parameter.requires_grad_(as_built[path].requires_grad)
    return model


def _hugging_face(name: str, inputs: list[Input], options: HubOptions) -> Source:
    import transformers
    from transformers.models.auto import modeling_auto

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise Refusal(f"the config of `{name}` cannot be used: {error}") from error
    if getattr(config, "quantization_config", None):
        raise Refusal(
            f"`{name}` has a quantization_config, whose format is not one of Burn's. Import the "
            "model that it was quantized from, with --quantize 4bit or 8bit"
        )
    stated = [kind for kind in config.architectures or [] if "For" in kind or "Head" in kind]
    tables = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in HEADS]
    usual = [table.get(config.model_type) for table in (*tables, modeling_auto.MODEL_MAPPING_NAMES)]
    kinds = [kind[0] if isinstance(kind, tuple) else kind for kind in stated + usual if kind]
    kind = next((kind for kind in kinds if hasattr(transformers, kind)), None)
    if kind is None:
        raise Refusal(f"transformers has no model of its own for `{config.model_type}`")
    config.use_cache = False
    dtype = getattr(config, "dtype", None)
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    built = getattr(transformers, kind)
    model = (_pretrained(built, name, config) if options.is_pretrained else built(config)).train()
    keywords = [model.main_input_name, *["decoder_input_ids"] * config.is_encoder_decoder]
    defaults = [_usual_input(keyword, config) for keyword in keywords[len(inputs) :]]
    for later in defaults:
        later.axes[0] = inputs[0].axes[0] if inputs else ("batch", options.batch)
    inputs = inputs + defaults
    keywords += ["attention_mask", "token_type_ids"]
    has_head = "For" in kind or "Head" in kind
    source = Source(model.float(), inputs, keywords, has_head, dtype, hub_name=name)
    if has_head and kind not in stated:
        source.notes.append(f"The config names no head, so the usual one is added: this is {kind}.")
    return source


def _usual_input(keyword: str, config: Any) -> Input:
    if keyword == "pixel_values":
        side = getattr(config, "image_size", 224)
        height, width = (side, side) if isinstance(side, int) else side
        return Input([("batch", 2), (None, config.num_channels), (None, height), (None, width)])
    if keyword == "input_features":
        frames = 2 * config.max_source_positions
        return Input([("batch", 2), (None, config.num_mel_bins), (None, frames)])
    if not keyword.endswith("input_ids"):
        raise Refusal(f"give the shape of `{keyword}` with --input")
    limits = ("max_position_embeddings", "max_target_positions")
    tokens = min(128, *(getattr(config, limit, 128) for limit in limits))
    name = "tokens" if keyword == "input_ids" else "target_tokens"
    return Input([("batch", 2), (name, tokens)], is_int=True)


def _from_file(path: Path, name: str, inputs: list[Input]) -> Source:
    if not inputs:
        raise Refusal("give the shape of each input, such as --input 16,3,224,224")
    spec = importlib.util.spec_from_file_location(f"imported_{path.stem}", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise Refusal(f"there is no Python file {path}")
    file = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(file)
    build: Callable[[], object] | None = getattr(file, name, None)
    if not callable(build):
        raise Refusal(f"{path} defines no function or class `{name}`")
    module = build()
    if not isinstance(module, nn.Module):
        raise Refusal(f"`{name}` returns a {type(module).__name__}, and not an nn.Module")
    return Source(module, inputs)


def _exported(path: Path, inputs: list[Input]) -> Source:
    if not path.is_file():
        raise Refusal(f"there is no file {path}")
    program = torch.export.load(path)
    positional, named = program.example_inputs
    for example in () if inputs else (*positional, *named.values()):
        axes = [("batch" if at == 0 else None, size) for at, size in enumerate(example.shape)]
        inputs = [*inputs, Input(axes, not example.is_floating_point())]
    source = Source(program.module(), inputs, [] if positional else list(named))
    if any(map(_is_in_eval_mode, program.graph.nodes)):
        source.notes.append(
            "It was exported in eval mode, so dropout is off and batch norm uses its running "
            "statistics. Export it after model.train() for the memory of training."
        )
    return source


def _is_in_eval_mode(node: torch.fx.Node) -> bool:
    name = str(node.target)
    if "dropout" in name:
        return bool(node.args[1]) and not node.args[2]
    return "no_training" in name or name.startswith("aten.batch_norm") and not node.args[5]


class _Checkpoints:
    """Stands in for PyTorch's `checkpoint`, whose reentrant form hides its gradients."""

    OPTIONS = ("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug")

    def __init__(self) -> None:
        self.notes: list[str] = []

    def __call__(self, function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self.notes.append(CHECKPOINTS)
        own = {key: value for key, value in named.items() if key not in self.OPTIONS}
        return function(*arguments, **own)


def _build(text: str, inputs: list[Input], options: HubOptions) -> Source:
    kind, _, name = text.partition(":")
    if kind == "torchvision":
        return _torchvision(name, inputs)
    if kind == "hf":
        return _hugging_face(name, inputs, options)
    path, _, name = text.rpartition(":")
    if path.endswith(".py"):
        return _from_file(Path(path), name, inputs)
    raise Refusal(f"`{text}` is not torchvision:NAME, hf:NAME, FILE.py:CALLABLE or FILE.pt2")


def load(text: str, inputs: list[Input], has_weights: bool, options: HubOptions) -> Source:
    torch.manual_seed(0)
    # Before the model's code imports it by name.
    if not isinstance(checkpoints := torch.utils.checkpoint.checkpoint, _Checkpoints):
        checkpoints = _Checkpoints()
        vars(torch.utils.checkpoint)["checkpoint"] = checkpoints
    if text.endswith(".pt2"):
        source = _exported(Path(text), inputs)
    else:
        with contextlib.nullcontext() if has_weights else _without_weights():
            source = _build(text, inputs, options)
    _stand_ins(source.module)
    checkpoints.notes = source.notes
    return source
