"""MediaPipe Hands on `stills` or a `video`. Run by a Python that has `mediapipe`, whose pins clash with handhold's.

For each path on its standard input it prints the seconds that the decoded image took.
"""

import sys
import time

import mediapipe
import numpy as np
from PIL import Image

if __name__ == "__main__":
    is_video = sys.argv[1] == "video"
    with mediapipe.solutions.hands.Hands(static_image_mode=not is_video, max_num_hands=2 if is_video else 1) as hands:
        for line in sys.stdin:
            pixels = np.array(Image.open(line.rstrip("\n")).convert("RGB"))
            start = time.perf_counter()
            hands.process(pixels)
            print(time.perf_counter() - start, flush=True)
