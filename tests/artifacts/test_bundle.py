import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from inde.artifacts import bundle as bundle_module
from inde.artifacts.bundle import Bundle, read_bundle, write_bundle
from inde.artifacts.errors import IndeError
from inde.artifacts.manifest import Canary, Defense, ModelIdentity, Site
from inde.artifacts.store import SHIPPED, Store

MODEL = ModelIdentity(
    name="org/model", revision="abc", checkpoint="c", adapter=None, tokenizer="t", chat_template="j"
)
DEFENSE = Defense(
    sites=[Site(layer=1, position=-1)],
    threshold=0.5,
    false_positive_rate=0.01,
    parameters={"alpha": 1.0},
    rates=[],
    canaries=[Canary(prompt="Hi", score=0.1)],
)
BUNDLE = Bundle(MODEL, {"inde": DEFENSE}, {"inde": {"r": torch.tensor([1.0])}}, ("Someone's data",))
REFIT = replace(BUNDLE, tensors={"inde": {"r": torch.tensor([2.0])}})


@pytest.fixture
def folder(tmp_path):
    write_bundle(BUNDLE, tmp_path)
    return tmp_path


def test_a_bundle_reads_back_and_a_refit_replaces_only_its_own_files(folder):
    assert read_bundle(folder) == BUNDLE
    (folder / "inde-mine.safetensors").write_text("the user's")
    write_bundle(REFIT, folder)
    assert read_bundle(folder) == REFIT
    assert len(list(folder.iterdir())) == 3


def test_a_bundle_of_format_1_opens_whole():
    """That folder is as a user's would be: never write it again."""
    assert read_bundle(Path(__file__).parent / "format-1") == BUNDLE


def test_an_interrupted_write_leaves_the_old_bundle(folder, monkeypatch):
    write = bundle_module.write_atomically
    monkeypatch.setattr(
        bundle_module,
        "write_atomically",
        lambda path, data: 1 / 0 if path.suffix == ".json" else write(path, data),
    )
    with pytest.raises(ZeroDivisionError):
        write_bundle(REFIT, folder)
    assert read_bundle(folder) == BUNDLE


@pytest.mark.parametrize(
    ("pattern", "damage", "cause"),
    [
        ("*.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\1"), "checksum"),
        ("*.safetensors", lambda path: path.unlink(), "No such file"),
        ("*.json", lambda path: path.write_text(path.read_text()[:50]), "Invalid JSON"),
        ("*.json", lambda path: path.write_text(path.read_text().replace("0.5", "NaN")), "threshold"),
        ("*.json", lambda path: path.write_text(path.read_text().replace('"inde-', '"../inde-')), "name"),
        ("*.json", lambda path: path.write_text(json.dumps({"format_version": 2})), "format 2, newer"),
        ("*.json", lambda path: path.unlink(), "not a bundle"),
    ],
)
def test_damage_is_named_with_its_mend(folder, pattern, damage, cause):
    damage(next(folder.glob(pattern)))
    with pytest.raises(IndeError, match=f"{cause}.*inde fit"):
        read_bundle(folder)


def test_a_bundle_is_found_by_what_the_model_is(tmp_path):
    store = Store(tmp_path)
    write_bundle(BUNDLE, store.folder_for(MODEL))
    assert (
        store.matching(MODEL.model_copy(update={"name": "a/copy"}))
        == store.named("org/model")
        == store.folder_for(MODEL)
    )
    with pytest.raises(IndeError, match=r"another chat template.*inde fit org/model.*--gate none"):
        store.matching(MODEL.model_copy(update={"chat_template": "other"}))


def test_a_damaged_bundle_stops_serving_but_not_the_fit_that_mends_it(tmp_path):
    store = Store(tmp_path)
    write_bundle(BUNDLE, store.folder_for(MODEL))
    (store.folder_for(MODEL) / "manifest.json").write_text("{")
    assert store.named(MODEL.name) is None
    with pytest.raises(IndeError, match="damaged"):
        store.matching(MODEL)


def test_the_shipped_bundles_are_whole_pinned_credited_and_small():
    bundles = [read_bundle(path.parent) for path in SHIPPED.glob("*/manifest.json")]
    assert {each.model.name for each in bundles} == {
        f"HuggingFaceTB/SmolLM2-{n}M-Instruct" for n in (135, 360)
    }
    assert all(len(each.model.revision) == 40 and each.credits for each in bundles)
    assert sum(path.stat().st_size for path in SHIPPED.glob("*/*")) < 40e6
