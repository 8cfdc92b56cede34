"""MediaPipe Hands on still images. Run by a Python that has `mediapipe`, whose pins clash with handhold's.

For each path on its standard input it prints the seconds that the decoded image took.
"""

import sys
import time

import mediapipe
import numpy as np
from PIL import Image

if __name__ == "__main__":
    with mediapipe.solutions.hands.Hands(static_image_mode=True, max_num_hands=1) as hands:
        for line in sys.stdin:
            pixels = np.array(Image.open(line.rstrip("\n")).convert("RGB"))
            start = time.perf_counter()
            hands.process(pixels)
            print(time.perf_counter() - start, flush=True)
