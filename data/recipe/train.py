"""Train the demo model into a folder that holds its tokenizer: python -m data.recipe.train FOLDER."""

import argparse
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer, GenerationConfig, Qwen3Config, Qwen3ForCausalLM

from .examples import IGNORED, Examples
from .tokenizer import CONTEXT

LEARNING_RATE = 3e-3
WARM_UP_STEPS = 100
DECAY_SHARE = 0.6


class Batches(torch.utils.data.IterableDataset):
    """Endless [rows, length, (token, label)] batches of about `tokens` tokens, with rows of like length together."""

    def __init__(self, tokenizer: Any, tokens: int, seed: int) -> None:
        self.tokenizer, self.tokens, self.seed = tokenizer, tokens, seed

    def __iter__(self) -> Iterator[torch.Tensor]:
        examples = Examples(self.tokenizer, f"train {self.seed} {torch.utils.data.get_worker_info().id}")
        while True:
            pool = sorted((examples.draw() for _ in range(self.tokens // 30)), key=len, reverse=True)
            batches = []
            while pool:
                length = len(pool[0])
                count = self.tokens // length
                rows, pool = pool[:count], pool[count:]
                batch = np.full((len(rows), length, 2), (self.tokenizer.pad_token_id, IGNORED), dtype=np.int16)
                for target, row in zip(batch, rows, strict=True):
                    target[: len(row)] = row
                batches.append(torch.from_numpy(batch))
            examples.rng.shuffle(batches)
            yield from batches


def new_model(tokenizer: Any) -> Qwen3ForCausalLM:
    """An untrained model with Qwen3's architecture and sampling defaults."""
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    config = Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        max_position_embeddings=CONTEXT,
        tie_word_embeddings=True,
        **ids,
    )
    model = Qwen3ForCausalLM(config)
    model.generation_config = GenerationConfig(do_sample=True, temperature=0.6, top_k=20, top_p=0.95, **ids)
    return model


def train(folder: Path, seconds: float, batch_tokens: int, seed: int) -> None:
    """Train for `seconds`, then save bfloat16 weights."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(seed)
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans anew for each batch shape.
    tokenizer = AutoTokenizer.from_pretrained(folder)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The workers already fill the cores.
    batches = torch.utils.data.DataLoader(
        Batches(tokenizer, batch_tokens, seed),
        batch_size=None,
        num_workers=max(1, min(14, (os.cpu_count() or 1) - 2)),
        prefetch_factor=10,
        pin_memory=device == "cuda",
    )
    model = new_model(tokenizer).to(device)
    matrices = [p for p in model.model.layers.parameters() if p.ndim == 2]
    others = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    optimizers = (
        torch.optim.Muon(matrices, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0.0),
    )

    start, seen = time.monotonic(), 0
    for step, batch in enumerate(batches, 1):
        left = 1 - (time.monotonic() - start) / seconds
        if left <= 0:
            break
        tokens, labels = batch.to(device, non_blocking=True).long().unbind(-1)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            logits = model(tokens[:, :-1], use_cache=False).logits
        total = torch.nn.functional.cross_entropy(
            logits.float().flatten(0, 1), labels[:, 1:].flatten(), ignore_index=IGNORED, reduction="sum"
        )
        loss = total / batch_tokens  # A fixed divisor gives each token the same weight in any batch.
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, step / WARM_UP_STEPS, left / DECAY_SHARE)
            optimizer.step()
            optimizer.zero_grad()
        seen += len(batch)
        if step % 250 == 0:
            print(f"step {step}, {seen} examples, {left * seconds:.0f} s left, loss {loss.item():.4f}", flush=True)
    print(f"trained for {step - 1} steps on {seen} examples")
    model.to(torch.bfloat16).save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=160)
    parser.add_argument("--batch-tokens", type=int, default=40_000)
    parser.add_argument("--seed", type=int, default=0)
    train(**vars(parser.parse_args()))
