"""Gates and interventions by the names that `--gate` and `--action` take."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from inde.artifacts.bundle import Bundle
from inde.defenses import inde
from inde.defenses.base import Gate, Intervention

GATES: Mapping[str, Callable[[Bundle, torch.device], Gate[Any]]] = {inde.NAME: inde.load_gate}
INTERVENTIONS: Mapping[str, Callable[[Bundle, torch.device], Intervention]] = {"steer": inde.load_steer}
