"""Loads a model's tokenizer and chat template. Importing transformers takes seconds, so that is the fallback."""

from importlib.util import find_spec
from typing import Any

from tokenizers import AddedToken, Tokenizer

from thinklab.budgets.vocabulary import Vocabulary
from thinklab.chat.files import ModelFiles
from thinklab.chat.template import ChatTemplate
from thinklab.errors import InputError


def load_vocabulary(files: ModelFiles) -> Vocabulary:
    if not any(map(files.has, ("tokenizer.json", "vocab.json", "tokenizer.model"))):
        raise InputError(
            f"{files.name} has no tokenizer: none of tokenizer.json, vocab.json and tokenizer.model. Name a folder or "
            "a hub id that has one with tokenizer="
        )
    try:
        if files.has("tokenizer.json"):
            tokenizer = Tokenizer.from_file(str(files.folder / "tokenizer.json"))
        else:
            from transformers import AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False).backend_tokenizer
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise InputError(f"the tokenizer of {files.name} cannot be read: {_obstacle(files) or error}") from None
    # Some checkpoints list their newer tokens, <think> among them, in the config alone.
    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    listed = files.json("tokenizer_config.json").get("added_tokens_decoder", {})
    for _, token in sorted(listed.items(), key=lambda item: int(item[0])):
        if token["content"] not in present:
            tokenizer.add_tokens([AddedToken(**{key: value for key, value in token.items() if key != "__type"})])
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return Vocabulary(tokenizer)


def _obstacle(files: ModelFiles) -> str | None:
    """Where transformers' own advice would mislead: it takes a file that it cannot read for tiktoken's."""
    if files.has("tokenizer.json"):
        return None
    if "auto_map" in files.json("tokenizer_config.json"):
        return (
            "it is Python code of the checkpoint. With trust_remote_code=True, load_model runs that code, which works "
            "if it builds on the tokenizers library. Otherwise give tokenizer=, with a folder that has a tokenizer.json"
        )
    if files.has("tokenizer.model") and not find_spec("sentencepiece"):
        return "a tokenizer.model needs two more packages: pip install sentencepiece protobuf"
    return None


def special_tokens(files: ModelFiles) -> dict[str, str]:
    """`eos_token` and the like, as text."""
    found: dict[str, Any] = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        for name, value in files.json(file).items():
            text = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(text, str):
                found[name] = text
    return found


def load_template(files: ModelFiles, override: str | None = None) -> ChatTemplate:
    source: Any = override
    if source is None and files.has("chat_template.jinja"):
        source = (files.folder / "chat_template.jinja").read_text(encoding="utf-8")
    for file in ("tokenizer_config.json", "chat_template.json"):
        source = source or files.json(file).get("chat_template")
    if isinstance(source, list):
        source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
    if not isinstance(source, str) or not source:
        raise InputError(
            f"{files.name} has no chat template: use its instruct version, or give chat_template= as Jinja"
        )
    return ChatTemplate(source, special_tokens(files))
