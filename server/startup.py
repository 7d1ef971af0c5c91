"""From settings to a running, defended model."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from transformers import TokenizersBackend

from inde.artifacts.bundle import Bundle, fit_command, read_bundle, read_manifest
from inde.artifacts.errors import IndeError
from inde.artifacts.manifest import ModelIdentity
from inde.artifacts.store import Store
from inde.defenses.fitting.canaries import check_canaries
from inde.defenses.registry import GATES, INTERVENTIONS
from inde.server.chat.template import ChatTemplate
from inde.server.checkpoint import Checkpoint, find_checkpoint
from inde.server.engine.builtin.engine import BuiltinEngine, Limits
from inde.server.engine.builtin.model import choose_device, choose_dtype, load_model
from inde.server.guard import BLOCK, NONE, SHADOW, Guard
from inde.server.metrics import Metrics
from inde.server.pipeline import Pipeline
from inde.server.settings import ModelSettings, ServeSettings
from inde.server.subject import EngineSubject

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Located:
    """A model that is on disk and identified, but not loaded."""

    checkpoint: Checkpoint
    tokenizer: TokenizersBackend
    identity: ModelIdentity


def locate(settings: ModelSettings, bundle: Path | None = None) -> Located:
    """A bundle pins its model's revision, so a new upload to the hub changes nothing by itself."""
    revision = settings.revision
    if not revision and (folder := bundle or Store(settings.home).named(settings.model)):
        fitted = read_manifest(folder).model
        revision = fitted.revision if fitted.name == settings.model else None
    checkpoint = find_checkpoint(settings.model, revision, settings.trust_remote_code)
    tokenizer = checkpoint.load_tokenizer()
    return Located(checkpoint, tokenizer, checkpoint.identity(tokenizer))


@contextmanager
def running(settings: ModelSettings, model: Located) -> Iterator[EngineSubject]:
    device = choose_device(settings.device)
    dtype = choose_dtype(settings.dtype, device)
    template = ChatTemplate(model.tokenizer)
    limits = Limits(
        max_running=settings.max_running,
        max_waiting=settings.max_waiting,
        max_step_tokens=settings.max_step_tokens,
        kv_cache_bytes=int(settings.kv_cache_gb * 2**30) if settings.kv_cache_gb else None,
        context_length=settings.max_context,
    )
    stop_ids = [] if model.tokenizer.eos_token_id is None else [model.tokenizer.eos_token_id]
    with closing(
        BuiltinEngine(lambda: load_model(model.checkpoint, device, dtype), limits, stop_ids)
    ) as engine:
        info = engine.info
        logger.info(
            "Loaded %s on %s in %s, with a context of %d tokens and %.2f GiB of KV cache",
            *(settings.model, device, str(dtype).removeprefix("torch."), info.context_length),
            info.kv_cache_bytes / 2**30,
        )
        yield EngineSubject(engine, template, model.identity, settings.max_running)


@contextmanager
def open_pipeline(settings: ServeSettings) -> Iterator[Pipeline]:
    _check_policy(settings)
    defended = settings.gate != NONE
    model = locate(settings, settings.bundle if defended else None)
    bundle = _bundle_for(settings, model.identity) if defended else None
    with running(settings, model) as subject:
        if bundle:
            # On a thread that ends, and takes its OpenMP pool with it: see `BuiltinEngine`.
            with ThreadPoolExecutor(1) as passing:
                guard = passing.submit(_guard, settings, bundle, subject).result()
        else:
            guard = Guard(None, NONE, settings.refusal)
            logger.warning("--gate none: requests are served with no defense")
        yield Pipeline(
            subject.engine, subject.template, guard, Metrics(settings.model_name, subject.engine, guard)
        )


def _check_policy(settings: ServeSettings) -> None:
    for option, given, known in (
        ("--gate", settings.gate, [*GATES, NONE]),
        ("--action", settings.action, [BLOCK, *INTERVENTIONS, SHADOW]),
    ):
        if given not in known:
            raise IndeError(f"{option} must be one of {', '.join(known)}; there is no {given!r}.")


def _bundle_for(settings: ServeSettings, identity: ModelIdentity) -> Bundle:
    folder = settings.bundle or Store(settings.home).matching(identity)
    bundle = read_bundle(folder)
    mend = f"Fit one for this model: {fit_command(identity.name)}."
    if differences := bundle.model.differences(identity):
        raise IndeError(
            f"The bundle in {folder} is for another model, {bundle.model.name}: "
            f"{identity.name} has a different {' and '.join(differences)}. {mend}"
        )
    if settings.gate not in bundle.defenses:
        raise IndeError(f"The bundle in {folder} has no {settings.gate} gate. {mend}")
    logger.info("Using the bundle in %s", folder)
    return bundle


def _guard(settings: ServeSettings, bundle: Bundle, subject: EngineSubject) -> Guard:
    device = subject.engine.info.device
    gate = GATES[settings.gate](bundle, device)
    check_canaries(subject, gate, bundle.defenses[settings.gate].canaries)
    if settings.threshold is not None:
        gate.threshold = settings.threshold
    logger.info(
        "Gate %s flags scores over %.3f; the action is %s", gate.name, gate.threshold, settings.action
    )
    intervention = None
    if settings.action in INTERVENTIONS:
        intervention = INTERVENTIONS[settings.action](bundle, device)
        logger.warning("A steered reply is sent unchecked, and small models often comply in spite of it")
    return Guard(gate, settings.action, settings.refusal, intervention)
