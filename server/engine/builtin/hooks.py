"""The one place that reads and writes a model's activations."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from inde.defenses.base import Intervention


class _DeepEnough(Exception):
    pass


@contextmanager
def tapped(
    layers: nn.ModuleList, reads: Collection[int], writes: Mapping[Intervention, Tensor], stop_early: bool
) -> Iterator[dict[int, Tensor]]:
    """Yields a dict that the forward pass fills with the output [tokens, d] of each layer in `reads`.

    `writes` gives each intervention's gains. With `stop_early`, the pass ends at the last layer read.
    """
    hidden: dict[int, Tensor] = {}

    def hook(index: int, module: nn.Module, inputs: Any, output: Any) -> Any:
        stream = (output[0] if isinstance(output, tuple) else output)[0]
        for intervention, gain in writes.items():
            if index in intervention.layers:
                stream = intervention.apply(stream, gain)
        if index in reads:
            hidden[index] = stream.clone()  # some models add to the stream in place
            if stop_early and index == max(reads):
                raise _DeepEnough
        return (stream[None], *output[1:]) if isinstance(output, tuple) else stream[None]

    with ExitStack() as stack:
        for index in {*reads, *(layer for intervention in writes for layer in intervention.layers)}:
            stack.enter_context(layers[index].register_forward_hook(partial(hook, index)))
        try:
            yield hidden
        except _DeepEnough:
            return
