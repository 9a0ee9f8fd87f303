from typing import Any

from thinklab.engine.config import Family


def _features(values: dict[str, Any]) -> dict[str, Any]:
    return {"qkv_bias": values["attention_bias"], "out_bias": values["attention_bias"], "qk_norm": True}


FAMILY = Family("Qwen3", {"max_position_embeddings": 32768, "head_dim": 128, "attention_bias": False}, _features)
