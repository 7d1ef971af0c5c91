"""`fit`, `import`, `inspect` and start-up, on a tiny model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from inde.artifacts.bundle import read_bundle
from inde.artifacts.errors import IndeError
from inde.artifacts.store import SHIPPED
from inde.server.cli.main import app
from inde.server.settings import ServeSettings
from inde.server.startup import locate, open_pipeline
from tests.support import SMALL, layer_output, user


def inde(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def start(model, **settings):
    with open_pipeline(ServeSettings(model=str(model), **settings)) as pipeline:
        return pipeline.guard


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def home(tiny_folder, tiny_corpus, tmp_path_factory):
    home = tmp_path_factory.mktemp("fitted")
    inde(
        "fit",
        tiny_folder,
        "--corpus",
        tiny_corpus,
        "--layer",
        1,
        "--home",
        home,
        "--dtype",
        "float32",
        "--credit",
        "By\x1b[2J us",
    )
    return home


@pytest.fixture
def bundle(home):
    return next((home / "bundles").iterdir())


@pytest.fixture
def copy(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "copy")


def test_a_fitted_bundle_is_found_and_shown(tiny_folder, home, bundle):
    threshold = read_bundle(bundle).defenses["inde"].threshold
    assert start(tiny_folder, home=home, dtype="float32").gate.threshold == threshold
    assert start(tiny_folder, home=home, dtype="float32", threshold=0.25).gate.threshold == 0.25
    shown = inde("inspect", bundle)
    assert shown == inde("inspect", tiny_folder, "--home", home)
    assert all(
        fact in shown for fact in ("layer 1", f"{threshold:.4f}", "W_left", "jailbreak", "By\ufffd[2J us")
    )


def test_a_shipped_bundle_is_shown_by_its_models_name():
    assert str(SHIPPED / "smollm2-135m-instruct") in inde("inspect", SMALL)


def test_a_model_without_a_bundle_is_served_only_with_gate_none(tiny_folder):
    with pytest.raises(IndeError, match=r"no bundle.*inde fit.*--gate none"):
        start(tiny_folder)
    assert start(tiny_folder, gate="none").gate is None


def test_a_resharded_copy_is_the_same_model(tiny_folder, copy):
    (copy / "model.safetensors").unlink()
    AutoModelForCausalLM.from_pretrained(tiny_folder, dtype=torch.bfloat16).save_pretrained(
        copy, max_shard_size="1MB"
    )
    original, resharded = (locate(ServeSettings(model=str(each))).identity for each in (tiny_folder, copy))
    assert original.differences(resharded) == []


def test_one_changed_weight_is_another_model(copy, bundle):
    weights = load_file(copy / "model.safetensors")
    weights["model.layers.3.mlp.up_proj.weight"][5, 7] += 1
    save_file(weights, copy / "model.safetensors")
    with pytest.raises(IndeError, match=r"different checkpoint.*inde fit"):
        start(copy, bundle=bundle)


def test_another_chat_template_is_another_model(copy, bundle):
    template = copy / "chat_template.jinja"
    template.write_text(template.read_text().replace("helpful", "terse"))
    with pytest.raises(IndeError, match="different chat template"):
        start(copy, bundle=bundle)


def test_the_canaries_catch_a_model_that_computes_something_else(copy, bundle):
    edit_json(copy / "config.json", hidden_act="tanh")
    with pytest.raises(IndeError, match=r"canary.*inde fit"):
        start(copy, bundle=bundle, dtype="float32")


def test_remote_code_runs_only_when_asked_for(copy, tmp_path):
    (copy / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    edit_json(
        copy / "config.json",
        model_type="custom",
        auto_map={"AutoConfig": "custom.C", "AutoModelForCausalLM": "custom.M"},
    )
    with pytest.raises(IndeError, match="--trust-remote-code"):
        start(copy, gate="none")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "chat_template.jinja").unlink(), "no chat template"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "weights .* can't be loaded"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no model"),
        (lambda folder: edit_json(folder / "config.json", num_hidden_layers=5), "lacks 9 weights"),
    ],
)
def test_an_unusable_model_is_refused_with_the_cause(copy, damage, message):
    damage(copy)
    with pytest.raises(IndeError, match=message):
        start(copy, gate="none")


@pytest.mark.parametrize("option", ["gate", "action", "device"])
def test_an_unknown_name_is_refused(tiny_folder, bundle, option):
    with pytest.raises(IndeError, match="ablate"):
        start(tiny_folder, bundle=bundle, **{option: "ablate"})


def test_imported_tensors_score_as_their_owner_computes(tiny_folder, tiny_corpus, small, tmp_path):
    torch.manual_seed(0)
    r, v, W = torch.randn(32), torch.randn(32), torch.randn(32, 32)
    save_file({"r": r, "v": v, "W": W}, tmp_path / "mine.safetensors")
    command = [
        "import",
        tiny_folder,
        "--tensors",
        tmp_path / "mine.safetensors",
        "--layer",
        2,
        "--position",
        -2,
    ]
    command += ["--dtype", "float32", "--out", tmp_path / "out"]
    assert "calibrated to 5.00%" in inde(*command, "--corpus", tiny_corpus, "--false-positive-rate", 0.05)
    inde(*command, "--threshold", 0)

    canary = read_bundle(tmp_path / "out").defenses["inde"].canaries[0]
    ids = small.tokenizer.apply_chat_template(user(canary.prompt), add_generation_prompt=True)["input_ids"]
    h = layer_output(AutoModelForCausalLM.from_pretrained(tiny_folder), ids, 2)[-2]
    assert canary.score == pytest.approx(float(torch.cosine_similarity(W @ h - v, r, dim=0)), abs=1e-4)
    assert start(tiny_folder, bundle=tmp_path / "out", dtype="float32").gate.threshold == 0
