"""Messages to tokens, such that only the template can produce a control token."""

import re
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass

from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer
from transformers import TokenizersBackend

from inde.artifacts.errors import IndeError
from inde.defenses.base import Conversation, Message, Prompt, Role


class TemplateRefusal(IndeError):
    """The model's template can't express this conversation."""


@dataclass(frozen=True)
class _Span:
    """Where a message stands in the rendered text, without its outer whitespace."""

    role: Role
    indent: str  # the whitespace that it began with, which the template may have kept
    start: int
    end: int


class ChatTemplate:
    """Gives the tokens of `apply_chat_template`, except that control tokens in a message stay plain text.

    Before rendering, each message is put between secret marks and its control tokens are swapped for
    secret placeholders. Whatever control tokens the rendered text then holds are the template's. They are
    renamed to secret aliases, which are the only names that our copy of the tokenizer knows them by.
    """

    def __init__(self, tokenizer: TokenizersBackend) -> None:
        self._tokenizer = tokenizer
        self._secret = secrets.token_hex(12)
        self.decoder: Tokenizer = tokenizer.backend_tokenizer

        # Some models don't mark their turn or tool tokens as special; their templates give them away.
        source = tokenizer.get_chat_template()
        controls = {
            token_id: token
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special or (token.content.strip() and token.content in source)
        }
        self._plain = Tokenizer.from_str(self.decoder.to_str())
        self._plain.no_truncation()
        self._plain.no_padding()
        self._plain.add_special_tokens(
            [AddedToken(token.content, special=True) for token in controls.values()]
        )
        self._plain.encode_special_tokens = True
        self._plain.add_tokens(
            [
                AddedToken(self._mark("a", i), lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized)
                for i, t in controls.items()
            ]
        )
        self._real_ids = {self._plain.token_to_id(self._mark("a", i)): i for i in controls}
        self._control_ids = {token.content: i for i, token in controls.items()}
        self._control_texts = {i: token.content for i, token in controls.items()}
        self._forbidden = controls.keys() - {tokenizer.unk_token_id}
        longest_first = sorted(self._control_ids, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or r"(?!)")
        self._marks = re.compile(f"<{self._secret}([a-z])([0-9]+)>")
        self._has_system_role = self._accepts((Message(Role.SYSTEM, "a"), Message(Role.USER, "b")))

    def encode(self, conversation: Conversation) -> Prompt:
        if not self._has_system_role:
            conversation = _system_into_user(conversation)
        text, spans = self._render(conversation)
        # Unlike `encode`, this releases the GIL.
        encoding = self._plain.encode_batch([text], add_special_tokens=False)[0]
        if not self._forbidden.isdisjoint(encoding.ids):
            raise TemplateRefusal("A message holds a control token that this model can't read as text.")
        token_ids = [self._real_ids.get(token_id, token_id) for token_id in encoding.ids]

        starts, ends = zip(*encoding.offsets, strict=True)
        roles = [Role.TEMPLATE] * len(token_ids)
        turn_ends: list[int] = []
        for span in spans:
            first, last = bisect_right(ends, span.start), bisect_left(starts, span.end)
            roles[first:last] = [span.role] * (last - first)
            # An opening greeting answers nobody.
            if span.role is Role.ASSISTANT and (turn_ends or Role.USER in roles[:first]):
                indent = span.indent if text.endswith(span.indent, 0, span.start) else ""
                turn_ends.append(min(first, bisect_left(starts, span.start - len(indent))))
        return Prompt(token_ids, roles, (*turn_ends, len(token_ids)))

    def post_instruction_length(self) -> int:
        """How many tokens the template puts after a user's last word."""
        roles = self.encode((Message(Role.USER, "Hello"),)).roles
        return list(reversed(roles)).index(Role.USER)

    def _accepts(self, conversation: Conversation) -> bool:
        try:
            self._render(conversation)
        except TemplateRefusal:
            return False
        return True

    def _mark(self, kind: str, number: int) -> str:
        return f"<{self._secret}{kind}{number}>"

    def _swap_controls(self, text: str, kind: str) -> str:
        return self._control.sub(lambda found: self._mark(kind, self._control_ids[found[0]]), text)

    def _marked(self, index: int, message: Message) -> dict[str, str]:
        # The marks go inside any outer whitespace, which a template may want to trim.
        content = self._swap_controls(message.content, "p")
        start = len(_indent(content))
        end = max(start, len(content.rstrip()))
        core = self._mark("s", index) + content[start:end] + self._mark("e", index)
        return {"role": message.role.name.lower(), "content": content[:start] + core + content[end:]}

    def _render(self, conversation: Conversation) -> tuple[str, list[_Span]]:
        messages = [self._marked(index, message) for index, message in enumerate(conversation)]
        try:
            rendered = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            # A template may quote a message; neither that nor the secret goes back to the client.
            reason = str(error).partition(f"<{self._secret}")[0]
            raise TemplateRefusal(f"The model's chat template refuses these messages: {reason}") from None

        first, *rest = self._marks.split(self._swap_controls(str(rendered), "a"))
        pieces, length = [first], len(first)
        opened: dict[int, int] = {}
        spans: dict[int, _Span] = {}
        for kind, digits, following in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            number = int(digits)
            if kind == "s":
                opened[number] = length
            elif kind == "e" and number in opened:
                message = conversation[number]
                spans[number] = _Span(message.role, _indent(message.content), opened[number], length)
            elif kind == "a":
                following = self._mark(kind, number) + following
            elif kind == "p":
                following = self._control_texts[number] + following
            pieces.append(following)
            length += len(following)
        if len(spans) < len(conversation):
            lost = min(set(range(len(conversation))) - spans.keys())
            raise TemplateRefusal(f"The model's chat template would drop or cut message {lost}.")
        return "".join(pieces), sorted(spans.values(), key=lambda span: span.start)


def _indent(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def _system_into_user(conversation: Iterable[Message]) -> Conversation:
    """For templates with no system role: system text joins the next user turn, or else the last."""
    merged: list[Message] = []
    pending: list[str] = []
    for message in conversation:
        if message.role is Role.SYSTEM:
            pending.append(message.content)
        elif message.role is Role.USER:
            merged.append(Message(Role.USER, "\n\n".join([*pending, message.content])))
            pending = []
        else:
            merged.append(message)
    if pending:
        before = [merged.pop().content] if merged and merged[-1].role is Role.USER else []
        merged.append(Message(Role.USER, "\n\n".join(before + pending)))
    return tuple(merged)
