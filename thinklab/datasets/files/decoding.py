"""Turn a file's bytes into text."""

import json

from thinklab.errors import InputError


def decode(data: bytes, name: str, encoding: str | None = None) -> str:
    """Return the text, with every line ending a newline. Without `encoding`, it is UTF-8, UTF-16 or UTF-32."""
    encoding = encoding or json.detect_encoding(data)  # by the byte-order mark
    try:
        text = data.decode(encoding).lstrip("\ufeff").rstrip("\0\x1a").replace("\0", "")  # padding, and DOS's end mark
    except LookupError:
        raise InputError(f"Unknown encoding {encoding!r}. Try 'utf-8', 'cp1252' or 'gbk'.", field="encoding") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{name}, line {line}: this is not valid {error.encoding} text. Save it as UTF-8, or name its encoding, "
            "as in encoding='cp1252' (Excel in Western languages) or encoding='gbk' (Chinese).",
            field="encoding",
        ) from None
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
