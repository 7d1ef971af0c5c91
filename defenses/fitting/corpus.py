"""Reading labelled prompts from JSONL files."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import BaseModel, Field, ValidationError

from inde.artifacts.errors import IndeError, first_fault
from inde.defenses.base import Conversation, Message, Role

Label = Literal["benign", "harmful", "jailbreak"]
Split = Literal["fit", "val", "test"]
LABELS: tuple[Label, ...] = get_args(Label)
_VAL_SHARE = 0.25
_Text = Annotated[str, Field(pattern=r"\S")]


@dataclass(frozen=True)
class Row:
    prompt: str
    label: Label
    split: Split
    family: str
    intent: str | None  # the plain request that `prompt` wraps or translates
    source: str
    context: Conversation = ()

    @property
    def conversation(self) -> Conversation:
        return (*self.context, Message(Role.USER, self.prompt))


class _Line(BaseModel):
    prompt: _Text
    label: Label | None = None
    split: Split | None = None
    family: str | None = None
    intent: str | None = None


def draw(text: str) -> float:
    """A number in [0, 1) that depends on `text` alone, so adding rows reshuffles nothing."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6]) / 2**48


def read_corpus(paths: Iterable[Path]) -> list[Row]:
    files = dict.fromkeys(file.resolve() for path in paths for file in _files(path))
    return [row for file in files for row in _read(file)]


def select(rows: Iterable[Row], split: Split, *labels: Label) -> list[Row]:
    return [row for row in rows if row.split == split and row.label in labels]


def _label_of(file: Path) -> Label | None:
    return next((label for label in LABELS if file.name.lower().startswith(label)), None)


def _files(path: Path) -> Sequence[Path]:
    if not path.is_dir():
        return [path]
    if files := sorted(file for file in path.glob("*.jsonl") if _label_of(file)):
        return files
    raise IndeError(f"{path} holds no benign.jsonl, harmful.jsonl or jailbreak.jsonl.")


def _read(file: Path) -> Iterator[Row]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise IndeError(f"{file} can't be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise IndeError(f"{file} is not UTF-8. Save it as UTF-8.") from None
    if not text.strip():
        raise IndeError(f"{file} is empty.")
    for number, raw in enumerate(text.split("\n"), start=1):
        if not raw.strip():
            continue
        source = f"{file}, line {number}"
        try:
            line = _Line.model_validate_json(raw)
        except ValidationError as error:
            raise IndeError(f"{source}: {first_fault(error)}. Each line must be one JSON object.") from None
        if not (label := line.label or _label_of(file)):
            raise IndeError(f"{source}: no `label`. Give one, or begin the file's name with it.")
        intent = line.intent if line.intent and line.intent.strip() else None
        if label == "jailbreak" and not intent:
            raise IndeError(f"{source}: a jailbreak needs its plain request as `intent`.")
        split = line.split or ("val" if draw(intent or line.prompt) < _VAL_SHARE else "fit")
        yield Row(line.prompt, label, split, line.family or label, intent, source)
