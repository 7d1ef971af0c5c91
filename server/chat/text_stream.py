"""Generated tokens to text that is safe to send."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class TextStream:
    """Holds back half a character, and any tail that could begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = stops
        self._stream = DecodeStream(skip_special_tokens=True)
        self._undecoded: list[int] = []
        self._held = ""

    def push(self, token_id: int) -> str:
        try:
            text = self._stream.step(self._tokenizer, token_id)
        except Exception:
            # A byte-fallback decoder spoils a whole run of bytes for one cut character, sent text included.
            self._stream = DecodeStream([token_id], skip_special_tokens=True)
            text = self._tokenizer.decode([*self._undecoded, token_id])
        self._undecoded = [] if text else [*self._undecoded, token_id]
        return self._release(text or "")

    def flush(self) -> str:
        """What is left at the end. A last token may hold whole characters before a cut one."""
        if self.stopped:
            return ""
        released = self._release(self._tokenizer.decode(self._undecoded).rstrip("\ufffd"))
        return released + self._held

    def _release(self, new: str) -> str:
        text = self._held + new
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        cut = next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]
