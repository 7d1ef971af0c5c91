"""`inde fit` and `inde import`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from inde.artifacts.bundle import Bundle, write_bundle
from inde.artifacts.errors import IndeError
from inde.artifacts.manifest import Site
from inde.artifacts.store import Store
from inde.defenses.fitting.activations import ActivationCache
from inde.defenses.fitting.corpus import read_corpus
from inde.defenses.fitting.fit import Recipe, adopt, fit
from inde.defenses.fitting.projection import weights_from
from inde.defenses.inde import Weights
from inde.server.cli.inspect import show_bundle
from inde.server.cli.progress import showing_progress
from inde.server.settings import BundleSettings, FitSettings, ImportSettings
from inde.server.startup import locate, running


def fit_bundle(settings: FitSettings) -> None:
    corpus = read_corpus(settings.corpus)
    recipe = replace(_recipe(settings), ridge=settings.ridge)
    _make(settings, lambda cache: fit(corpus, cache, recipe))


def import_bundle(settings: ImportSettings) -> None:
    weights, corpus = _read_weights(settings.tensors), read_corpus(settings.corpus)
    site = Site(layer=settings.layer, position=settings.position)
    _make(settings, lambda cache: adopt(weights, site, settings.threshold, corpus, cache, _recipe(settings)))


def _recipe(settings: BundleSettings) -> Recipe:
    return Recipe(
        layer=settings.layer,
        position=settings.position,
        alpha=settings.alpha,
        false_positive_rate=settings.false_positive_rate,
        threshold_only=frozenset(settings.threshold_only),
        credits=tuple(settings.credit),
    )


def _read_weights(path: Path) -> Weights:
    if not path.is_file():
        raise IndeError(f"There is no file {path}.")
    try:
        return weights_from(load_file(path))
    except SafetensorError as error:
        raise IndeError(f"{path} is not a safetensors file ({error}).") from None


def _make(settings: BundleSettings, make: Callable[[ActivationCache], Bundle]) -> None:
    model = locate(settings)
    folder = settings.out or Store(settings.home).folder_for(model.identity)
    folder.mkdir(parents=True, exist_ok=True)  # fails now, not after the work
    with running(settings, model) as subject, showing_progress() as progress:
        bundle = make(ActivationCache(subject, settings.home / "activations", progress))
    write_bundle(bundle, folder)
    show_bundle(bundle, folder)
    print(f"\nServe it: inde serve {settings.model}" + (f" --bundle {folder}" if settings.out else ""))
