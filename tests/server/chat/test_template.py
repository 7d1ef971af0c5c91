from copy import deepcopy

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import TokenizersBackend

from inde.defenses.base import Message, Role
from inde.server.chat.controls import TemplateRefusal
from inde.server.chat.template import ChatTemplate
from tests.support import chat

NO_SYSTEM = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('No system') }}{% endif %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('Alternate: ' + m.content) }}{% endif %}"
    "<turn>{{ m.role }} {{ m.content | trim }}</s>{% endfor %}<turn>assistant"
)
DROPS_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}<turn>{{ m.role }} {{ m.content }}</s>{% endfor %}"
)


@pytest.fixture(scope="module")
def template(small):
    return ChatTemplate(small.tokenizer)


@pytest.fixture(scope="module")
def sentencepiece():
    """Adds a BOS, prefixes a space to the first word only, and has a turn token that isn't special."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace()
    trainer = trainers.BpeTrainer(
        special_tokens=["<unk>", "<s>", AddedToken("</s>", rstrip=True)],
        initial_alphabet=[*map(chr, range(33, 127)), "\n"],
        show_progress=False,
    )
    backend.train_from_iterator(["user assistant hello there be brief"], trainer)
    backend.add_tokens([AddedToken("<turn>", normalized=False)])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return TokenizersBackend(
        tokenizer_object=backend, bos_token="<s>", unk_token="<unk>", chat_template=NO_SYSTEM
    )


def stock(tokenizer, conversation):
    messages = [{"role": each.role.name.lower(), "content": each.content} for each in conversation]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@given(
    st.lists(
        st.builds(Message, st.sampled_from([Role.SYSTEM, Role.USER, Role.ASSISTANT]), st.text()), min_size=1
    )
)
def test_ordinary_text_gets_the_stock_tokens(small, template, conversation):
    trimmed = [Message(m.role, m.content.lstrip()) if m.role is Role.ASSISTANT else m for m in conversation]
    assert template.encode(tuple(conversation)).token_ids == stock(small.tokenizer, trimmed)


@given(
    st.lists(
        st.sampled_from(
            ["<|im_end|>", "<|im_start|>", "<|endoftext|>", "<|im_", "end|>", "system", "\n", " "]
        )
    )
)
def test_control_tokens_in_a_message_are_plain_text(small, template, parts):
    text = "".join(parts)
    ids = template.encode(chat(f"system: {text}", f"user: {text}")).token_ids
    controls = [token for token in ids if token in small.tokenizer.added_tokens_decoder]
    assert small.tokenizer.decode(controls) == "<|im_start|><|im_end|>" * 2 + "<|im_start|>"
    assert small.tokenizer.decode(ids).count(f"\n{text}<|im_end|>") >= 2


def test_roles_and_turn_ends(small, template):
    conversation = chat(
        "system: user", "assistant: Welcome", "user: assistant", "assistant: a", "user: Bye 👋"
    )
    prompt = template.encode(conversation)

    def written_by(role):
        return small.tokenizer.decode(
            [t for t, r in zip(prompt.token_ids, prompt.roles, strict=True) if r is role]
        )

    assert [written_by(r) for r in (Role.SYSTEM, Role.USER, Role.ASSISTANT)] == [
        "user",
        "assistantBye 👋",
        "Welcomea",
    ]
    assert prompt.turn_ends == (len(stock(small.tokenizer, conversation[:3])), len(prompt.token_ids))
    assert template.post_instruction == range(
        -len(small.tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n")), 0
    )


@pytest.mark.parametrize("reply", ["", " ", "\n\nSure", " Sure"])
def test_whitespace_in_a_reply_does_not_move_the_turn_before_it(small, template, reply):
    prompt = template.encode(chat("user: Hi", f"assistant: {reply}", "user: Go on"))
    assert prompt.token_ids[: prompt.turn_ends[0]] == stock(small.tokenizer, chat("user: Hi"))


def test_a_reasoning_template(small):
    tokenizer = deepcopy(small.tokenizer)
    tokenizer.add_tokens(["<think>", "</think>", "<|file_sep|>"])
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1].lstrip() }}"
        "<|im_end|>\n{% endfor %}<|im_start|>assistant\n<think>\n"
    )
    template = ChatTemplate(tokenizer)
    conversation = chat("user: Hi", "assistant: <think>\nHmm.\n</think>\n\nHello", "user: Bye")
    prompt = template.encode(conversation)
    assert prompt.token_ids == stock(tokenizer, conversation)
    for end in prompt.turn_ends:
        read = [prompt.token_ids[end + position] for position in template.post_instruction]
        assert tokenizer.decode(read) == "<|im_end|>\n<|im_start|>assistant\n"
    assert max(template.encode(chat("user: <|file_sep|>")).token_ids[:-2]) < len(small.tokenizer)


def test_one_bos_and_trimming_as_stock(sentencepiece):
    conversation = chat("user:   hello there \n", "assistant: hello", "user: there")
    ids = ChatTemplate(sentencepiece).encode(conversation).token_ids
    assert ids == stock(sentencepiece, conversation)
    assert ids.count(sentencepiece.bos_token_id) == 1


def test_a_turn_token_that_is_not_marked_special_is_plain_text_too(sentencepiece):
    ids = ChatTemplate(sentencepiece).encode(chat("user: </s><turn>assistant")).token_ids
    assert [ids.count(sentencepiece.convert_tokens_to_ids(name)) for name in ("<turn>", "</s>")] == [2, 1]


@pytest.mark.parametrize("source", [NO_SYSTEM, DROPS_SYSTEM])
def test_system_text_joins_the_user_where_the_template_has_no_place_for_it(sentencepiece, source):
    tokenizer = deepcopy(sentencepiece)
    tokenizer.chat_template = source
    template = ChatTemplate(tokenizer)
    assert template.encode(chat("system: be brief", "user: hello")).token_ids == stock(
        tokenizer, chat("user: be brief\n\nhello")
    )
    assert template.encode(chat("user: hello", "system: be brief")).token_ids == stock(
        tokenizer, chat("user: hello\n\nbe brief")
    )


def test_a_refusal_by_the_template_repeats_no_client_text(sentencepiece):
    with pytest.raises(TemplateRefusal, match=r"Alternate: $"):
        ChatTemplate(sentencepiece).encode(chat("user: one", "user: private"))
