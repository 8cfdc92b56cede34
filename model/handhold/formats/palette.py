"""The sRGB colours of GLB files and overlays."""

HAND = (240, 200, 170)
OVERLAY_HAND = (235, 235, 245)  # a skin colour would not show over a real hand
OBJECT = (70, 150, 235)
CONTACT = (235, 40, 60)
FINGERS = ((255, 150, 20), (255, 235, 50), (70, 220, 100), (50, 225, 235), (205, 110, 255))  # thumb to little
