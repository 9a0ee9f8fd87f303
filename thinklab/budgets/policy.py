"""A request's rule and budgets, worked out in tokens for one prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from thinklab.budgets.formats import NO_THINKING, Format
from thinklab.budgets.markers import Marker, Markers
from thinklab.budgets.turns import Turns
from thinklab.budgets.vocabulary import Vocabulary


@dataclass(frozen=True)
class Policy:
    """All that a `Trace` needs to hold an output to its budgets."""

    vocabulary: Vocabulary
    markers: Markers | None
    eos: tuple[int, ...]
    max_tokens: int
    reply_limit: int | None = None
    stop: tuple[Marker, ...] = ()
    prompt: Sequence[int] = ()
    thinks: bool = False
    opened: bool = False  # the prompt ends inside the block
    keep: int | None = None  # counted thinking tokens before the injection
    counts_opener: bool = True
    scans: bool = False  # see `Inject.scans`
    whole_characters: bool = False
    close_wins_tie: bool = True  # a close of the model's own, right at the budget, stands
    sampled_close: bool = False
    inject: tuple[int, ...] = ()
    on_eos: tuple[int, ...] = ()  # injected in place of an EOS in the thinking; with none, the EOS ends the output
    waits: int = 0
    wait_ids: tuple[int, ...] = ()
    by_operator: bool = False  # the limit operator can hold the thinking budget with no help from the host
    scored: bool = False  # the trace keeps each token's log-probability and entropy
    turns: Turns = field(default_factory=Turns)

    @property
    def format(self) -> Format:
        return self.markers.format if self.markers else NO_THINKING

    @property
    def probe_format(self) -> Format:
        """The format with the white space that the model itself writes around its closing marker."""
        own = self.markers.own_padding if self.markers else None
        return replace(self.format, padding=own) if own else self.format

    def cut_at(self, position: int) -> "Policy":
        """This policy of the operator rule, with `position` as its thinking budget."""
        return replace(self, keep=position, on_eos=self.inject)
