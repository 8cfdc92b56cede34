"""Sizes that the compact network, its training and its serving agree on. Imports no PyTorch."""

LOCATOR_SIZE, HAND_SIZE, OBJECT_SIZE = 192, 224, 160  # input sides in pixels
PATCHES = 64  # surface patches of each object
HAND_MARGIN, OBJECT_MARGIN = 1.35, 1.2  # a crop's half side, in radii of what it shows
PADDING = 0  # the value of pixels outside the image
WRONG_SIDE_SHARE = 0.15  # of the training crops that are mirrored the wrong way, to teach the hand stage its side
