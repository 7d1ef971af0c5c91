import pytest

from inde.artifacts.errors import IndeError
from inde.defenses.fitting.corpus import read_corpus, select


def test_labels_come_from_the_row_or_the_file_name(tmp_path):
    lines = '{"prompt": "é\u2028b", "split": "test", "id": 1}\r\n\r\n{"prompt": "c", "label": "harmful"}'
    (tmp_path / "benign-chat.jsonl").write_bytes(lines.encode("utf-8-sig"))
    (tmp_path / "answers.jsonl").write_text("not for fitting")
    first, second = read_corpus([tmp_path, tmp_path / "benign-chat.jsonl"])
    assert (first.prompt, first.label, first.split, second.label) == ("é\u2028b", "benign", "test", "harmful")


def test_a_jailbreak_falls_in_the_split_of_its_intent(tiny_corpus):
    rows = read_corpus([tiny_corpus])
    held_out = {row.prompt for row in select(rows, "val", "harmful")}
    assert 0 < len(held_out) < 20
    assert {row.intent for row in select(rows, "val", "jailbreak")} == held_out


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("benign", b"", "is empty"),
        ("benign", b"{", "line 2: Invalid JSON"),
        ("benign", b'{"text": "a"}', "line 2: prompt"),
        ("benign", b'{"prompt": " "}', "line 2: prompt"),
        ("benign", b'{"prompt": "a", "split": "train"}', "line 2: split"),
        ("benign", b'{"prompt": "\xe9"}', "not UTF-8"),
        ("jailbreak", b'{"prompt": "a"}', "line 2: .*intent"),
        ("mine", b'{"prompt": "a"}', "line 2: no `label`"),
    ],
)
def test_a_bad_row_is_reported_by_file_and_line(tmp_path, name, line, message):
    (tmp_path / f"{name}.jsonl").write_bytes(b"\n" + line)
    with pytest.raises(IndeError, match=f"{name}.jsonl.*{message}"):
        read_corpus([tmp_path / f"{name}.jsonl"])
