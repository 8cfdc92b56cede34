"""The first pass over a whole image: is there a hand, what does it handle, and where are both?"""

from typing import NamedTuple

from torch import Tensor, nn

from handhold.modeling.layers.decoder import Decoder, dense
from handhold.modeling.layers.mobile import MobileEncoder


class Located(NamedTuple):
    """Logits, and for each cell (B, C, 24, 24) the circle of what it shows: centre offset (2) and log radius.

    Lengths are in half image sides. Names are the known objects, then "none".
    """

    hand_present: Tensor  # (B,)
    handled_name: Tensor  # (B, names)
    hand_cells: Tensor  # 2: shows a hand; it is a right one
    hand_circles: Tensor  # 5: the circle, then the direction from wrist to knuckles, shorter when foreshortened
    handled_cells: Tensor  # 1
    name_cells: Tensor  # names
    object_circles: Tensor  # 3


class Locator(nn.Module):
    def __init__(self, objects: int, width: int = 48, summary: int = 256) -> None:
        super().__init__()
        self.encoder = MobileEncoder(32, 96)
        self.summary = dense(MobileEncoder.POOLED, summary)
        self.decoder = Decoder(width, summary)
        self.sizes = [2, 5, 1, objects + 1, 3]
        self.cells = nn.Sequential(nn.Conv2d(width, 2 * width, 1), nn.ReLU(), nn.Conv2d(2 * width, sum(self.sizes), 1))
        self.whole = nn.Linear(summary, objects + 2)

    def forward(self, image: Tensor) -> Located:
        features, pooled = self.encoder(image)
        summary = self.summary(pooled)
        whole = self.whole(summary).float()
        return Located(
            whole[:, 0], whole[:, 1:], *self.cells(self.decoder(features, summary)).float().split(self.sizes, 1)
        )
