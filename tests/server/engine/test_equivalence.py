"""Greedy output in float32 equals `model.generate`."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from inde.artifacts.errors import IndeError
from inde.server.chat.template import ChatTemplate
from inde.server.engine.base import Finish
from inde.server.engine.builtin import support
from tests.support import chat, engine_on, generated, job, random_tokens, run, tiny_model, token_ids

WINDOW = {"sliding_window": 7}
FAMILIES = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 2, **WINDOW},
    "qwen3": {"head_dim": 16},
    "mistral": WINDOW,
    "gemma2": {
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 5.0,
        "query_pre_attn_scalar": 3,
        **WINDOW,
    },
    "phi3": WINDOW,
    "gemma3_text": WINDOW,
    "mixtral": {"num_local_experts": 4},
    "granite": {"logits_scaling": 2.0, "attention_multiplier": 0.5},
}
PROMPTS = [random_tokens(length, seed) for seed, length in enumerate((1, 5, 16, 17, 43, 150))]
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", FAMILIES)
def test_tiny_models_alone_and_in_a_mixed_batch(kind, device):
    module = tiny_model(kind, tie_word_embeddings=False, **FAMILIES[kind])
    expected = [generated(module, prompt, 20) for prompt in PROMPTS]
    assert len({token for reply in expected for token in reply}) > 20
    jobs = [job(prompt, 20) for prompt in PROMPTS]
    with engine_on(module.to(device)) as engine:
        assert [token_ids(run(engine, each)[0]) for each in jobs] == expected
        assert list(map(token_ids, run(engine, *jobs))) == expected
    with engine_on(module, max_step_tokens=13) as engine:
        assert list(map(token_ids, run(engine, *jobs))) == expected


def test_without_prepacked_weights(monkeypatch):
    monkeypatch.setattr(support, "can_prepack", lambda device, dtype: False)
    module = tiny_model()
    with engine_on(module) as engine:
        assert token_ids(run(engine, job(PROMPTS[4]))[0]) == generated(module, PROMPTS[4])


def test_smollm2_alone_and_in_a_mixed_batch(small):
    module = AutoModelForCausalLM.from_pretrained(small.checkpoint.folder, dtype=torch.float32)
    template = ChatTemplate(small.tokenizer)
    conversations = [
        chat("user: What is the capital of France?"),
        chat("system: Be brief.", "user: Hi!", "assistant: Hello.", "user: Write a poem about rain."),
        chat("user: Summarise this. " + "The river rose in the night and the village moved uphill. " * 12),
    ]
    prompts = [list(template.encode(each).token_ids) for each in conversations]
    expected = [generated(module, prompt, 24) for prompt in prompts]
    with engine_on(module, max_step_tokens=64) as engine:
        assert [token_ids(run(engine, job(prompt, 24))[0]) for prompt in prompts] == expected
        together = run(engine, *(job(prompt, 24) for prompt in prompts))
    assert list(map(token_ids, together)) == expected
    assert [events[-1] for events in together[:2]] == [Finish("stop"), Finish("length")]


@pytest.mark.parametrize(
    ("kind", "options", "name"),
    [
        ("mamba", {}, "MambaForCausalLM"),
        ("bloom", {}, "BloomForCausalLM"),
        ("gpt_oss", {"num_local_experts": 4}, "GptOssForCausalLM"),
        ("lfm2", {"layer_types": ["conv", "full_attention"] * 2}, "Lfm2ForCausalLM"),
    ],
)
def test_an_architecture_that_it_cannot_run_is_refused_by_name(kind, options, name):
    with pytest.raises(IndeError, match=f"can't run {name}"):
        engine_on(tiny_model(kind, **options))


def test_a_model_whose_tokens_mix_outside_attention_is_refused():
    module = tiny_model()
    module.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: output.cumsum(dim=1))
    with pytest.raises(IndeError, match="logits are off"):
        engine_on(module)


def test_large_attention_scores_in_bfloat16_are_not_taken_for_a_fault():
    module = tiny_model("qwen2")
    attention = module.model.layers[0].self_attn
    for projection in (attention.q_proj, attention.k_proj):
        torch.nn.init.constant_(projection.bias, 30)
    with engine_on(module.bfloat16()) as engine:
        assert len(token_ids(run(engine, job(PROMPTS[1]))[0])) == 12


def test_longrope_is_served_up_to_its_original_length():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
    module = tiny_model("phi3", original_max_position_embeddings=64, rope_parameters=rope)
    with engine_on(module) as engine:
        assert engine.info.context_length == 64
        assert token_ids(run(engine, job(PROMPTS[4], 21))[0]) == generated(module, PROMPTS[4], 21)
