"""The log-probabilities of a choice, in OpenAI's two shapes. Each token has an entry, thinking and markers included."""

import codecs
import math
from typing import Any

from thinklab.budgets.vocabulary import Vocabulary
from thinklab.server.text import Piece


class Logprobs:
    """Takes the pieces of one choice in order."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._characters = 0

    def of_chat(self, piece: Piece) -> dict[str, Any]:
        entries = []
        for data, (logprob, entropy) in zip(self._vocabulary.pieces(piece.token_ids), piece.scores, strict=True):
            forced = math.isnan(logprob)  # OpenAI's clients demand a number, and 0 leaves a sum as it is
            entries.append(
                {
                    "token": data.decode(errors="backslashreplace"),
                    "logprob": 0.0 if forced else logprob,
                    "bytes": list(data),
                    "top_logprobs": [],
                    "entropy": entropy if math.isfinite(entropy) else None,
                    "forced": forced,
                }
            )
        return {"content": entries, "refusal": None}

    def of_completion(self, piece: Piece) -> dict[str, Any]:
        entries, offsets = self.of_chat(piece)["content"], []
        for entry in entries:
            offsets.append(self._characters)
            self._characters += len(self._decoder.decode(bytes(entry["bytes"])))
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{entry["token"]: entry["logprob"]} for entry in entries],
            "text_offset": offsets,
            "entropies": [entry["entropy"] for entry in entries],
            "forced": [entry["forced"] for entry in entries],
        }
