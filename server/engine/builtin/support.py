"""Finding out at start-up whether the engine runs a model correctly, and up to what length."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from inde.server.engine.builtin.attention import IMPLEMENTATION, PackedBatch, Segment
from inde.server.engine.builtin.hooks import tapped
from inde.server.engine.builtin.kv_cache import KVCache
from inde.server.engine.builtin.model import Model, Unsupported
from inde.server.engine.builtin.prepack import can_prepack, prepack

_UNDERSTOOD = {"scaling", "sliding_window", "softcap", "dropout", "position_ids", "use_cache", "is_causal"}
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_UNSTATED_CONTEXT = 2048
# Of the logits' norm, against the stock model. Rounding alone stays well under these.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.15, torch.float16: 0.05}


@dataclass(frozen=True)
class Anatomy:
    kv_shapes: list[tuple[int, int]]
    context_length: int


@dataclass
class _Probe:
    """Stands in for attention, to see what the model asks of it."""

    kv_shapes: list[tuple[int, int]] = field(default_factory=list)
    windows: set[int | None] = field(default_factory=set)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        asked = {name for name, given in options.items() if given is not None and given is not False}
        if unknown := asked - _UNDERSTOOD:
            raise NotImplementedError(f"its attention takes {', '.join(sorted(unknown))}")
        self.kv_shapes.append((len(key), key.shape[-1] + value.shape[-1]))
        self.windows.add(options.get("sliding_window"))
        return query.new_zeros(1, query.shape[1], len(query), value.shape[-1])


def adapt(model: Model) -> Anatomy:
    """Switches the model to our attention and kernels, and checks it against its stock self."""
    if others := set(getattr(model.config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise Unsupported(model.module, f"it has {', '.join(sorted(others))} layers")
    if not model.module.is_backend_compatible():
        raise Unsupported(model.module, "its attention can't be replaced")

    tokens = torch.randint(
        model.config.vocab_size, (12,), generator=torch.Generator().manual_seed(0)
    ).tolist()
    probe = _Probe()
    try:
        expected = _stock_logits(model, tokens).float()
        model.module.set_attn_implementation(IMPLEMENTATION)
        if can_prepack(model.device, model.dtype):
            prepack(model.module)
        with tapped(model.layers, range(len(model.layers)), {}, stop_early=False) as hidden:
            model.logits(tokens[:2], torch.arange(2, device=model.device), probe, [0])
        if [rows.shape for rows in hidden.values()] != [(2, model.config.hidden_size)] * len(model.layers):
            raise NotImplementedError("its layers have no single residual stream for a gate to read")
        actual = _in_pieces(model, probe.kv_shapes, tokens).float()
        error = ((actual - expected).norm() / expected.norm()).item()
    except Exception as failure:
        raise Unsupported(model.module, failure) from failure
    if not error <= _TOLERANCE[model.dtype]:
        mend = "" if model.dtype == torch.float32 else f" in {model.dtype}; try `--dtype float32`"
        raise Unsupported(model.module, f"when batched, its logits are off by {error:.1%}{mend}")
    return Anatomy(probe.kv_shapes, _context_length(model.config, probe.windows))


def _stock_logits(model: Model, tokens: list[int]) -> Tensor:
    # Eager attention rounds its scores to the dtype, which Qwen2's large ones don't survive.
    if model.module._supports_sdpa and not getattr(model.config, "attn_logit_softcapping", None):
        model.module.set_attn_implementation("sdpa")
    logits: Tensor = model.module(torch.tensor([tokens], device=model.device), use_cache=False).logits[0]
    return logits


def _in_pieces(model: Model, kv_shapes: list[tuple[int, int]], tokens: list[int]) -> Tensor:
    """The logits of `tokens`, prefilled in two chunks and then decoded, each time behind a batch-mate."""
    cache = KVCache(kv_shapes, 2, model.dtype, model.device)
    mate: list[int] = []
    own: list[int] = []
    cache.grow(mate, len(tokens))
    cache.grow(own, len(tokens))
    cache.clean()
    logits = []
    for start, end in ((0, 6), (6, len(tokens) - 1), (len(tokens) - 1, len(tokens))):
        batch = PackedBatch([Segment(start, end, mate), Segment(start, end, own)], cache)
        packed = tokens[::-1][start:end] + tokens[start:end]
        logits.append(model.logits(packed, batch.positions, batch, range(end - start, len(packed))))
    return torch.cat(logits)


def _context_length(config: Any, windows: set[int | None]) -> int:
    limits = [getattr(config, "max_position_embeddings", None) or _UNSTATED_CONTEXT]
    # A window that lives in the model's mask alone doesn't reach us; up to its size it changes nothing.
    window = getattr(config, "sliding_window", None)
    if (
        window
        and windows == {None}
        and "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    ):
        limits.append(window)
    # LongRoPE rescales a whole batch once any position in it passes the original length.
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            limits.append(parameters["original_max_position_embeddings"])
    return int(min(limits))
