"""The accuracy study of a compact bundle: what each stage adds, and how it copes with framing and hints."""
