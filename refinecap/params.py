"""params.yaml as frozen, validated models. The defaults are those of presets/photos.yaml."""

import difflib
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    StrictBool,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from refinecap.errors import UserError


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _coerce_exponents(value: Any) -> Any:
    """DVC writes the number 5e-05 in a form that PyYAML parses as str."""
    if isinstance(value, dict):
        return {key: _coerce_exponents(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_coerce_exponents, value))
    is_exponent = isinstance(value, str) and re.fullmatch(r"-?\d+(\.\d*)?e[-+]?\d+", value)
    return float(value) if is_exponent else value


# Other types are coerced: DVC writes 5e-05, which PyYAML parses as str, and writes 1e3 as 1000.0.
Integer = Annotated[int, BeforeValidator(_reject_boolean)]
Real = Annotated[float, BeforeValidator(_reject_boolean), Field(allow_inf_nan=False)]
Count = Annotated[Integer, Field(ge=0)]
PositiveInteger = Annotated[Integer, Field(ge=1)]
Seed = Annotated[Integer, Field(ge=0, lt=2**32)]
PositiveReal = Annotated[Real, Field(gt=0)]
Proportion = Annotated[Real, Field(ge=0, lt=1)]
BeamWidth = Annotated[PositiveInteger, Field(le=1000)]
LengthPenalty = Annotated[Real, Field(ge=0, le=10)]
LayerCount = Annotated[Count, Field(le=100)]
# A file stem in extensions/, or a metric. DVC cannot set a key that has a dot or a colon.
ComponentName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_-]*$")]
Options = Annotated[dict[str, JsonValue], BeforeValidator(_coerce_exponents)]

