"""Sizes that the large network, its training and its serving agree on. Imports no PyTorch."""

INPUT_SIZE, PATCH = 224, 14  # pixels: the side of every input, and of what a token stands for
CELLS = INPUT_SIZE // PATCH  # tokens along a side
MAP_STRIDE = 7  # pixels in a cell of the hand maps
MASK_CELLS = 4  # cells of the masks along a patch
