"""Generation on Ray workers, each with a copy of the model."""
