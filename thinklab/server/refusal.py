"""Errors in the shape that OpenAI's clients read."""

from typing import Any

from thinklab.errors import InputError, ThinklabError

_LONGEST_MESSAGE = 800  # a message may quote a value, which may be megabytes long


class Refusal(ThinklabError):
    """An answer with an HTTP error status. `param` names the field at fault."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(shortened(message))
        self.status = status
        self.param = param and shortened(param)
        self.code = code

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        """What a client is told of `error`. The text of an unforeseen one stays in the log."""
        if isinstance(error, Refusal):
            return error
        if isinstance(error, InputError):
            return cls(400, str(error), param=error.field)
        if isinstance(error, ThinklabError):
            return cls(500, str(error))
        return cls(500, f"the server failed with {type(error).__name__}: its log has the details")

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def shortened(text: str) -> str:
    half = _LONGEST_MESSAGE // 2
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]} ... {text[-half:]}"
