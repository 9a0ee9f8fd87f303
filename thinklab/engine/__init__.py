"""The generator: checkpoints, chat templates, KV pages, the scheduler, one decoder and its two back ends."""
