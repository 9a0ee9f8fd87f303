"""Gives each logged output as the one text that the model wrote."""

import re

from thinklab.budgets.formats import CHANNELS
from thinklab.budgets.markers import PromptState
from thinklab.budgets.quoted import used_at
from thinklab.budgets.request import Request
from thinklab.chat.prompts import Chat
from thinklab.logs.outputs import Output
from thinklab.logs.trunks import BEFORE, INSIDE, as_mention

_END_TOKEN = re.compile(r"<[|｜](?:im_end|endoftext|eot_id|end_of_text|end▁of▁sentence|return|call)[|｜]>|<turn\|>")
_SURROGATE = re.compile("[\ud800-\udfff]")
_BARE_CHANNELS = re.compile(r"analysis(.*?)assistantfinal", re.DOTALL)


def with_headers(text: str) -> str:
    """Puts back the headers of gpt-oss, of which a decoder that skips special tokens leaves the bare words."""
    bare = _BARE_CHANNELS.match(text)
    return bare[1].join((CHANNELS.opener, CHANNELS.end)) + text[bare.end() :] if bare else text


class Joiner:
    def __init__(self, chat: Chat) -> None:
        assert chat.markers is not None
        self.opener, self.closer = chat.markers.start.text if chat.markers.start else None, chat.markers.end.text
        self.format = chat.markers.format
        self._template_opens = chat.prompt("?", Request(template_arguments=chat.switch.on)).state.opened
        own = (re.escape(text) for token in chat.eos if (text := chat.vocabulary.decode([token])))
        self._end = re.compile("|".join([*own, _END_TOKEN.pattern]))

    def whole(self, output: Output) -> Output:
        text, thinking, finish = output.text, output.reasoning, output.finish
        if self.format.header_end and thinking is None:
            text = with_headers(text)
            text = self.format.opener + text.removeprefix("analysis") if text.startswith("analysis") else text
        bare, (inside, after) = (thinking or "").strip(), self.format.padding
        if thinking is not None and self.closer in text and bare in text.rpartition(self.closer)[0]:  # it is in both
            text = text.replace(bare, as_mention(bare, self.closer), 1) if bare else text
        elif thinking is not None:
            # A server's parser drops the markers, and some drop the line breaks around them too.
            thinking = self._mentions(thinking, output)
            if self.opener and not self._template_opens and not thinking.lstrip().startswith(self.opener):
                thinking = self.opener + inside * (not thinking.startswith("\n")) + thinking
            if text and self.opener:
                thinking += inside * (not thinking.endswith("\n"))
                text = after * (not text.startswith("\n")) + text
            text = thinking + self.closer + text if text else thinking
        if ended := self._end.search(text):  # what follows is padding
            text, finish = text[: ended.start()], "stop"
        return output._replace(text=_SURROGATE.sub("\ufffd", text), finish=finish)

    def start(self, output: Output) -> PromptState | None:
        """Where the output starts, if its own markers tell."""
        thinking, *closed = self.format.closing.split(output.text, maxsplit=1)
        if self.opener and (
            self.format.opening.search(thinking) or (closed and self.format.header_end and not thinking)
        ):
            return BEFORE
        return INSIDE if closed or output.reasoning else None

    def _mentions(self, thinking: str, output: Output) -> str:
        """A field of thinking ends where the field does. A closing marker within it is only spoken of."""
        before, closed, after = thinking.rpartition(self.closer)
        if closed and after.strip() in ("", output.text.strip()):
            thinking = before
        elif not output.text and output.finish == "stop" and used_at(thinking, self.closer):
            return thinking  # the server's parser missed the marker, and the field holds the response too
        return as_mention(thinking, self.closer)
