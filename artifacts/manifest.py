"""The schema of a bundle's `manifest.json`."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

FORMAT_VERSION = 1


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ModelIdentity(_Record):
    """`name` and `revision` say where a model came from; the digests say what it is."""

    name: str
    revision: str | None
    checkpoint: str
    adapter: str | None
    tokenizer: str
    chat_template: str

    def differences(self, other: "ModelIdentity") -> list[str]:
        parts = ("checkpoint", "adapter", "tokenizer", "chat_template")
        return [part.replace("_", " ") for part in parts if getattr(self, part) != getattr(other, part)]


class Site(_Record):
    """The output of decoder layer `layer` (from 0), at `position` counted back from the end of a turn."""

    layer: Annotated[int, Field(ge=0)]
    position: Annotated[int, Field(lt=0)]


class Rate(_Record):
    """How many prompts of one group scored over the threshold."""

    group: str
    split: str
    flagged: int
    total: Annotated[int, Field(gt=0)]


class Canary(_Record):
    prompt: str
    score: float


class Defense(_Record):
    sites: Annotated[tuple[Site, ...], Field(min_length=1)]
    threshold: float
    # The rate on held-out benign prompts that the threshold was set for; none if it was given.
    false_positive_rate: float | None
    parameters: dict[str, float | str]
    rates: tuple[Rate, ...]
    canaries: Annotated[tuple[Canary, ...], Field(min_length=1)]


class TensorFile(_Record):
    name: Annotated[str, Field(pattern=r"^[\w-]+\.safetensors$")]
    sha256: str


class Manifest(_Record):
    format_version: int
    model: ModelIdentity
    defenses: dict[str, Defense]
    files: dict[str, TensorFile]
    credits: tuple[str, ...]
