from thinklab.engine.config import Family

FAMILY = Family("Qwen2", {"max_position_embeddings": 32768}, lambda values: {"qkv_bias": True})
