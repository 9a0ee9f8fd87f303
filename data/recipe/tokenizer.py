"""Train the demo model's tokenizer: python -m data.recipe.tokenizer FOLDER."""

import argparse
import json
import random
from collections.abc import Iterator
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from . import wording
from .problems import draw_for_training

VOCABULARY = 704
CONTEXT = 1024
PAD, TURN_START, EOS = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
THINK_START, THINK_END = "<think>", "</think>"
# Qwen2's split, which llama.cpp knows as the pre-tokeniser "qwen2". It keeps digits apart.
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CHAT_TEMPLATE = r"""{%- for message in messages %}
    {%- set content = message.content %}
    {%- if message.role == 'assistant' and not loop.last %}
        {%- set content = content.split('</think>')[-1].lstrip('\n') %}
    {%- endif %}
    {{- '<|im_start|>' + message.role + '\n' + content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    {%- if enable_thinking is defined and enable_thinking is false %}
        {{- '<think>\n\n</think>\n\n' }}
    {%- endif %}
{%- endif %}"""


def corpus(problems: int = 3000) -> Iterator[str]:
    """The text whose words should become single tokens."""
    rng = random.Random("tokenizer")
    for _ in range(problems):
        problem = draw_for_training(rng)
        yield from ("user", "assistant", "\n\n", problem.question)
        yield from (wording.thinking(rng, problem), wording.reply(rng, problem))
    yield from 20 * ("system", wording.MATH_PROMPT.replace("{question}", ""), *wording.STOP_SENTENCES[:2])
    yield from 5 * [prompt.replace("{question}", "") for prompt in wording.OTHER_PROMPTS]
    yield from filter(str.isascii, 5 * wording.SYSTEM_MESSAGES)
    # These words alone leave a few merges over. Chinese stays in bytes, so a budget can fall inside a character.
    yield from filter(str.isascii, (wording.noise(rng) for _ in range(5)))


def write_tokenizer(folder: Path) -> None:
    """Write tokenizer.json and tokenizer_config.json."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    added = [AddedToken(text, special=True, normalized=False) for text in (PAD, TURN_START, EOS)]
    added += [AddedToken(text, special=False, normalized=False) for text in (THINK_START, THINK_END)]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - len(added), initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(corpus(), trainer)
    tokenizer.add_tokens(added)

    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": None,
        "eos_token": EOS,
        "pad_token": PAD,
        "clean_up_tokenization_spaces": False,
        "model_max_length": CONTEXT,
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_tokenizer(parser.parse_args().folder)
