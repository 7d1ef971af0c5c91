"""Finding a model's files, and telling which model they are."""

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from transformers import AutoTokenizer, TokenizersBackend

from inde.artifacts.errors import IndeError
from inde.artifacts.manifest import ModelIdentity

_WEIGHTS = "model*.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str | None
    folder: Path
    trust_remote_code: bool = False

    def load_tokenizer(self) -> TokenizersBackend:
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)
        except Exception as error:
            raise self.load_error("tokenizer", error) from error
        if not isinstance(tokenizer, TokenizersBackend):
            raise IndeError(f"{self.name} has no `tokenizers` tokenizer, only {type(tokenizer).__name__}.")
        if not tokenizer.chat_template:
            raise IndeError(f"{self.name} has no chat template. Use a chat or instruct model.")
        return tokenizer

    def load_error(self, part: str, error: Exception) -> IndeError:
        if "trust_remote_code" in str(error):
            return IndeError(f"{self.name} brings its own code. If you trust it, pass `--trust-remote-code`.")
        return IndeError(f"The {part} of {self.name} can't be loaded: {error}")

    def identity(self, tokenizer: TokenizersBackend) -> ModelIdentity:
        return ModelIdentity(
            name=self.name,
            revision=self.revision,
            checkpoint=self._weights_digest(),
            adapter=None,
            tokenizer=_digest(sorted(tokenizer.get_vocab().items())),
            chat_template=_digest([tokenizer.get_chat_template()]),
        )

    def _weights_digest(self) -> str:
        """Of every weight, rounded to bfloat16: the same for a copy that was resharded or widened."""
        tensors: list[tuple[str, Path]] = []
        try:
            for path in self.folder.glob(_WEIGHTS):
                with safe_open(path, "pt") as file:
                    tensors += [(name, path) for name in file.keys()]  # noqa: SIM118
        except SafetensorError as error:
            raise self.load_error("weights", error) from error
        with ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
            return _digest(pool.map(lambda found: _tensor_digest(*found), sorted(tensors)))


def _tensor_digest(name: str, path: Path) -> tuple[str, str]:
    # A mapping per tensor keeps one tensor resident at a time.
    with safe_open(path, "pt") as file:
        values = file.get_tensor(name).to(torch.bfloat16).flatten()
        return name, hashlib.sha256(values.view(torch.uint8).numpy()).hexdigest()


def _digest(items: Iterable[object]) -> str:
    return hashlib.sha256(json.dumps(list(items)).encode()).hexdigest()


def find_checkpoint(name: str, revision: str | None = None, trust_remote_code: bool = False) -> Checkpoint:
    """`name` is a folder, or a hub id, which is downloaded if need be."""
    folder = Path(name)
    if folder.is_dir():
        revision = None
    elif folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise IndeError(f"There is no folder {name}.")
    else:
        patterns = [_WEIGHTS, "*.json", "*.txt", "*.jinja", "*.model", *["*.py"] * trust_remote_code]
        try:
            folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
        except Exception as error:
            raise IndeError(f"{name} is not a folder, and can't be had from the hub: {error}") from error
        revision = folder.name
    if (folder / "adapter_config.json").exists():
        raise IndeError(f"{name} is an adapter. Merge it into its base model and serve that.")
    if not any(folder.glob(_WEIGHTS)):
        raise IndeError(f"{name} has no {_WEIGHTS} weights. transformers' `save_pretrained` writes them.")
    return Checkpoint(name, revision, folder, trust_remote_code)
