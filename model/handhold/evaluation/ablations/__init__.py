"""Ablations of a compact bundle: what each stage adds, and what framing and options change."""
