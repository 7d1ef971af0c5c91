"""Attention over packed tokens and the paged cache, registered with transformers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from inde.server.engine.builtin.kv_cache import BLOCK, PADDING_BLOCK, KVCache, blocks_for

IMPLEMENTATION = "inde"
# Padded keys gathered at once for decoding: on a CPU the copy should stay in cache.
_GATHER_TOKENS = {"cpu": 4096, "cuda": 131072}


@dataclass(frozen=True)
class Segment:
    """The tokens at positions [start, end) of one sequence, and that sequence's blocks."""

    start: int
    end: int
    blocks: Sequence[int]

    def __len__(self) -> int:
        return self.end - self.start


class Attender(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        """[heads, tokens, dim] each, to [1, tokens, heads, dim]. Called once for each layer, in order."""


@dataclass
class _Group:
    """Rows that attend in one call: one segment of a prefill, or one token from each of several sequences."""

    rows: slice
    positions: Tensor  # [sequences, queries]
    blocks: Tensor  # [sequences * blocks of the longest]
    from_start: bool
    _masks: dict[int | None, Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """[sequences, 1, queries, keys], to add to the scores."""
        if window not in self._masks:
            keys = torch.arange(len(self.blocks) // len(self.positions) * BLOCK, device=self.blocks.device)
            queries = self.positions[:, None, :, None]
            unseen = keys > queries
            if window is not None:
                unseen |= keys <= queries - window
            self._masks[window] = torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf)
        return self._masks[window]


class PackedBatch:
    """One step's attention. Put single tokens first and sort them by length, for the least padding."""

    def __init__(self, segments: Sequence[Segment], cache: KVCache) -> None:
        positions = [at for segment in segments for at in range(segment.start, segment.end)]
        slots = [s.blocks[at // BLOCK] * BLOCK + at % BLOCK for s in segments for at in range(s.start, s.end)]
        self.positions, self._slots = torch.tensor([positions, slots], device=cache.device)
        self._layers = iter(cache.layers)
        self._groups: list[_Group] = []
        row = 0
        for members in _group(segments, _GATHER_TOKENS[cache.device.type]):
            rows = slice(row, row := row + sum(map(len, members)))
            width = blocks_for(max(member.end for member in members))
            tables = [[*member.blocks[:width], *[PADDING_BLOCK] * width][:width] for member in members]
            blocks = torch.tensor(tables, device=cache.device).flatten()
            self._groups.append(
                _Group(rows, self.positions[rows].view(len(members), -1), blocks, members[0].start == 0)
            )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        layer = next(self._layers)
        fresh = torch.cat((key.transpose(0, 1), value.transpose(0, 1)), dim=-1)
        layer.flatten(0, 1).index_copy_(0, self._slots, fresh)
        query = query.transpose(0, 1)
        outputs = [_attend_group(group, query[group.rows], fresh, layer, options) for group in self._groups]
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return output.view(1, *query.shape[:2], -1)


def _group(segments: Sequence[Segment], budget: int) -> list[list[Segment]]:
    groups: list[list[Segment]] = []
    for segment in segments:
        last = groups[-1] if groups else []
        if last and len(segment) == len(last[0]) == 1 and (len(last) + 1) * segment.end <= budget:
            last.append(segment)
        else:
            groups.append([segment])
    return groups


def _attend_group(
    group: _Group, query: Tensor, fresh: Tensor, layer: Tensor, options: dict[str, Any]
) -> Tensor:
    """`query` [tokens, heads, dim] to [tokens, heads * dim]."""
    sequences, queries = group.positions.shape
    tokens, _, dim = query.shape
    kv_heads, width = layer.shape[2:]
    window, softcap = options.get("sliding_window"), options.get("softcap")

    if queries > 1 and group.from_start and softcap is None and (window is None or window >= queries):
        cached, mask = fresh[None, group.rows], None
    else:
        cached = layer.index_select(0, group.blocks).view(sequences, -1, kv_heads, width)
        mask = group.mask(window, query.dtype)

    # Query heads that share a key head are folded into one axis, so that keys are never repeated.
    query = query.reshape(tokens, kv_heads, -1, dim)
    if queries == 1:
        cached = cached.transpose(1, 2)  # [sequences, kv_heads, keys, width]
    else:
        query = query.permute(1, 2, 0, 3)  # [kv_heads, shared, queries, dim]
        cached = cached.permute(2, 0, 1, 3).expand(-1, query.shape[1], -1, -1)
    key, value = cached.split_with_sizes((dim, width - dim), dim=-1)

    scale = options.get("scaling") or dim**-0.5
    if softcap is None:
        output = scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale)
    else:
        scores = torch.tanh(query @ key.mT * scale / softcap) * softcap + mask
        output = scores.softmax(dim=-1, dtype=torch.float32).to(value.dtype) @ value
    return (output if queries == 1 else output.permute(2, 0, 1, 3)).reshape(tokens, -1)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attender: Attender,
    **options: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        raise NotImplementedError("it builds its own attention mask")
    return attender.attend(query[0], key[0], value[0], options), None


AttentionInterface.register(IMPLEMENTATION, _attention)
