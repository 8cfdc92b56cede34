"""Training. `loop` is the one loop; `compact`, `paper` and `everyday` bring each model's batches and losses to it."""
