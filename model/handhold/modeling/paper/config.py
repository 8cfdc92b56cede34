"""The paper's network as its text describes it, and as its authors released it. Imports no PyTorch."""

from dataclasses import dataclass

SIZE, LIXELS = 256, 64  # the crop's side in pixels, and the bins along each axis
DEPTH_REACH = 0.15  # metres that the z bins span on each side of the wrist
ASPECT = 0.75  # fx / fy of a crop: that of a 640×480 frame squeezed into a square
FULL_WIDTH = 64


@dataclass(frozen=True)
class PaperConfig:
    name: str
    imagenet: bool  # normalised RGB and all of ResNet's batch norms; otherwise BGR, and none in stem and shortcuts
    residual_blocks: int  # between the attention and the last graph block
    translation_unit: float  # metres to each unit of the object's votes
    width: int = FULL_WIDTH  # of the encoders' stems. The heads and the node features scale with it.


PAPER = PaperConfig("paper", imagenet=True, residual_blocks=2, translation_unit=0.1)
RELEASED = PaperConfig("released", imagenet=False, residual_blocks=0, translation_unit=1.0)
