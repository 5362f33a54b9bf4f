"""The shape of a model of any family, read from a Hugging Face `config.json`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from baracuda.errors import InvalidInput, Unsupported

from .common_config import CommonConfig
from .families import ARCHITECTURES, MODEL_TYPES, Family
from .options import Options, bad_value


@dataclass(frozen=True)
class ModelConfig(CommonConfig):
    """Everything but the weights. `family` builds the layers, and holds the options that only its models have."""

    family: Family = field(default_factory=Family, kw_only=True)

    @classmethod
    def from_dict(cls, raw: Mapping[str, Any]) -> "ModelConfig":
        """Read a `config.json`. An architecture or option that the runner lacks is refused by name."""
        if not isinstance(raw, Mapping):
            raise InvalidInput(f"model: expected the contents of a config.json as a dict, got {raw!r:.200}")
        options = _text_model(Options(raw))
        kind = MODEL_TYPES[_model_type(raw.get("architectures") or (), options.get("model_type"))]
        if raw.get("text_config"):
            options = kind.in_multimodal(options)
        common, family = kind.read(Options(kind.defaults) | options)
        return cls(**vars(common), family=family)


def _text_model(raw: Options) -> Options:
    """A multimodal checkpoint has the text model's options apart, but for a few that hold for the whole."""
    if not (text := raw.section("text_config")):
        return raw
    raw.require(is_causal=True)
    return text | {key: raw[key] for key in ("dtype", "torch_dtype", "tie_word_embeddings") if raw.get(key)}


def _model_type(architectures: Any, model_type: Any) -> str:
    """transformers builds what `model_type` names; `architectures` says which head the weights are for."""
    if not isinstance(architectures, list | tuple) or not all(isinstance(name, str) for name in architectures):
        raise bad_value("architectures", "a list of names", architectures)
    if architectures:
        if architectures[0] not in ARCHITECTURES:
            raise Unsupported(f"model: expected one of {', '.join(ARCHITECTURES)}, got {architectures[0]}")
        model_type = model_type or ARCHITECTURES[architectures[0]]
    if not isinstance(model_type, str) or model_type not in MODEL_TYPES:
        raise Unsupported(f"model: expected a model_type among {', '.join(MODEL_TYPES)}, got {model_type!r:.200}")
    return model_type
