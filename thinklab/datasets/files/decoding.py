"""Turn a file's bytes into text, whichever of the usual encodings it was saved in."""

import codecs
import contextlib
import re

from thinklab.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_SAMPLE = 200_000
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
_CONTROL = re.compile(r"[\x00-\x08]")
_HAN = re.compile(r"[\u4e00-\u9fff]")
# What other encodings look like as Windows-1252: long runs of accents, and symbols or capitals inside words.
_NOT_WESTERN = re.compile(r"[^\x00-\x7f]{4,}|[a-z][À-ÖØ-ÞŽŠŒŸ]|[A-Za-z][¡-©«¬¯-³µ¶¸-¿ƒˆ˜†‡‰‚„][a-z]")


def decode(data: bytes, name: str, encoding: str | None = None) -> str:
    """Return the text, with every line ending a newline. Refuse rather than guess an unusual encoding."""
    encoding = encoding or next((each for mark, each in _MARKS if data.startswith(mark)), None) or _wide(data)
    try:
        text = data.decode(encoding or "utf-8")
    except LookupError:
        raise InputError(f"Unknown encoding {encoding!r}. Try 'utf-8', 'cp1252' or 'gbk'.", field="encoding") from None
    except UnicodeDecodeError as error:
        legacy = None if encoding else _legacy(data)
        if legacy is None:
            line = data.count(b"\n", 0, error.start) + 1
            raise InputError(
                f"{name}, line {line}: this is not valid {encoding or 'UTF-8'} text. Save the file as UTF-8, or name "
                f"its encoding, as in encoding={_suggestion(data)!r}.",
                field="encoding",
            ) from None
        text = legacy
    text = text.lstrip("\ufeff").rstrip("\0\x1a")
    if len(_CONTROL.findall(text, 0, _SAMPLE)) > 2 + min(len(text), _SAMPLE) // 20:
        raise InputError(f"{name} is not a text, Parquet or xlsx file. Save it as CSV, JSONL or one of those.")
    text = text.replace("\0", "")  # the padding of fixed-width exports
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")


def _wide(data: bytes) -> str | None:
    """Recognise UTF-16 without a mark by its zero bytes, which fall mostly on one side of each pair."""
    head = data[:_SAMPLE].rstrip(b"\0")
    even, odd = head[::2].count(0), head[1::2].count(0)
    order = "utf-16-be" if even > odd else "utf-16-le"
    separated = any(mark.encode(order) in data[:_SAMPLE] for mark in "\n\t,;")
    return order if separated and max(even, odd) > max(2 * min(even, odd), len(head) // 200, 2) else None


def _legacy(data: bytes) -> str | None:
    """Decode GBK or Windows-1252, if the result reads like the languages written in it."""
    first = re.search(rb"[\x80-\xff]", data)
    sample = data[first.start() if first else 0 :][:_SAMPLE].decode("utf-8", "replace")
    # A few GBK characters are valid UTF-8 by chance, but then of scripts other than Latin and Chinese.
    valid = [each for each in _NOT_ASCII.findall(sample) if each != "\ufffd"]
    by_chance = len(valid) < 8 and all("\u0180" <= each < "\u0800" for each in valid)
    if len(valid) >= sample.count("\ufffd") and not by_chance:
        return None  # UTF-8 with stray bytes: any one reading would garble some rows
    for encoding, plausible in (("gb18030", _is_chinese), ("cp1252", _is_western)):
        with contextlib.suppress(UnicodeDecodeError):
            text = data.decode(encoding)
            start = _NOT_ASCII.search(text)
            if start and plausible(text[max(start.start() - 1, 0) :][:_SAMPLE]):
                return text
    return None


def _is_chinese(text: str) -> bool:
    wide = _NOT_ASCII.findall(text)
    common = len("".join(wide).encode("gb2312", "ignore")) // 2 + sum(each in "–—·" for each in wide)
    han = _HAN.findall(text)
    # The "çã" of "ação" is one Chinese character too, but a lone one in a Latin word.
    in_words = len(re.findall(r"[A-Za-z][\u4e00-\u9fff](?![^\x00-\x7f])|(?<![^\x00-\x7f])[\u4e00-\u9fff][a-z]", text))
    # Korean and Japanese EUC decode without an error, to the start of the table and to kana.
    korean = len(han) >= 20 and max(each.encode("gb18030")[0] for each in han) <= 0xC8
    foreign = len(re.findall(r"[\u3040-\u30ff]", text)) > len(wide) / 5
    return common >= 0.8 * len(wide) and in_words <= len(han) / 2 and not korean and not foreign


def _is_western(text: str) -> bool:
    return sum(map(len, _NOT_WESTERN.findall(text))) <= len(_NOT_ASCII.findall(text)) / 4


def _suggestion(data: bytes) -> str:
    with contextlib.suppress(ImportError):
        from charset_normalizer import from_bytes

        if best := from_bytes(data[:_SAMPLE]).best():
            return best.encoding
    return "cp1252"
