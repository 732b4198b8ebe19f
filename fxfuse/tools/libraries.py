"""The targets `hf:NAME` and `timm:NAME`: a library's model, with made-up inputs of the kind that it takes."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

SEQUENCE = 128  # tokens, unless the model has room for fewer
IMAGE = 224  # pixels a side, for a model that names no size
SAMPLES = 16000  # a second of speech
CPU_BATCH, GPU_BATCH = 2, 8


class BadTarget(ValueError):
    """Its message is all that the user needs."""


def hugging_face(
    name: str,
    device: torch.device,
    training: bool,
    *,
    batch: int | None = None,
    seq: int | None = None,
    size: int | None = None,
    pretrained: bool = True,
) -> tuple[nn.Module, tuple[()], dict[str, Any]]:
    """`name` is on the Hub, or a folder. Only the classes of `transformers` itself are used."""
    _check_sizes(batch=batch, seq=seq, size=size)
    transformers = _package("transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        # These may name a repository of kernels, which would be fetched and run.
        config._attn_implementation = config._experts_implementation = None
        kind = _model_class(transformers, config)
        if pretrained and device.type != "meta":
            model = kind.from_pretrained(name, config=config, trust_remote_code=False, weights_only=True)
        else:
            with device:
                model = kind(config)
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise BadTarget(f"hf:{name} needs code from its repository, which fxfuse never runs") from error
        raise BadTarget(f"can't load hf:{name}: {error}") from error
    return model.float().train(training), (), _inputs(model, batch or _batch(device), seq, size)


def timm_model(
    name: str,
    device: torch.device,
    training: bool,
    *,
    batch: int | None = None,
    size: int | None = None,
    pretrained: bool = False,
) -> tuple[nn.Module, tuple[Tensor]]:
    _check_sizes(batch=batch, size=size)
    timm = _package("timm")
    if not timm.is_model(name):
        raise BadTarget(f"timm has no model {name!r}: `timm.list_models()` gives its names")
    model = timm.create_model(name, pretrained=pretrained and device.type != "meta")
    if size and model.pretrained_cfg.get("fixed_input_size"):
        model = timm.create_model(name, pretrained=pretrained and device.type != "meta", img_size=size)
    channels, height, width = model.pretrained_cfg.get("input_size", (3, IMAGE, IMAGE))
    x = torch.randn(batch or _batch(device), channels, size or height, size or width)
    return model.train(training), (x,)


LIBRARIES: dict[str, Callable[..., Any]] = {"hf": hugging_face, "timm": timm_model}


def _package(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise BadTarget(f"this target needs the package {name}: pip install {name} ({error})") from error


def _check_sizes(**sizes: Any) -> None:
    for name, value in sizes.items():
        if value is not None and (type(value) is not int or value < 1):
            raise BadTarget(f"{name} must be a whole number above 0, not {value!r}")


def _batch(device: torch.device) -> int:
    return CPU_BATCH if device.type == "cpu" else GPU_BATCH


def _model_class(transformers: Any, config: Any) -> Any:
    """The one that the weights were saved from, with its head. Failing that, the bare model."""
    for name in config.architectures or ():
        kind = getattr(transformers, name, None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind
    if type(config) not in transformers.MODEL_MAPPING:
        raise ValueError(f"transformers has no model for a {type(config).__name__}")
    kinds = transformers.MODEL_MAPPING[type(config)]
    return kinds[0] if isinstance(kinds, tuple) else kinds


def _inputs(model: Any, batch: int, seq: int | None, size: int | None) -> dict[str, Any]:
    config, takes = model.config, inspect.signature(model.forward).parameters
    text = config.get_text_config()
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config

    def tokens() -> Tensor:
        most = getattr(text, "max_position_embeddings", None) or getattr(text, "max_target_positions", 0)
        if seq and 0 < most < seq:
            raise BadTarget(f"seq is {seq}, and the model has room for {most} tokens")
        return torch.randint(text.vocab_size, (batch, seq or (min(SEQUENCE, most) if most > 0 else SEQUENCE)))

    def pixels() -> Tensor:
        sides = size or getattr(vision, "image_size", IMAGE)
        height, width = (sides, sides) if isinstance(sides, int) else sides
        return torch.randn(batch, getattr(vision, "num_channels", 3), height, width)

    makers = {"input_ids": tokens, "pixel_values": pixels}
    makers["input_values"] = lambda: torch.randn(batch, size or SAMPLES)
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        frames = 2 * config.max_source_positions  # the encoder starts with a convolution of stride 2
        makers["input_features"] = lambda: torch.randn(batch, config.num_mel_bins, size or frames)
    names = [model.main_input_name]
    if not isinstance(names[0], str) or names[0] not in makers:
        raise BadTarget(f"can't make up {names[0]} for a {type(model).__name__}: write a target of your own")
    if {"input_ids", "pixel_values"} <= set(takes) and not model.can_generate():  # it matches text to images
        names = ["input_ids", "pixel_values"]
    inputs: dict[str, Any] = {name: makers[name]() for name in names}
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = tokens()
    if seq and not inputs.keys() & {"input_ids", "decoder_input_ids"}:
        raise BadTarget(f"a {type(model).__name__} takes no tokens, so it has no seq: give size")
    if size and inputs.keys() <= {"input_ids", "decoder_input_ids"}:
        raise BadTarget(f"a {type(model).__name__} takes only tokens, so it has no size: give seq")
    return inputs | ({"use_cache": False} if "use_cache" in takes else {})
