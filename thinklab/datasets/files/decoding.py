"""Turn a file's bytes into text."""

import re
import warnings

from thinklab.errors import InputError, ThinklabWarning


def decode(data: bytes, name: str, encoding: str | None = None) -> str:
    """Return the text, with every line ending a newline."""
    if guessed := encoding is None:
        import chardet

        # No spreadsheet saves KOI8, and a lone × would pass for one of its letters.
        found = chardet.detect(
            data,
            encoding_era=chardet.EncodingEra.MODERN_WEB,
            max_bytes=len(data) + 1,
            exclude_encodings=["koi8-r", "koi8-u"],
        )
        encoding = found["encoding"]
    if encoding is None:
        raise InputError(
            f"{name} is not a text, Parquet or xlsx file. If it is text, name its encoding, as in encoding='utf-8'."
        )
    try:
        text = data.decode(encoding).lstrip("\ufeff").rstrip("\0\x1a").replace("\0", "")  # padding, and DOS's end mark
    except LookupError:
        raise InputError(f"Unknown encoding {encoding!r}. Try 'utf-8', 'cp1252' or 'gbk'.", field="encoding") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        message = f"{name}, line {line}: this is not valid {encoding} text. Save it as UTF-8, or give its encoding=."
        raise InputError(message, field="encoding") from None
    if (
        guessed
        and not encoding.lower().startswith("utf")
        and (sample := re.search(r".{0,20}[^\x00-\x7f].{0,20}", text))
    ):
        message = f"{name} is not UTF-8, and is read as {encoding}. If {sample[0]!r} looks garbled, give its encoding=."
        warnings.warn(message, ThinklabWarning, stacklevel=2)
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
