"""FastDeploy-compatible operators, for NumPy arrays, CuPy arrays and Paddle tensors."""

from thinklab.ops.limit import limit_thinking_content_length, speculate_limit_thinking_content_length
from thinklab.ops.reorder import mixed_reorder_hidden_states

__all__ = ["limit_thinking_content_length", "mixed_reorder_hidden_states", "speculate_limit_thinking_content_length"]
