"""Keeping a client's text from becoming control tokens."""

import re
import secrets
from collections.abc import Sequence

from tokenizers import AddedToken, Tokenizer
from transformers import TokenizersBackend

from inde.artifacts.errors import IndeError

ALIAS, PLACEHOLDER = "a", "p"
_LOOKS_LIKE_CONTROL = re.compile("<[|\uff5c].*[|\uff5c]>")


class TemplateRefusal(IndeError):
    """The model's template or tokenizer can't express this conversation."""


class ControlTokens:
    """A copy of a tokenizer that knows control tokens only by secret aliases, so their names are text."""

    def __init__(self, tokenizer: TokenizersBackend) -> None:
        self.mark_prefix = f"<{secrets.token_hex(12)}"
        self.marks = re.compile(f"{self.mark_prefix}([a-z])([0-9]+)>")
        # Some models don't flag their turn or tool tokens as special; the template or their shape tells.
        source = tokenizer.get_chat_template()
        tokens = {
            token_id: token
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special
            or (token.content.strip() and token.content in source)
            or _LOOKS_LIKE_CONTROL.fullmatch(token.content)
        }
        self.names = {token_id: token.content for token_id, token in tokens.items()}
        self._ids = {name: token_id for token_id, name in self.names.items()}
        self._pattern = re.compile(
            "|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)"
        )
        self._forbidden = tokens.keys() - {tokenizer.unk_token_id}

        self._plain = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._plain.no_truncation()
        self._plain.no_padding()
        self._plain.add_special_tokens([AddedToken(name, special=True) for name in self._ids])
        self._plain.encode_special_tokens = True
        self._plain.add_tokens(
            [
                AddedToken(self.mark(ALIAS, i), lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized)
                for i, t in tokens.items()
            ]
        )
        self._real_ids = {self._plain.token_to_id(self.mark(ALIAS, i)): i for i in tokens}

    def mark(self, kind: str, number: int) -> str:
        """A string that no client can guess."""
        return f"{self.mark_prefix}{kind}{number}>"

    def swap(self, text: str, kind: str) -> str:
        """With a mark of this kind, numbered by token id, for each control token's name."""
        return self._pattern.sub(lambda found: self.mark(kind, self._ids[found[0]]), text)

    def encode(self, text: str) -> tuple[list[int], Sequence[tuple[int, int]]]:
        """The model's token ids, and each one's characters in `text`."""
        # Unlike the tokenizer's `encode`, this releases the GIL.
        encoding = self._plain.encode_batch([text], add_special_tokens=False)[0]
        ids = encoding.ids
        if not self._forbidden.isdisjoint(ids):
            raise TemplateRefusal("A message holds a control token that this model can't read as text.")
        return [self._real_ids.get(token_id, token_id) for token_id in ids], encoding.offsets
