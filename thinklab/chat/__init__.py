"""All of a model but its weights: its tokenizer, its chat template, and what thinklab asks of any model."""
