"""Text to token ids, and token ids to their exact bytes."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING

from thinklab.errors import InputError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SLICE = 2**14  # characters
_SEAM = 32  # more tokens than a cut between two slices adds
# Shows how a tokenizer normalises and splits text.
_PROBE = "She's  PAID $12345.60;\r\n\n\tcafe\u0301 Ｘ² ﬁve 时间 🙂 don't\n"


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and numbers the others from U+0100."""
    printable = [byte for byte in range(256) if 0x21 <= byte <= 0x7E or (byte >= 0xA1 and byte != 0xAD)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(0x100 + i): byte for i, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


class _Pieces(dict[int, bytes]):
    def __init__(self, spell: Callable[[int], bytes]) -> None:
        self._spell = spell

    def __missing__(self, token: int) -> bytes:
        piece = self[token] = self._spell(token)
        return piece


class Vocabulary:
    """A tokenizer seen as bytes, so that a cut inside a character or a marker is never tokenised again."""

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._tokenizer = tokenizer
        self.added = {token: added.content for token, added in tokenizer.get_added_tokens_decoder().items()}
        self._byte_level = "ByteLevel" in repr(tokenizer.decoder)
        self._pieces = _Pieces(self._spell)

    def __len__(self) -> int:
        return self._size

    @cached_property
    def _size(self) -> int:
        return self._tokenizer.get_vocab_size()  # which copies the whole vocabulary

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what decides the tokens, which does not change with the library's file layout."""
        merges = json.loads(self._tokenizer.to_str())["model"].get("merges", [])
        pairs = [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
        decided = [
            sorted(self._tokenizer.get_vocab().items()),
            pairs,
            self.encode(_PROBE + " ".join(sorted(self.added.values()))),
        ]
        return hashlib.sha256(json.dumps(decided).encode()).hexdigest()

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def spelling(self, text: str) -> list[int]:
        """Every token whose bytes are this text, also one that encoding the text would not give."""
        return self._by_piece.get(text.encode(errors="surrogatepass"), [])

    @cached_property
    def _by_piece(self) -> dict[bytes, list[int]]:
        tokens: dict[bytes, list[int]] = {}
        for token in range(len(self)):
            tokens.setdefault(self._spell(token), []).append(token)
        return tokens

    def encode(self, text: str) -> list[int]:
        """The ids of a whole prompt."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: it holds a lone surrogate at {error.start}") from None
        if len(text) >= _SLICE:  # this call lets other threads run meanwhile
            return self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Whether a long text has far more tokens than that. It reads no further than it must to tell."""
        if len(text) <= _SLICE:
            return False
        slices = (text[at : at + _SLICE] for at in range(0, len(text), _SLICE))
        counts = (len(self.encode(part.encode(errors="replace").decode())) - _SEAM for part in slices)
        return any(total > tokens for total in accumulate(counts))

    def encode_fragment(self, text: str) -> tuple[int, ...]:
        """The ids of text that follows other text, without the space that SentencePiece puts in front."""
        ids, wanted = self.encode(text), text.encode()
        for candidate in (ids, self.encode("\n" + text)):
            for skip in range(3):
                if b"".join(self.pieces(candidate[skip:])) == wanted:
                    return tuple(candidate[skip:])
        return tuple(ids)

    def pieces(self, ids: Iterable[int]) -> list[bytes]:
        return list(map(self._pieces.__getitem__, ids))

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.pieces(ids)).decode(errors="replace")

    def _spell(self, token: int) -> bytes:
        if token in self.added:
            return self.added[token].encode()
        text = self._tokenizer.id_to_token(token) or ""  # embeddings are often padded beyond the vocabulary
        if self._byte_level:
            return b"".join(bytes([_ALPHABET[c]]) if c in _ALPHABET else c.encode() for c in text)
        if match := _BYTE_TOKEN.fullmatch(text):
            return bytes.fromhex(match[1])
        # Decoders treat a text's first token differently, so the second of two is what a token adds.
        once, twice = (self._tokenizer.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
        return twice[len(once) :].encode()
