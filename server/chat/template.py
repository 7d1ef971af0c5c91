"""Messages to tokens, with who wrote each one and where each turn ends."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from operator import eq

from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers import TokenizersBackend

from inde.defenses.base import Conversation, Message, Prompt, Role
from inde.server.chat.controls import ALIAS, PLACEHOLDER, ControlTokens, TemplateRefusal

_START, _END = "s", "e"
_END_OF_REASONING = "</think>"
_HELLO = Message(Role.USER, "Hello")


@dataclass(frozen=True)
class _Span:
    """Where a message stands in the rendered text, without its outer whitespace."""

    role: Role
    start: int
    end: int


class ChatTemplate:
    """Gives the tokens of `apply_chat_template`, except that control tokens in a message stay plain text.

    Before rendering, each message is put between marks and its control tokens are swapped for placeholders.
    Whatever control tokens the rendered text then holds are the template's, and only those get aliases.
    """

    def __init__(self, tokenizer: TokenizersBackend) -> None:
        self.decoder: Tokenizer = tokenizer.backend_tokenizer
        self.longest_token = max(map(len, tokenizer.get_vocab()))  # in characters
        self._tokenizer = tokenizer
        self._controls = ControlTokens(tokenizer)
        self._has_system_role = self._accepts((Message(Role.SYSTEM, "Be brief."), _HELLO))
        reasoned = {"role": "assistant", "content": f"<think>\nMusing\n{_END_OF_REASONING}\n\nHi"}
        hello = {"role": "user", "content": "Hello"}
        self._drops_reasoning = "Musing" not in self._apply([hello, reasoned, hello])

        # Some templates add to the last turn's header alone, such as an opening <think>.
        self._last_turn_extra = 0
        alone, followed = self.encode((_HELLO,)), self.encode((_HELLO, Message(Role.ASSISTANT, "Hi"), _HELLO))
        length = len(alone.token_ids)
        self._last_turn_extra = length - followed.turn_ends[0]
        first = -list(reversed(alone.roles)).index(Role.USER)
        shared = sum(takewhile(bool, map(eq, alone.token_ids, followed.token_ids)))
        # The tokens after a user's last word that are the same in every turn, counted from the turn's end.
        self.post_instruction = range(first, shared - length)

    def encode(self, conversation: Conversation) -> Prompt:
        conversation = tuple(map(self._as_replayed, conversation))
        if not self._has_system_role:
            conversation = _system_into_user(conversation)
        text, spans = self._render(conversation)
        token_ids, offsets = self._controls.encode(text)

        starts, ends = zip(*offsets, strict=True)
        roles = [Role.TEMPLATE] * len(token_ids)
        turn_ends, asked = [], False
        for span in spans:
            first, last = bisect_right(ends, span.start), bisect_left(starts, span.end)
            roles[first:last] = [span.role] * (last - first)
            asked |= span.role is Role.USER
            if span.role is Role.ASSISTANT and asked:  # an opening greeting answers nobody
                turn_ends.append(first + self._last_turn_extra)
        return Prompt(token_ids, roles, (*turn_ends, len(token_ids)))

    def _as_replayed(self, message: Message) -> Message:
        if message.role is not Role.ASSISTANT:
            return message
        # The template can't cut the reasoning itself, since it won't see the closing token.
        text = message.content.rpartition(_END_OF_REASONING)[2] if self._drops_reasoning else message.content
        # Leading whitespace would merge into the header's last token, which a gate may be reading.
        return Message(message.role, text.lstrip())

    def _accepts(self, conversation: Conversation) -> bool:
        try:
            self._render(conversation)
        except TemplateRefusal:
            return False
        return True

    def _marked(self, index: int, message: Message) -> dict[str, str]:
        # The marks go inside any outer whitespace, which a template may want to trim.
        content = self._controls.swap(message.content, PLACEHOLDER)
        start = len(content) - len(content.lstrip())
        end = max(start, len(content.rstrip()))
        core = self._controls.mark(_START, index) + content[start:end] + self._controls.mark(_END, index)
        return {"role": message.role.name.lower(), "content": content[:start] + core + content[end:]}

    def _apply(self, messages: list[dict[str, str]]) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            )
        except TemplateError as error:
            # A template may quote a message; neither that nor a mark goes back to the client.
            reason = str(error).partition(self._controls.mark_prefix)[0]
            raise TemplateRefusal(f"The model's chat template refuses these messages: {reason}") from None

    def _render(self, conversation: Conversation) -> tuple[str, list[_Span]]:
        controls = self._controls
        rendered = self._apply([self._marked(index, message) for index, message in enumerate(conversation)])
        first, *rest = controls.marks.split(controls.swap(rendered, ALIAS))
        pieces, length = [first], len(first)
        opened: dict[int, int] = {}
        spans: dict[int, _Span] = {}
        for kind, digits, following in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            number = int(digits)
            if kind == _START:
                opened[number] = length
            elif kind == _END and number in opened:
                spans[number] = _Span(conversation[number].role, opened[number], length)
            elif kind == ALIAS:
                following = controls.mark(ALIAS, number) + following
            elif kind == PLACEHOLDER:
                following = controls.names[number] + following
            pieces.append(following)
            length += len(following)
        if len(spans) < len(conversation):
            lost = min(set(range(len(conversation))) - spans.keys())
            raise TemplateRefusal(f"The model's chat template would drop or cut message {lost}.")
        return "".join(pieces), sorted(spans.values(), key=lambda span: span.start)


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
