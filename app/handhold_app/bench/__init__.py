"""`handhold bench`. Each part yields Markdown; `harness` is what they share, and the rest are peers' processes."""
