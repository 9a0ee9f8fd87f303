"""Measure accuracy at each thinking budget with transformers alone: python -m data.recipe.evaluate FOLDER FILE."""

import argparse
import re
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from .tokenizer import THINK_END

BUDGETS = (0, 16, 32, 64, 96, 128, 192, 256)
TRUNK_TOKENS, REPLY_TOKENS = 400, 48


def generate(model: Any, prompts: list[list[int]], limit: int, greedy: bool) -> list[list[int]]:
    """What follows each prompt, without EOS."""
    pad, eos = model.config.pad_token_id, model.config.eos_token_id
    size = 4096 if model.device.type == "cuda" else 32
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    outputs: list[list[int]] = [[] for _ in prompts]
    for start in range(0, len(order), size):
        batch = order[start : start + size]
        width = len(prompts[batch[-1]])
        ids = torch.tensor([[pad] * (width - len(prompts[i])) + prompts[i] for i in batch], device=model.device)
        rows = model.generate(ids, attention_mask=ids != pad, max_new_tokens=limit, do_sample=not greedy)
        for index, row in zip(batch, rows[:, width:].tolist(), strict=True):
            outputs[index] = row[: row.index(eos)] if eos in row else row
    return outputs


def evaluate(model: Any, tokenizer: Any, problems: pd.DataFrame, greedy: bool) -> pd.DataFrame:
    """A row per problem and budget. A budget of N replaces the token after the first N with the closing marker."""
    close = tokenizer.convert_tokens_to_ids(THINK_END)
    chats = [[{"role": "user", "content": question}] for question in problems.question]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    trunks = generate(model, prompts, TRUNK_TOKENS, greedy)
    lengths = [trunk.index(close) if close in trunk else len(trunk) for trunk in trunks]
    tables = []
    for budget in (*BUDGETS, float("inf")):
        replies = [trunk[length + 1 :] for trunk, length in zip(trunks, lengths, strict=True)]
        cut = [index for index, length in enumerate(lengths) if length > budget]
        forks = [[*prompts[index], *trunks[index][: int(budget)], close] for index in cut]
        for index, reply in zip(cut, generate(model, forks, REPLY_TOKENS, greedy), strict=True):
            replies[index] = reply
        texts = [tokenizer.decode(reply) for reply in replies]
        boxes = [match[1] if (match := re.search(r"\\boxed\{(\d+)\}", text)) else None for text in texts]
        tables.append(
            problems.assign(
                budget=budget,
                thinking_tokens=[min(length, budget) for length in lengths],
                response_tokens=[len(reply) for reply in replies],
                reply=texts,
                boxed=[box is not None for box in boxes],
                correct=[box == answer for box, answer in zip(boxes, problems.answer, strict=True)],
            )
        )
    return pd.concat(tables, ignore_index=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("file", type=Path)
    parser.add_argument("--greedy", action="store_true", help="instead of the model's default sampling")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--out", type=Path, help="a Parquet file for the rows")
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans anew for each length.
    model = AutoModelForCausalLM.from_pretrained(args.folder, dtype=args.dtype)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    problems = pd.read_json(args.file, lines=True, dtype={"answer": str})
    rows = evaluate(model, AutoTokenizer.from_pretrained(args.folder), problems, args.greedy)
    if args.out:
        rows.to_parquet(args.out)
    print((100 * rows.pivot_table("correct", ["topic", "level"], "budget")).round().to_string())
    print((100 * rows.groupby("budget")[["correct", "boxed"]].mean()).round(1).T.to_string())
    unlimited = rows[rows.budget == float("inf")]
    print(unlimited[["thinking_tokens", "response_tokens"]].quantile([0, 0.05, 0.5, 0.95, 1]).to_string())


if __name__ == "__main__":
    main()
