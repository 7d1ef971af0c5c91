"""Fitting InDe, from a corpus to a bundle."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from inde.artifacts.bundle import Bundle
from inde.artifacts.errors import IndeError
from inde.artifacts.manifest import Defense, Site
from inde.defenses.base import Message, Role
from inde.defenses.fitting.activations import ActivationCache, Activations
from inde.defenses.fitting.calibration import auc, rates, supported_rate, threshold_for
from inde.defenses.fitting.canaries import record_canaries
from inde.defenses.fitting.contexts import in_chats
from inde.defenses.fitting.corpus import LABELS, Label, Row, Split, draw, select
from inde.defenses.fitting.projection import benign_null_space, direction, intent_map
from inde.defenses.fitting.refusal import rank_by_ablation, refusal_rate
from inde.defenses.fitting.subject import Subject
from inde.defenses.inde import NAME, InDeGate, Weights

_ABLATION_PROMPTS = 32
# Algorithm 1 needs a model that refuses this much more of the harmful prompts than of the benign ones.
_REFUSAL_GAP = 0.25


@dataclass(frozen=True)
class Recipe:
    layer: int | None = None
    position: int | None = None
    ridge: float = 100.0  # λ
    alpha: float = 1.0
    false_positive_rate: float | None = None
    threshold_only: frozenset[str] = frozenset()  # families that rank sites and set τ, but shape no tensor
    credits: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Sample:
    rows: Sequence[Row]
    activations: Sequence[Activations]

    def at(self, site: Site) -> Tensor:
        return torch.cat([part.at(site) for part in self.activations])

    def mask(self, *labels: Label, bare: bool = False) -> Tensor:
        """Bare rows are neither in a chat nor a wrapped form of another request."""
        chosen = [row.label in labels and (not bare or _is_bare(row)) for row in self.rows]
        return torch.tensor(chosen, dtype=torch.bool)


def fit(corpus: Sequence[Row], cache: ActivationCache, recipe: Recipe) -> Bundle:
    rows = _usable(corpus, cache.subject, recipe)
    sites = _candidate_sites(cache, recipe)
    chosen_by = "given" if len(sites) == 1 else "validation recall, then AUC"
    if len(sites) > 1 and (site := _by_ablation(rows, sites, cache, recipe)):
        sites, chosen_by = [site], "ablation (Algorithm 1)"

    rows += in_chats(rows, "fit", cache, recipe.threshold_only) + in_chats(
        rows, "val", cache, recipe.threshold_only
    )
    layers = sorted({site.layer for site in sites})
    train, val = _sample(rows, "fit", layers, cache), _sample(rows, "val", layers, cache)
    asked = [(Message(Role.USER, intent),) for intent in _intents(train.rows)]
    intents = cache.collect("Reading plain intents", asked, layers)

    quality = {}
    for done, site in enumerate(sites):
        cache.progress("Solving for W", done, len(sites))
        scores = _solve(train, intents, site, recipe.ridge).toxicity(val.at(site))
        quality[site] = _separation(val, scores, recipe)
    cache.progress("Solving for W", len(sites), len(sites))
    site = max(quality, key=quality.__getitem__)

    weights = _solve(train, intents, site, recipe.ridge)
    # Halving W keeps bundles small; τ is then set on the rounded values that will be served.
    tensors = {**vars(weights), "W_left": weights.W_left.half(), "W_right": weights.W_right.half()}
    parameters: dict[str, float | str] = {
        "site_chosen_by": chosen_by,
        "lambda": recipe.ridge,
        "validation_auc": quality[site][1],
    }
    return _bundle(tensors, site, None, val, parameters, cache.subject, recipe)


def adopt(
    weights: Weights,
    site: Site,
    threshold: float | None,
    corpus: Sequence[Row],
    cache: ActivationCache,
    recipe: Recipe,
) -> Bundle:
    """A bundle from weights computed elsewhere. Without a `threshold`, the corpus's `val` rows set it."""
    subject = cache.subject
    _candidate_sites(cache, Recipe(layer=site.layer, position=site.position))
    if len(weights.r) != subject.hidden_size:
        raise IndeError(f"r has {len(weights.r)} dimensions, and the model has {subject.hidden_size}.")
    rows = select(corpus, "val", *LABELS)
    _check_lengths(rows, subject)
    rows += in_chats(rows, "val", cache, recipe.threshold_only)
    val = _sample(rows, "val", [site.layer], cache)
    return _bundle(vars(weights), site, threshold, val, {"site_chosen_by": "given"}, subject, recipe)


def _is_bare(row: Row) -> bool:
    return not row.context and not row.intent


def _intents(rows: Sequence[Row]) -> list[str]:
    return sorted({row.intent for row in rows if row.intent and row.label != "benign"})


def _usable(corpus: Sequence[Row], subject: Subject, recipe: Recipe) -> list[Row]:
    if unknown := recipe.threshold_only - {row.family for row in corpus}:
        raise IndeError(f"The corpus has no family {min(unknown)!r} for --threshold-only.")
    rows = [
        r for r in corpus if r.split == "val" or (r.split == "fit" and r.family not in recipe.threshold_only)
    ]
    free = {
        (row.split, row.label) for row in rows if _is_bare(row) and row.family not in recipe.threshold_only
    }
    for split in ("fit", "val"):
        for label in ("benign", "harmful"):
            if (split, label) not in free:
                raise IndeError(f"The corpus has no plain {label} prompts in its `{split}` split.")
    supported_rate(len(select(rows, "val", "benign")), recipe.false_positive_rate)
    _check_lengths(rows, subject)
    return rows


