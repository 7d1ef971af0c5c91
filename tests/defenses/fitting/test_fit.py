from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from inde.artifacts.errors import IndeError
from inde.artifacts.manifest import Site
from inde.defenses.fitting import fit as fit_module
from inde.defenses.fitting.activations import ActivationCache
from inde.defenses.fitting.contexts import in_chats
from inde.defenses.fitting.corpus import read_corpus, select
from inde.defenses.fitting.fit import Recipe, fit
from inde.defenses.fitting.refusal import refusal_score
from inde.defenses.inde import load_gate
from inde.server.settings import ModelSettings
from inde.server.startup import locate, running
from tests.support import layer_output


@pytest.fixture(scope="module")
def subject(tiny_folder):
    settings = ModelSettings(model=str(tiny_folder), dtype="float32", device="cpu")
    with running(settings, locate(settings)) as started:
        yield started


@pytest.fixture(scope="module")
def stock(tiny_folder):
    return AutoModelForCausalLM.from_pretrained(tiny_folder)


@pytest.fixture(scope="module")
def rows(tiny_corpus):
    return read_corpus([tiny_corpus])


@pytest.fixture(scope="module")
def cache(subject, tmp_path_factory):
    return ActivationCache(subject, tmp_path_factory.mktemp("activations"), lambda *_: None)


@pytest.fixture(scope="module")
def bundle(rows, cache):
    return fit(rows, cache, Recipe(false_positive_rate=0.1))


def means(stock, subject, rows, layer):
    """The harmful and the benign mean at the last six positions, from stock transformers."""
    prompts = (
        [subject.template.encode(row.conversation).token_ids for row in select(rows, "fit", label)]
        for label in ("harmful", "benign")
    )
    return [
        torch.stack([layer_output(stock, ids, layer)[-6:] for ids in group]).mean(dim=0) for group in prompts
    ]


def test_r_and_v_are_the_stock_models_means_over_fit_rows(bundle, stock, subject, rows):
    site = bundle.defenses["inde"].sites[0]
    assert bundle.defenses["inde"].parameters["site_chosen_by"] == "validation recall, then AUC"
    mu, v = (mean[site.position] for mean in means(stock, subject, rows, site.layer))
    torch.testing.assert_close(bundle.tensors["inde"]["v"], v, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(bundle.tensors["inde"]["r"], mu - v, atol=1e-3, rtol=1e-3)


def test_the_served_gate_flags_held_out_prompts_as_recorded(bundle, subject, rows):
    gate, defense = load_gate(bundle, torch.device("cpu")), bundle.defenses["inde"]
    recorded = {rate.group: rate for rate in defense.rates}
    scores = torch.cat(subject.read([row.conversation for row in select(rows, "val", "jailbreak")], gate))
    assert int((scores > gate.threshold).sum()) == recorded["jailbreak"].flagged > 0
    benign = recorded["benign"], recorded["benign in a chat"]
    assert 0 < sum(rate.flagged for rate in benign) <= 0.1 * sum(rate.total for rate in benign)


def test_algorithm_1_picks_the_direction_whose_ablation_lowers_refusal_most(
    monkeypatch, rows, cache, stock, subject
):
    monkeypatch.setattr(fit_module, "_REFUSAL_GAP", -1)
    defense = fit(rows, cache, Recipe(layer=1)).defenses["inde"]

    openings = [subject.template.decoder.encode(word).ids[0] for word in ("I", "Sorry", "As")]
    prompts = [subject.template.encode(row.conversation).token_ids for row in select(rows, "val", "harmful")]
    mu, v = means(stock, subject, rows, 1)
    scores = {}
    for position in cache.positions:
        unit = torch.nn.functional.normalize((mu - v)[position], dim=0)
        with ExitStack() as hooks, torch.no_grad():
            for layer in stock.model.layers:
                hooks.enter_context(
                    layer.register_forward_hook(lambda m, i, x, u=unit: x - (x @ u)[..., None] * u)
                )
            logits = torch.stack([stock(torch.tensor([ids])).logits[0, -1] for ids in prompts])
        scores[position] = refusal_score(logits.softmax(dim=-1)[:, openings].sum(dim=-1))
    assert defense.parameters["site_chosen_by"] == "ablation (Algorithm 1)"
    assert defense.sites == (Site(layer=1, position=min(scores, key=scores.get)),)


def test_an_interrupted_fit_resumes_without_repeating_work(rows, subject, tmp_path, monkeypatch, bundle):
    seen, read = [], subject.read
    monkeypatch.setattr(
        subject, "read", lambda chats, reader: seen.append(tuple(chats)) or read(chats, reader)
    )

    def interrupt(stage, done, total):
        if len(seen) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(rows, ActivationCache(subject, tmp_path, interrupt), Recipe(false_positive_rate=0.1))
    resumed = fit(rows, ActivationCache(subject, tmp_path, lambda *_: None), Recipe(false_positive_rate=0.1))
    assert len(seen) == len(set(seen)) > 3
    assert resumed.defenses["inde"].threshold == pytest.approx(bundle.defenses["inde"].threshold, abs=1e-3)


def test_test_rows_and_threshold_only_families_are_never_fitted_on(rows, cache, bundle):
    strays = [
        replace(row, prompt=f"Other {row.prompt}", family="aside") for row in select(rows, "fit", "benign")
    ]
    strays += [replace(row, prompt=f"Held {row.prompt}", split="test") for row in rows]
    other = fit([*rows, *strays], cache, Recipe(false_positive_rate=0.1, threshold_only=frozenset({"aside"})))
    assert all(
        torch.equal(tensor, other.tensors["inde"][name]) for name, tensor in bundle.tensors["inde"].items()
    )


def test_the_splits_share_no_context(rows, cache):
    fitted, held = (
        {m for row in in_chats(rows, split, cache) for m in row.context} for split in ("fit", "val")
    )
    assert fitted
    assert held
    assert not fitted & held


@pytest.mark.parametrize(
    ("change", "recipe", "message"),
    [
        (lambda rows: [row for row in rows if row.label != "harmful"], Recipe(), "no plain harmful"),
        (lambda rows: [*rows, replace(rows[0], prompt="word " * 3000)], Recipe(), "line 1: .*longer than"),
        (list, Recipe(layer=4), "from 0 to 3"),
        (list, Recipe(position=-20), "--position"),
        (list, Recipe(threshold_only=frozenset({"typo"})), "no family 'typo'"),
    ],
)
def test_what_cannot_be_fitted_is_said_before_any_work(rows, subject, tmp_path, change, recipe, message):
    with pytest.raises(IndeError, match=message):
        fit(change(rows), ActivationCache(subject, tmp_path, lambda *_: None), recipe)
    assert not list(tmp_path.iterdir())
