"""The back end for models that our decoder lacks: transformers computes the logits, and all the rest is ours."""