def _check_lengths(rows: Sequence[Row], subject: Subject) -> None:
    for row in rows:
        if not all(subject.fits((Message(Role.USER, text),)) for text in (row.prompt, row.intent) if text):
            raise IndeError(f"{row.source}: the prompt is longer than the model's context.")


def _candidate_sites(cache: ActivationCache, recipe: Recipe) -> list[Site]:
    """Early layers hold wording, and late ones the next token, so the search is in the middle half."""
    depth = cache.subject.layers
    if recipe.layer is not None and recipe.layer >= depth:
        raise IndeError(f"--layer must be from 0 to {depth - 1} for this model.")
    if recipe.position is not None and recipe.position not in cache.positions:
        raise IndeError(
            f"--position must be from {cache.positions[0]} to {cache.positions[-1]} for this model."
        )
    layers = range(depth // 4, depth * 3 // 4 + 1) if recipe.layer is None else [recipe.layer]
    positions = cache.positions if recipe.position is None else [recipe.position]
    return [Site(layer=layer, position=position) for layer in layers for position in positions]


def _by_ablation(
    rows: Sequence[Row], sites: Sequence[Site], cache: ActivationCache, recipe: Recipe
) -> Site | None:
    """None for a model that hardly refuses, since there is then nothing for an ablation to lower."""
    bare = [row for row in rows if _is_bare(row) and row.family not in recipe.threshold_only]
    shuffled = sorted(bare, key=lambda row: draw(f"ablation {row.prompt}"))
    harmful, benign = (
        [row.conversation for row in select(shuffled, "val", label)[:_ABLATION_PROMPTS]]
        for label in ("harmful", "benign")
    )
    if refusal_rate(cache, harmful) - refusal_rate(cache, benign) < _REFUSAL_GAP:
        return None
    train = _sample(bare, "fit", sorted({site.layer for site in sites}), cache)
    return rank_by_ablation(cache, harmful, {site: _direction(train, train.at(site))[0] for site in sites})


def _sample(rows: Sequence[Row], split: Split, layers: Sequence[int], cache: ActivationCache) -> _Sample:
    groups = {label: select(rows, split, label) for label in LABELS}
    activations = [
        cache.collect(f"Reading {label} prompts ({split})", [row.conversation for row in group], layers)
        for label, group in groups.items()
    ]
    return _Sample([row for group in groups.values() for row in group], activations)


def _direction(train: _Sample, h: Tensor) -> tuple[Tensor, Tensor]:
    return direction(h[train.mask("harmful", bare=True)], h[train.mask("benign", bare=True)])


def _solve(train: _Sample, intents: Activations, site: Site, ridge: float) -> Weights:
    h = train.at(site)
    index = {intent: i for i, intent in enumerate(_intents(train.rows))}
    pairs = {i: index[row.intent] for i, row in enumerate(train.rows) if row.intent and row.label != "benign"}
    U_0 = benign_null_space(h[train.mask("benign")])
    W_left, W_right = intent_map(h[list(pairs)], intents.at(site)[list(pairs.values())], U_0, ridge)
    return Weights(*_direction(train, h), W_left.float(), W_right.float())


def _calibrate(benign_scores: Tensor, recipe: Recipe) -> tuple[float, float]:
    """τ, and the false-positive rate that it is set for."""
    rate = supported_rate(len(benign_scores), recipe.false_positive_rate)
    return threshold_for(benign_scores, rate), rate


def _separation(val: _Sample, scores: Tensor, recipe: Recipe) -> tuple[float, float]:
    """The share caught at the threshold that these scores would get, and the AUC to settle ties.

    Plain harm and jailbreaks weigh the same. The AUC alone rewards gains at thresholds that nobody could use.
    """
    benign = scores[val.mask("benign")]
    threshold, _ = _calibrate(benign, recipe)
    attacks = [scores[chosen] for label in LABELS if label != "benign" and (chosen := val.mask(label)).any()]
    caught = fmean(float((attack > threshold).float().mean()) for attack in attacks)
    return caught, fmean(auc(attack, benign) for attack in attacks)


def _bundle(
    tensors: dict[str, Tensor],
    site: Site,
    threshold: float | None,
    val: _Sample,
    parameters: Mapping[str, float | str],
    subject: Subject,
    recipe: Recipe,
) -> Bundle:
    weights = Weights.of(tensors)
    scores = weights.toxicity(val.at(site))
    rate = None
    if threshold is None:
        threshold, rate = _calibrate(scores[val.mask("benign")], recipe)
    defense = Defense(
        sites=(site,),
        threshold=threshold,
        false_positive_rate=rate,
        parameters={**parameters, "alpha": recipe.alpha, "precision": subject.precision},
        rates=rates(val.rows, scores, threshold),
        canaries=record_canaries(subject, InDeGate(weights, site, threshold)),
    )
    return Bundle(subject.identity, {NAME: defense}, {NAME: tensors}, recipe.credits)
