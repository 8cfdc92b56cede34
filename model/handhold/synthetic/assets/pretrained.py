"""Load published weights into the mobile encoder."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import linear

from handhold.modeling.layers.mobile import ConvNorm, MobileEncoder

IMAGENET_MODEL = "timm/efficientnet_lite0.ra_in1k"
LANDMARK_FILE = "mediapipe/modules/hand_landmark/hand_landmark_full.tflite"


def _units(encoder: MobileEncoder) -> list[ConvNorm]:
    return [module for module in encoder.modules() if isinstance(module, ConvNorm)]


def imagenet_encoder() -> MobileEncoder:
    encoder = MobileEncoder(32, 96)
    state = load_file(hf_hub_download(IMAGENET_MODEL, "model.safetensors"))
    names = [("conv_stem", "bn1"), ("blocks.0.0.conv_dw", "blocks.0.0.bn1"), ("blocks.0.0.conv_pw", "blocks.0.0.bn2")]
    for block in sorted({key[:10] for key in state if key.startswith("blocks.")})[1:]:
        names += [(f"{block}.conv_{kind}", f"{block}.bn{n}") for n, kind in enumerate(["pw", "dw", "pwl"], 1)]
    for unit, (conv, norm) in zip(_units(encoder), names[:-1], strict=True):
        unit.conv.load_state_dict({"weight": state[f"{conv}.weight"]})
        unit.norm.load_state_dict({key: state[f"{norm}.{key}"] for key in unit.norm.state_dict()})
    encoder.mean[:, 0, 0] = torch.tensor([0.485, 0.456, 0.406])
    encoder.deviation[:, 0, 0] = torch.tensor([0.229, 0.224, 0.225])
    return encoder.eval()


@dataclass(frozen=True)
class LandmarkNetwork:
    """MediaPipe's hand landmark network, for 224 px crops whose fingers point down.

    TensorFlow pads a strided convolution on the far side and PyTorch on the near one, so turning the kernels and
    the image by half a turn gives the same numbers.
    """

    encoder: MobileEncoder
    outputs: dict[str, tuple[Tensor, Tensor]]

    @staticmethod
    def from_wheel(wheel: Path) -> "LandmarkNetwork":
        import tflite

        with zipfile.ZipFile(wheel) as archive:
            model = tflite.Model.GetRootAsModel(archive.read(LANDMARK_FILE), 0)
        graph = model.Subgraphs(0)
        constants, convolutions, outputs, source = {}, [], {}, {}
        for operator in map(graph.Operators, range(graph.OperatorsLength())):
            kind = tflite.opcode2name(model.OperatorCodes(operator.OpcodeIndex()).BuiltinCode())
            inputs, output = operator.InputsAsNumpy(), operator.Outputs(0)
            if kind == "DEQUANTIZE":
                tensor = graph.Tensors(inputs[0])
                values = model.Buffers(tensor.Buffer()).DataAsNumpy().view(np.float16).reshape(tensor.ShapeAsNumpy())
                constants[output] = torch.tensor(values).float()
            elif kind.endswith("CONV_2D"):
                order = (0, 3, 1, 2) if kind == "CONV_2D" else (3, 0, 1, 2)
                convolutions.append((constants[inputs[1]].permute(order).flip(2, 3), constants[inputs[2]]))
            elif kind == "FULLY_CONNECTED":
                source[output] = (constants[inputs[1]], constants[inputs[2]])
            elif kind == "LOGISTIC":
                source[output] = source[inputs[0]]
        outputs = {name: source[graph.Outputs(i)] for i, name in enumerate(["landmarks", "presence", "right"])}
        encoder = MobileEncoder(24, 64)
        for unit, (weight, bias) in zip(_units(encoder), convolutions, strict=True):
            unit.conv.weight.data[:], unit.norm.bias.data[:] = weight, bias
            unit.norm.weight.data.fill_((1 + unit.norm.eps) ** 0.5)
        return LandmarkNetwork(encoder.eval(), outputs)

    @torch.no_grad()
    def __call__(self, crops: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Landmarks (B, 21, 2) from −1 to 1, and the chances (B,) that there is a hand and that it is a right one."""
        pooled = self.encoder(crops)[1]
        landmarks, presence, right = (linear(pooled, *layer) for layer in self.outputs.values())
        return 1 - landmarks.view(-1, 21, 3)[..., :2] / 112, presence[:, 0].sigmoid(), right[:, 0].sigmoid()
