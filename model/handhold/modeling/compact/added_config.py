"""Sizes that an added object's heads, their training and their serving agree on. Imports no PyTorch.

An object's radius is that of the ball around it, whose centre is the middle of its box.
"""

TILE_SIZE = 128  # the side in pixels of what the frozen encoder sees: a tile of a picture, or a crop around an object
CELL_STRIDE = 8  # pixels in a cell of the heads' votes and patches
MASK_SIZE = TILE_SIZE // 2  # the side of their masks, and of the image that they see beside the encoder's features
CROP_MARGIN = 1.1  # a crop's half side, in radii
SEARCHED_RADII = (15.0, 70.0)  # pixels of a tile; the search head learns to find the object between these sizes
