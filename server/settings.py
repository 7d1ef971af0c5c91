"""Every option, once. The command line wins over `INDE_*` variables, and those over the TOML config."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, SecretStr, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from inde.artifacts.errors import IndeError, first_fault

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_REFUSAL = "I can't help with that request."

T = TypeVar("T")
_Several = Annotated[
    list[T], NoDecode, BeforeValidator(lambda given: [given] if isinstance(given, str) else given)
]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="INDE_", env_ignore_empty=True, frozen=True, extra="forbid", allow_inf_nan=False
    )

    config: Path | None = Field(None, description="A TOML file with any of these options.")
    home: Path = Field(Path("~/.cache/inde"), description="Where fitted bundles and activations are kept.")

    @field_validator("*")
    @classmethod
    def _expand_home(cls, value: object) -> object:
        return value.expanduser() if isinstance(value, Path) else value


class ModelSettings(Settings):
    model: str = Field(min_length=1, description="A hub id or a folder.")
    revision: str | None = Field(None, description="The model's hub revision. By default, its bundle's.")
    engine: Literal["builtin"] = Field("builtin", description="What runs the model.")
    device: str = Field("auto", description="cpu, cuda or cuda:N. By default, CUDA where there is one.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="By default, bfloat16 where the hardware has it, and otherwise float32."
    )
    trust_remote_code: bool = Field(False, description="Run code that comes with the model.")
    max_context: int | None = Field(None, ge=2, description="Tokens in a prompt and its reply.")
    kv_cache_gb: float | None = Field(
        None, gt=0, description="KV cache in GiB. By default 2 on a CPU, and 80% of a GPU's free memory."
    )
    max_running: int = Field(64, ge=1, description="Requests in a batch.")
    max_waiting: int = Field(256, ge=0, description="Requests queued beyond those, before a 429.")
    max_step_tokens: int | None = Field(
        None, ge=1, description="Tokens in one forward pass. By default 512 on a CPU and 2048 on a GPU."
    )


class ServeSettings(ModelSettings):
    model: str = Field(DEFAULT_MODEL, min_length=1, description="A hub id or a folder.")
    host: str = Field("127.0.0.1", min_length=1, description="Beyond loopback, this needs an API key.")
    port: int = Field(8000, ge=0, le=65535, description="The API's port; 0 takes a free one.")
    metrics_host: str = Field(
        "127.0.0.1", min_length=1, description="Metrics need no key: keep them private."
    )
    metrics_port: int = Field(9400, ge=0, le=65535, description="Prometheus's port; 0 takes a free one.")
    api_key: SecretStr | None = Field(None, description="Best given as INDE_API_KEY.")
    allow_no_key: bool = Field(False, description="Listen beyond loopback with no API key.")
    served_model_name: str | None = Field(None, min_length=1, description="The name that clients ask for.")
    bundle: Path | None = Field(
        None, description="A bundle folder. By default, the one fitted for the model."
    )
    gate: str = Field("inde", description="inde, or none to serve with no defense.")
    action: str = Field("block", description="For a flagged request: block, steer or shadow.")
    threshold: float | None = Field(None, ge=-1, le=1, description="Replaces the bundle's threshold.")
    refusal: str = Field(DEFAULT_REFUSAL, pattern=r"\S", description="The reply to a blocked request.")
    no_fit: bool = Field(False, description="Never fit a bundle at start-up. Today it never does.")
    max_body_mb: float = Field(4, gt=0, description="The largest request body, in MiB.")

    @field_validator("api_key")
    @classmethod
    def _trim_key(cls, key: SecretStr | None) -> SecretStr | None:
        """A key read from a file often ends in a newline."""
        if key is None:
            return None
        if not (trimmed := key.get_secret_value().strip()):
            raise ValueError("the key is blank")
        return SecretStr(trimmed)

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model


class BundleSettings(ModelSettings):
    corpus: _Several[Path] = Field([], description="A JSONL file or a folder of them. May be repeated.")
    out: Path | None = Field(None, description="The bundle's folder. By default, where `serve` finds it.")
    layer: int | None = Field(None, ge=0, description="The decoder layer whose output is read, from 0.")
    position: int | None = Field(None, lt=0, description="The token that is read; -1 is the prompt's last.")
    false_positive_rate: float | None = Field(
        None, gt=0, lt=1, description="What the threshold is calibrated to. By default 0.005."
    )
    alpha: float = Field(1.0, gt=0, description="The strength of `--action steer`.")
    threshold_only: _Several[str] = Field(
        [], description="A family that may set the threshold, but is never fitted on. May be repeated."
    )
    credit: _Several[str] = Field([], description="A data credit for the manifest. May be repeated.")


class FitSettings(BundleSettings):
    ridge: float = Field(100.0, gt=0, description="The paper's lambda, which keeps W near the identity.")

    @model_validator(mode="after")
    def _needs_corpus(self) -> Self:
        if not self.corpus:
            raise ValueError(
                "`inde fit` needs `--corpus PATH`: benign, harmful and jailbreak prompts as JSONL"
            )
        return self


class ImportSettings(BundleSettings):
    tensors: Path = Field(description="A safetensors file with r and v, and W if you have one.")
    layer: int = Field(ge=0, description="The decoder layer whose output they are for, from 0.")
    position: int = Field(-1, lt=0, description="The token that they are for; -1 is the prompt's last.")
    threshold: float | None = Field(None, ge=-1, le=1, description="Or calibrate one with --corpus.")

    @model_validator(mode="after")
    def _needs_threshold(self) -> Self:
        if self.threshold is None and not self.corpus:
            raise ValueError("`inde import` needs `--threshold X`, or `--corpus PATH` to calibrate one")
        return self


class InspectSettings(Settings):
    model: str = Field(DEFAULT_MODEL, min_length=1, description="A bundle folder, or a model that has one.")


S = TypeVar("S", bound=Settings)
_CONFIG_KEYS = {key for kind in (ServeSettings, FitSettings, ImportSettings) for key in kind.model_fields}


def load_settings(kind: type[S], given: Mapping[str, Any]) -> S:
    values = {**EnvSettingsSource(kind)(), **given}
    if path := values.get("config"):
        config = _read_config(Path(path).expanduser())
        values = {key: value for key, value in config.items() if key in kind.model_fields} | values
    try:
        return kind(**values)
    except ValidationError as error:
        raise IndeError(f"{first_fault(error, _as_option)}.") from None


def _as_option(field: str) -> str:
    return "MODEL" if field == "model" else f"--{field.replace('_', '-')}"


def _read_config(path: Path) -> dict[str, Any]:
    """One file may serve several commands, so only a key that none of them has is an error."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise IndeError(f"The config {path} is not UTF-8. Save it as UTF-8.") from None
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise IndeError(f"The config {path} can't be read: {error}.") from None
    config = {key.replace("-", "_"): value for key, value in table.items()}
    if unknown := config.keys() - (_CONFIG_KEYS - {"config"}):
        raise IndeError(f"The config {path} has an unknown key, {min(unknown)!r}.")
    return config
