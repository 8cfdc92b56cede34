"""The large model's share of the pipeline. Its heads answer beside the compact stages, and the answers are joined.

The two have different trunks and make different mistakes, so together they are better than either. The refinements
go on to read the compact stages' features.
"""

import numpy as np
from scipy.special import expit, logit

from handhold.arrays import Floats, Pixels
from handhold.backends import Arrays
from handhold.geometry.skeleton import WRIST
from handhold.geometry.transforms import small_rotations
from handhold.geometry.vectors import lengths
from handhold.pipeline.batching import Steps, ask
from handhold.pipeline.config import LargeConfig
from handhold.pipeline.crops import View


def ask_large(head: str, image: Pixels, others: Arrays | None = None) -> Steps[Arrays]:
    """The outputs of the graph `head` for the backbone's tokens of `image` (224, 224, 3), and `others`."""
    tokens = yield from ask("backbone", {"image": image})
    return (yield from ask(head, tokens | (others or {})))


def views_like(view: View, config: LargeConfig) -> list[View]:
    """Turned each way, and wider and tighter. A network's errors on them partly cancel."""
    turns = small_rotations(np.outer([-1, 1], [0, 0, config.view_turn]))
    return [View(turn @ view.rotation, view.tan * config.view_zoom**power) for turn in turns for power in (-1, 1)]


def _mixed(compact: Arrays, large: Arrays, share: float) -> Arrays:
    return compact | {
        name: np.asarray(compact[name] + share * (value - compact[name])) for name, value in large.items()
    }


def joined_hand(compact: Arrays, large: Arrays, regressor: Floats, spread: Floats, config: LargeConfig) -> Arrays:
    """Of two `RoughHand`s for one crop. The compact mesh keeps its distance, and is bent towards the large joints.

    It is bent further if the large head expects the smaller error. The matrices are those of `HandModel`.
    """
    own, own_errors, errors = regressor @ compact["vertices"], compact["joint_error"], large["joint_error"]
    share = expit(logit(config.hand_share) + config.trust_power * float((own_errors - errors).mean()))
    gaps = large["joints"] * lengths(own.mean(0)) / lengths(large["joints"].mean(0)) - own
    expected = np.hypot(
        np.exp(own_errors + share * (errors - own_errors)), config.error_share * lengths(gaps - gaps[WRIST])
    )
    return _mixed(compact, {"right": large["right"]}, config.side_share) | {
        "vertices": compact["vertices"] + share * spread @ gaps,
        "joint_error": np.log(expected),
        "large_present": large["present"],
    }


def joined_shape(compact: Arrays, large: Arrays, config: LargeConfig) -> Arrays:
    """Of two `RoughShape`s for one crop."""
    return _mixed(compact, large, config.shape_share)
