"""The paper's full network."""