BUILT_IN_MODULES = {
    "encoder": ("transformer",),
    "decoder": ("transformer",),
    "head": ("evidence", "paper"),
}
BUILT_IN_REWARDS = ("CIDEr-D", "BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "ROUGE-L")
_MAX_FILE_BYTES = 2**20
_MAX_YAML_DEPTH = 20
_MAX_YAML_NODES = 10_000


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class DataParams(Section):
    root: str | None = None
    images: str | None = None
    image_column: str | None = None
    caption_columns: tuple[str, ...] | None = None
    val_share: Annotated[Proportion, Field(gt=0, lt=0.5)] = 0.1
    test_share: Annotated[Proportion, Field(gt=0, lt=0.5)] = 0.1
    seed: Seed = 0
    demo_scenes: Annotated[Integer, Field(ge=20, le=100_000)] = 1000


class ExtractParams(Section):
    source: Literal["detector", "grid", "file"] = "grid"
    regions: Annotated[PositiveInteger, Field(le=1000)] = 30
    weights: str = "demo"
    config: str | None = None
    min_regions: PositiveInteger = 10
    min_confidence: Proportion = 0.2
    backbone: str = "vit_small_patch14_dinov2.lvd142m"
    image_size: Annotated[Integer, Field(ge=32, le=2048)] = 224
    file: str | None = None

    @model_validator(mode="after")
    def _validate_feature_file(self) -> Self:
        if self.source == "file" and not self.file:
            raise ValueError("extract.source is file, so extract.file must name the feature file")
        return self


class TextParams(Section):
    pipeline: str = "en_core_web_sm"
    min_count: PositiveInteger = 2
    max_words: Annotated[PositiveInteger, Field(le=200)] | None = None
    concepts: PositiveInteger = 1000


class ModelParams(Section):
    refine: StrictBool = True
    encoder: ComponentName = "transformer"
    decoder: ComponentName = "transformer"
    head: ComponentName = "evidence"
    encoder_options: Options = {}
    decoder_options: Options = {}
    head_options: Options = {}
    width: Annotated[PositiveInteger, Field(le=16_384)] = 128
    heads: PositiveInteger = 4
    feedforward: Annotated[PositiveInteger, Field(le=65_536)] = 512
    encoder_layers: LayerCount = 1
    decoder_layers: Annotated[LayerCount, Field(ge=1)] = 1
    dropout: Proportion = 0.1
    feature_dropout: Proportion = 0.15

    @property
    def extension_names(self) -> dict[str, str]:
        """The modules in use that are not built in, by role."""
        roles = ("encoder", "decoder", "head") if self.refine else ("encoder", "decoder")
        names = {role: getattr(self, role) for role in roles}
        return {role: name for role, name in names.items() if name not in BUILT_IN_MODULES[role]}

    @model_validator(mode="after")
    def _validate_width(self) -> Self:
        if self.width % self.heads or self.width % 2:
            raise ValueError("model.width must be even, and a multiple of model.heads")
        return self


class XeParams(Section):
    start_from: str | None = None
    tag_epochs: Count = 0
    epochs: Count = 12
    batch: PositiveInteger = 50
    lr: PositiveReal = 0.003
    warmup: Count = 100
    schedule: Literal["cosine", "inverse_sqrt"] = "cosine"
    weight_decay: Annotated[Real, Field(ge=0)] = 0.4


class ScstParams(Section):
    epochs: Count = 10
    batch: PositiveInteger = 50
    lr: PositiveReal = 0.0002
    baseline: Literal["batch_mean", "greedy", "leave_one_out"] = "leave_one_out"
    samples: Annotated[PositiveInteger, Field(le=100)] = 5
    rewards: Annotated[dict[ComponentName, Real], Field(min_length=1)] = {"CIDEr-D": 1.0}
    reward_end_token: StrictBool = True
    averaging: Proportion = 0.99

    @property
    def extension_names(self) -> list[str]:
        return [name for name in self.rewards if name not in BUILT_IN_REWARDS]

    @model_validator(mode="after")
    def _validate_sampling(self) -> Self:
        if not any(self.rewards.values()):
            raise ValueError("scst.rewards needs a weight other than 0")
        if self.baseline == "leave_one_out" and self.samples < 2:
            raise ValueError("scst.baseline leave_one_out needs scst.samples of 2 or more")
        return self


class DecodeParams(Section):
    beam: BeamWidth = 3
    length_penalty: LengthPenalty = 0.5


class ValidationParams(DecodeParams):
    """Separate from the `decode` section, so that changing `decode.beam` does not retrain."""

    patience: PositiveInteger = 5
    min_steps: Annotated[PositiveInteger, Field(le=100_000)] = 20


class ScoreParams(Section):
    meteor: StrictBool = True
    spice: StrictBool = False
    instances: str | None = None


class RuntimeParams(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    gpus: PositiveInteger = 1
    precision: Literal["auto", "fp32"] = "auto"
    optimize: StrictBool = True
    workers: Annotated[Count, Field(le=256)] = 2
    images_at_once: PositiveInteger | None = None
    save_seconds: Annotated[Real, Field(ge=0)] = 120


class Params(Section):
    seed: Seed = 0
    data: DataParams = DataParams()
    extract: ExtractParams = ExtractParams()
    text: TextParams = TextParams()
    model: ModelParams = ModelParams()
    xe: XeParams = XeParams()
    scst: ScstParams = ScstParams()
    validation: ValidationParams = ValidationParams()
    decode: DecodeParams = DecodeParams()
    score: ScoreParams = ScoreParams()
    runtime: RuntimeParams = RuntimeParams()


def load_yaml(path: Path) -> Any:
    """Parse a settings file, refusing one whose size, depth or aliases would exhaust resources."""
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise UserError(f"{path} exceeds {_MAX_FILE_BYTES:,} bytes. Name a parameter file.")
    content = path.read_bytes()
    open_nodes: list[tuple[str | None, int]] = []  # each one's anchor, and the count at its start
    node_count, anchor_sizes = 0, dict[str | None, int]()
    for event in yaml.parse(content):
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, node_count))
            anchor_sizes[event.anchor] = _MAX_YAML_NODES  # an alias inside it would be a cycle
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = open_nodes.pop()
            anchor_sizes[anchor] = node_count - start_count
        node_count += anchor_sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_nodes) > _MAX_YAML_DEPTH or node_count > _MAX_YAML_NODES:
            line_number = event.start_mark.line + 1 if event.start_mark else 1
            raise UserError(
                f"{path}, line {line_number}: more than {_MAX_YAML_DEPTH} levels of "
                f"nesting, or {_MAX_YAML_NODES:,} nodes with aliases expanded. Simplify it."
            )
    return yaml.safe_load(content)


def load_params(path: Path = Path("params.yaml")) -> Params:
    try:
        return Params.model_validate(load_yaml(path))
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    except ValidationError as error:
        messages = "\n".join(f"  {_format_validation_error(details)}" for details in error.errors())
        raise UserError(f"Invalid parameters in {path}:\n{messages}") from error


def _format_validation_error(details: ErrorDetails) -> str:
    key = ".".join(map(str, details["loc"])) or "the file"
    if details["type"] == "extra_forbidden":
        valid_keys = []
        for name, value in Params().model_dump().items():
            valid_keys += [f"{name}.{field}" for field in value] if isinstance(value, dict) else []
            valid_keys.append(name)
        matches = difflib.get_close_matches(key, valid_keys, n=1)
        suggestion = f" Did you mean {matches[0]}?" if matches else ""
        return f"{key}: no such parameter.{suggestion}"
    reason = details["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if isinstance(details["input"], dict):
        return f"{key}: {reason}."
    return f"{key}: {reason}, not {details['input']!r}."
