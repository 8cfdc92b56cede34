import numpy as np
import pytest
import torch

from handhold import InputError
from handhold.attention import AttentionProbe
from handhold.modeling.layers.attention import CrossAttention
from support.serving import noise


@pytest.fixture(scope="module")
def probe():
    return AttentionProbe()


@pytest.fixture(scope="module")
def attention(probe):
    return probe.attend(noise(200, 200), hand="right", object="mug")


def test_each_vertex_spreads_its_attention_over_the_other_mesh(attention):
    assert (attention.hand_to_object.shape, attention.object_to_hand.shape) == ((778, 1000), (1000, 778))
    for weights in (attention.hand_to_object, attention.object_to_hand):
        np.testing.assert_allclose(weights.sum(1), 1, atol=1e-4)
    assert not np.allclose(attention.hand_to_object[744], attention.hand_to_object[672], atol=1e-5)


def test_the_weights_are_those_that_the_layer_applies():
    layer, own, other = CrossAttention(8, 8, 3, 0).eval(), torch.randn(1, 5, 8), torch.randn(1, 7, 8)
    queries, keys = layer.queries_and_keys(own, other, None, None)
    heard = (queries @ keys.mT).softmax(2) @ layer.value(other)
    torch.testing.assert_close(layer(own, other, None, None), layer.fuse(torch.cat([own, heard], 2)))


def test_the_drawing_follows_the_chosen_vertex(attention):
    thumb, little = (attention.draw(vertex, size=128) for vertex in (744, 672))
    assert (thumb.shape, thumb.dtype) == ((128, 512, 3), np.uint8)
    assert all((view == (255, 0, 255)).all(2).any() for view in np.hsplit(thumb, 4))
    assert (thumb != little).any(2).mean() > 0.01
    with pytest.raises(InputError, match="0 to 777"):
        attention.draw(778)


def test_it_needs_both_meshes(probe):
    with pytest.raises(InputError, match="a hand and an object"):
        probe.attend(noise(200, 200), hand="right", object="none")
