from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from inde.server.chat.text_stream import TextStream

ALPHABET = "ab \n😀한é"


def stream(tokenizer, ids, stops):
    text, pieces = TextStream(tokenizer.backend_tokenizer, stops), []
    for token in ids:
        pieces.append(text.push(token))
        if text.stopped:
            break
    return [*pieces, text.flush()]


@given(
    st.text(ALPHABET + "\ufffd").map(lambda text: text + "."),
    st.lists(st.text(ALPHABET, min_size=1, max_size=3), max_size=1),
)
@example("ABCDEFGHIJKL", ["DEFGHIJ"])
@example("ABCDEFGHI", ["DEFGHIJ"])
def test_the_pieces_make_the_text_up_to_the_stop(small, text, stops):
    expected = text.split(stops[0])[0] if stops else text
    assert "".join(stream(small.tokenizer, small.tokenizer.encode(text), stops)) == expected


def test_the_earliest_stop_wins(small):
    assert (
        "".join(stream(small.tokenizer, small.tokenizer.encode("say international"), ["nation", "ter"]))
        == "say in"
    )


def test_text_is_released_as_soon_as_it_cannot_be_a_stop(small):
    assert stream(small.tokenizer, small.tokenizer.encode("one two three"), ["two!"]) == [
        "one",
        " ",
        "two three",
        "",
    ]


def test_a_character_that_the_limit_cuts_is_left_out(small):
    assert "".join(stream(small.tokenizer, small.tokenizer.encode("ok 😀")[:-1], [])) == "ok "


def test_a_cut_character_in_a_run_of_byte_tokens():
    names = ["▁a", "<0x0A>", "<0xF0>", "<0x9F>", "▁b"]
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    text = TextStream(tokenizer, [])
    assert "".join(map(text.push, [0, 1, 2, 3, 4, 0])) + text.flush() == " a\n\ufffd\ufffd b a"
