"""`handhold build-hand`: make the rig and the served hand mesh."""

from pathlib import Path
from typing import Annotated

import typer


def build_hand(
    mesh: Annotated[Path, typer.Argument(exists=True, help="A flat right hand in MANO's topology, in metres.")],
    regressor: Annotated[Path, typer.Argument(exists=True, help="A 21×778 joint regressor, as an npy file.")],
    output: Annotated[Path, typer.Option("--output", "-o", file_okay=False, help="Gets rig.npz and hand.npz.")],
) -> None:
    """Build the hand from the Anny body model. The two references only say where vertices and joints belong."""
    import numpy as np

    from handhold.bundle.manifest import HAND_FILE
    from handhold.synthetic.assets import hand as builder
    from handhold.synthetic.scenes.rig import RIG_FILE

    rig, hand = builder.build_hand(mesh, regressor)
    output.mkdir(parents=True, exist_ok=True)
    rig.save(output / RIG_FILE.name)
    hand.save(output / HAND_FILE)
    distances = builder.joint_disagreement(rig, np.load(regressor))
    typer.echo(f"On {len(distances)} random hands, joints lie {1000 * distances.mean():.1f} mm from the reference's.")
