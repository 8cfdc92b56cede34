"""Fine-tune copies of the object and grasp stages for one object. The stages of the other objects never change."""

from pathlib import Path

from handhold.bundle.hand_model import HandModel
from handhold.bundle.templates import Template
from handhold.modeling.compact.network import GEOMETRY, CompactNetwork
from handhold.synthetic.scenes.layout import GRASP, REACH, THING
from handhold.synthetic.scenes.library import Library
from handhold.training.compact.fine_tuning import FineTuner, FineTuning
from handhold.training.compact.losses import with_losses
from handhold.training.loop import RunFiles, Schedule, TrainingLoop

_MIX = tuple({GRASP: 0.82, REACH: 0.12, THING: 0.06}.get(kind, 0.0) for kind in range(THING + 1))
OBJECT_TUNING = FineTuning(
    "object", _MIX, fresh=4, frozen=3, rate=0.6, refinement_rate=0.25, refinement_from=0.6, new_norms=True
)


def fine_tuned_copy(
    base: CompactNetwork, hand: HandModel, template: Template, library: Library, minutes: float, run: Path
) -> tuple[CompactNetwork, int]:
    """A network for `template` alone, which is centred and the one object of `library`, and the crops that it saw."""
    network = CompactNetwork(1)
    state = {name: value for name, value in base.state_dict().items() if not name.endswith(GEOMETRY)}
    state["object.identity.weight"] = state["object.identity.weight"].mean(1, keepdim=True)
    ours = network.state_dict()
    network.load_state_dict({k: value for k, value in state.items() if value.shape == ours[k].shape}, strict=False)
    trainer = FineTuner(with_losses(network, hand, [template], library), library, OBJECT_TUNING)
    progress = TrainingLoop(trainer, Schedule(minutes=minutes), RunFiles.in_folder(run)).run()
    return network.cpu(), progress.samples
