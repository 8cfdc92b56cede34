"""Sizes that the compact network, its training and its serving agree on. Imports no PyTorch."""

LOCATOR_SIZE, HAND_SIZE, OBJECT_SIZE = 192, 224, 160  # input sides in pixels
LOCATOR_STRIDE = 8  # pixels in a cell of its maps
PATCHES = 64  # surface patches of each object
HAND_MARGIN, OBJECT_MARGIN = 1.35, 1.2  # a crop's half side, in radii of what it shows
PADDING = 0  # the value of pixels outside the image

DETECTOR_SIZE, VERIFIER_SIZE = 192, 224  # input sides in pixels
DETECTOR_STRIDE = 8  # pixels in a cell of its hand maps
VERIFIER_MARGIN = 1.6  # as MediaPipe's landmark network was trained to see a hand
# Each cell of a hand map votes for the hand that it shows. Its channels are a logit; the offset (2) to the centre of
# the circle around the joints; the log of that circle's radius over `TYPICAL_RADIUS`; and the direction (2) from the
# wrist to the knuckles. Offset and direction are in radii.
HAND_MAP_CHANNELS = 6
TYPICAL_RADIUS = 28.0  # pixels of the network's input

SHAPE_SIZE, SHAPE_MARGIN = 192, 2.2  # the shape stage's input side in pixels; its half side in radii of the hand
SHAPE_CELLS = 48  # along each side of its maps
