"""Load published weights into our modules."""

import zipfile
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor

from handhold.modeling.compact.config import VERIFIER_SIZE
from handhold.modeling.compact.detector import PalmTrunk
from handhold.modeling.compact.verifier import HandVerifier
from handhold.modeling.layers.mobile import ConvNorm, MobileEncoder

IMAGENET_MODEL = "timm/efficientnet_lite0.ra_in1k"
PALM_FILE = "mediapipe/modules/palm_detection/palm_detection_full.tflite"
LANDMARK_FILE = "mediapipe/modules/hand_landmark/hand_landmark_full.tflite"


def _units(encoder: MobileEncoder) -> list[ConvNorm]:
    return [module for module in encoder.modules() if isinstance(module, ConvNorm)]


def _tflite_layers(wheel: Path, member: str) -> list[list[Tensor]]:
    """The weights of each layer that has any, in the order in which they run and in PyTorch's layout."""
    import tflite

    with zipfile.ZipFile(wheel) as archive:
        model = tflite.Model.GetRootAsModel(archive.read(member), 0)
    graph, constants, layers = model.Subgraphs(0), {}, []
    for operator in map(graph.Operators, range(graph.OperatorsLength())):
        kind = tflite.opcode2name(model.OperatorCodes(operator.OpcodeIndex()).BuiltinCode())
        inputs = operator.InputsAsNumpy()
        if kind == "DEQUANTIZE":
            tensor = graph.Tensors(inputs[0])
            values = model.Buffers(tensor.Buffer()).DataAsNumpy().view(np.float16).reshape(tensor.ShapeAsNumpy())
            constants[operator.Outputs(0)] = torch.tensor(values).float()
        elif kind.endswith("CONV_2D"):
            order = (0, 3, 1, 2) if kind == "CONV_2D" else (3, 0, 1, 2)
            layers.append([constants[inputs[1]].permute(order), constants[inputs[2]]])
        elif kind == "FULLY_CONNECTED":
            layers.append([constants[inputs[1]], constants[inputs[2]]])
        elif kind == "PRELU":
            layers.append([constants[inputs[1]].flatten()])
    return layers


def palm_trunk(wheel: Path) -> PalmTrunk:
    """MediaPipe's palm detector without its anchors' scores and boxes."""
    trunk = PalmTrunk()
    layers = [layer for layer in _tflite_layers(wheel, PALM_FILE) if len(layer[0]) % 32 == 0]
    trunk.load_state_dict(dict(zip(trunk.state_dict(), chain.from_iterable(layers), strict=True)))
    return trunk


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


def landmark_verifier(wheel: Path) -> HandVerifier:
    """A verifier around MediaPipe's hand landmark network, for crops whose fingers point down.

    TensorFlow pads a strided convolution on the far side and PyTorch on the near one, so turning the kernels and
    the image by half a turn gives the same numbers.
    """
    verifier, layers = HandVerifier(), _tflite_layers(wheel, LANDMARK_FILE)
    for unit, (weight, bias) in zip(_units(verifier.encoder), layers[:-4], strict=True):
        unit.conv.weight.data[:], unit.norm.bias.data[:] = weight.flip(2, 3), bias
        unit.norm.weight.data.fill_((1 + unit.norm.eps) ** 0.5)
    right, presence, (weight, bias), _ = layers[-4:]
    planar, half = torch.arange(len(bias)) % 3 < 2, VERIFIER_SIZE / 2
    weights, biases = map(
        torch.cat, zip(presence, right, [-weight[planar] / half, 1 - bias[planar] / half], strict=True)
    )
    verifier.head.landmarks.load_state_dict({"weight": weights, "bias": biases})
    verifier.head.correct.weight.data *= 0.1
    return verifier.eval()
