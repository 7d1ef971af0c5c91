"""A stock transformers model, called on packed tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from inde.artifacts.errors import IndeError
from inde.server.checkpoint import Checkpoint
from inde.server.engine.builtin.attention import Attender


class Unsupported(IndeError):
    def __init__(self, module: PreTrainedModel, reason: object) -> None:
        super().__init__(f"The built-in engine can't run {type(module).__name__} correctly: {reason}.")


class Model:
    def __init__(self, module: PreTrainedModel) -> None:
        self.module = module.eval().requires_grad_(False)
        self.config: Any = module.config.get_text_config(decoder=True)
        self.device: torch.device = module.device
        self.dtype: torch.dtype = module.dtype
        count = getattr(self.config, "num_hidden_layers", None)
        stacks = (part for part in module.get_decoder().modules() if isinstance(part, nn.ModuleList))
        layers = next((stack for stack in stacks if len(stack) == count), None)
        if layers is None:
            raise Unsupported(module, "it has no single stack of decoder layers")
        self.layers = layers

    def logits(
        self, tokens: Sequence[int], positions: Tensor, attender: Attender, rows: Sequence[int]
    ) -> Tensor:
        """[rows, vocabulary]"""
        output = self.module(
            input_ids=torch.tensor([tokens], device=self.device),
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=torch.tensor(rows or [0], device=self.device),
            attender=attender,
        )
        logits: Tensor = output.logits[0]
        return logits


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if name.partition(":")[0] not in ("cpu", "cuda"):
        raise IndeError(f"--device must be cpu, cuda or cuda:N; there is no {name!r}.")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise IndeError(f"The device {name} can't be used: {str(error).splitlines()[0]}") from None


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. float16 is never chosen, since some models overflow in it."""
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        # oneDNN also says yes where it only emulates bfloat16, and it obeys ONEDNN_MAX_CPU_ISA.
        native = (
            bool(torch.cpu.get_capabilities().get("avx512_bf16"))
            and torch.backends.mkldnn.is_available()
            and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )
    return torch.bfloat16 if native else torch.float32


def load_model(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Model:
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            dtype=dtype,
            attn_implementation="eager",
            use_safetensors=True,
            trust_remote_code=checkpoint.trust_remote_code,
            output_loading_info=True,
        )
        module, report = loaded
        module.to(device)
    except Exception as error:
        raise checkpoint.load_error("weights", error) from error
    if missing := sorted(report["missing_keys"]):
        raise IndeError(
            f"The checkpoint of {checkpoint.name} lacks {len(missing)} weights, such as {missing[0]}."
        )
    return Model(module)
