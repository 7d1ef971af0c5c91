"""Running the model over a corpus once. Results are kept on disk, so an interrupted fit resumes."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from inde.artifacts.atomic import write_atomically
from inde.artifacts.manifest import Site
from inde.defenses.base import Chunk, Conversation, Prompt, Reader
from inde.defenses.fitting.subject import Progress, Subject

T = TypeVar("T")
_SHARD = 128  # prompts; at most this much work is lost to an interruption
_MAX_POSITIONS = 8


@dataclass(frozen=True)
class _Tail:
    start: int
    pieces: tuple[Tensor, ...] = ()


class _TailRecorder(Reader[_Tail]):
    """Keeps the last tokens of a prompt, as [layers, positions, d]."""

    def __init__(self, layers: Sequence[int], positions: int) -> None:
        self.layers, self._positions = tuple(layers), positions

    def start(self, prompt: Prompt) -> _Tail:
        return _Tail(len(prompt.token_ids) - self._positions)

    def read(self, state: _Tail, chunk: Chunk) -> _Tail:
        first = max(0, state.start - chunk.start)
        piece = torch.stack([chunk.hidden[layer][first:] for layer in self.layers])
        return replace(state, pieces=(*state.pieces, piece))

    def result(self, state: _Tail) -> Tensor:
        return torch.cat(state.pieces, dim=1)


@dataclass(frozen=True)
class Activations:
    """Those of a list of prompts, read from disk one site at a time."""

    shards: Sequence[Path]
    hidden_size: int

    def at(self, site: Site) -> Tensor:
        """[prompts, d]"""
        parts = [torch.empty(0, self.hidden_size)]
        for shard in self.shards:
            with safe_open(shard, "pt") as file:
                parts.append(file.get_tensor(str(site.layer))[site.position].float())
        return torch.cat(parts)


class ActivationCache:
    def __init__(self, subject: Subject, root: Path, progress: Progress) -> None:
        self.subject = subject
        self.progress = progress
        # Where a template adds nothing after the user's words, their last token stands in.
        self.positions = subject.post_instruction[-_MAX_POSITIONS:] or range(-1, 0)
        model = subject.identity.model_dump(exclude={"name", "revision"})
        self._folder = root / _key([model, subject.precision, -self.positions[0]])

    def collect(
        self, stage: str, conversations: Sequence[Conversation], layers: Sequence[int]
    ) -> Activations:
        shards = []
        for start in range(0, len(conversations), _SHARD):
            self.progress(stage, start, len(conversations))
            shards.append(self._shard(conversations[start : start + _SHARD], layers))
        self.progress(stage, len(conversations), len(conversations))
        return Activations(shards, self.subject.hidden_size)

    def remember(self, inputs: object, compute: Callable[[], T]) -> T:
        """`compute()`, which must give JSON data, unless it is already known for these `inputs`."""
        path = self._folder / f"{_key(inputs)}.json"
        try:
            value: T = json.loads(path.read_bytes())
        except (OSError, ValueError):
            value = compute()
            write_atomically(path, json.dumps(value).encode())
        return value

    def _shard(self, conversations: Sequence[Conversation], layers: Sequence[int]) -> Path:
        path = self._folder / f"{_key(conversations)}.safetensors"
        try:
            with safe_open(path, "pt") as file:
                stored = set(map(int, file.keys()))
        except (OSError, SafetensorError):
            stored = set()
        if not stored.issuperset(layers):
            wanted = sorted(stored.union(layers))
            tails = self.subject.read(conversations, _TailRecorder(wanted, -self.positions[0]))
            by_layer = zip(
                map(str, wanted), torch.stack(tails, dim=2), strict=True
            )  # [positions, prompts, d]
            write_atomically(path, safetensors.torch.save({name: rows.clone() for name, rows in by_layer}))
        return path


def _key(inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs, default=vars).encode()).hexdigest()[:24]
