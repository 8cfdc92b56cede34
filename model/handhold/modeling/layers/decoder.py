"""A light U-Net decoder over the mobile encoder."""

from torch import Tensor, nn
from torch.nn.functional import interpolate

from handhold.modeling.layers.mobile import ConvNorm, InvertedResidual, MobileEncoder


class Decoder(nn.Module):
    """The encoder's features and a context vector (B, `context`), to features (B, `width`, H / 8, W / 8)."""

    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        _, fine, middle, coarse = MobileEncoder.WIDTHS
        self.context = nn.Linear(context, 2 * width)
        self.coarse = ConvNorm(coarse, 2 * width, linear=True)
        self.middle = ConvNorm(middle, 2 * width, linear=True)
        self.middle_mix = nn.Sequential(
            InvertedResidual(2 * width, 4 * width, 2 * width, 5), ConvNorm(2 * width, width, linear=True)
        )
        self.fine = ConvNorm(fine, width, linear=True)
        self.fine_mix = InvertedResidual(width, 2 * width, width, 3)

    def forward(self, features: list[Tensor], context: Tensor) -> Tensor:
        _, fine, middle, coarse = features
        top = self.coarse(coarse) + self.context(context)[..., None, None]
        top = self.middle_mix(self.middle(middle) + interpolate(top, scale_factor=2))
        decoded: Tensor = self.fine_mix(self.fine(fine) + interpolate(top, scale_factor=2))
        return decoded


def dense(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.SiLU())
