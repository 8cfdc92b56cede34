"""The `large` model: heads on a frozen DINOv2, whose answers are joined with the compact network's."""
