"""Make a robot hand follow yours: print its joint angles for each frame, and with --show, see it move.

    python examples/robot_hand.py dex-urdf/robots/hands --robot allegro --show

docs/robots.md says what to install.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import rerun as rr
from dex_retargeting.constants import HandType, RetargetingType, RobotName, get_default_config_path
from dex_retargeting.retargeting_config import RetargetingConfig

from handhold import HandholdError, Predictor
from handhold.video import LiveVideo, Tracker, Video

# From the wrist's frame to that of dex-retargeting's robots, for either side: x out of the palm, z along the fingers.
TO_ROBOT = np.array([[0, 0, -1], [-1, 0, 0], [0, 1, 0]])


def frames(source: str) -> Iterator[tuple[float, np.ndarray]]:
    """Seconds and RGB pixels, from a video file, a webcam or a stream."""
    if Path(source).is_file():
        video = Video(source)
        return ((float(video.times[index]), pixels) for index, pixels in enumerate(video))
    return ((frame.time, frame.pixels) for frame in LiveVideo(source))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("urdfs", type=Path, help="the folder robots/hands of dex-urdf")
    parser.add_argument("--source", default="webcam", help="webcam (the default), webcam:N, a URL or a video file")
    parser.add_argument("--robot", default="allegro", choices=[robot.name for robot in RobotName])
    parser.add_argument("--side", default="right", choices=["right", "left"])
    parser.add_argument("--show", action="store_true", help="open the Rerun viewer")
    parser.add_argument("--save", type=Path, help="or write what it would show to this .rrd file")
    arguments = parser.parse_args()

    if not arguments.urdfs.is_dir():
        parser.error(f"{arguments.urdfs} is not a folder; clone dex-urdf as docs/robots.md says")
    RetargetingConfig.set_default_urdf_dir(arguments.urdfs)
    path = get_default_config_path(RobotName[arguments.robot], RetargetingType.vector, HandType[arguments.side])
    config = RetargetingConfig.load_from_file(path, {"low_pass_alpha": 1.0})  # the tracker has smoothed already
    retargeting = config.build()
    origins, tips = retargeting.optimizer.target_link_human_indices  # its 21 joints are in the same order as ours
    lowest, highest = retargeting.optimizer.robot.joint_limits.T  # which its optimiser oversteps a little

    robot = None
    if arguments.show or arguments.save:
        rr.init("robot_hand", spawn=arguments.show)
        if arguments.save:
            rr.save(arguments.save)
        robot = rr.urdf.UrdfTree.from_file_path(config.urdf_path)
        robot.log_to_recording()

    tracker = Tracker(Predictor(), object="none")
    print(f"Show your {arguments.side} hand. In a mirrored picture it counts as the other one.", file=sys.stderr)
    for time, pixels in frames(arguments.source):
        hand = next((hand for hand in tracker.update(pixels, time).hands if hand.side == arguments.side), None)
        if hand is None:
            continue  # the robot holds its last pose
        joints = (hand.joints - hand.joints[0]) @ hand.wrist_rotation @ TO_ROBOT.T
        radians = retargeting.retarget(joints[tips] - joints[origins]).clip(lowest, highest)
        angles = dict(zip(retargeting.joint_names, radians.tolist(), strict=True))
        print(json.dumps({"time": time, "angles": angles}), flush=True)  # or send them to your robot's driver
        if robot:
            rr.set_time("time", duration=time)
            rr.log("camera", rr.Image(pixels).compress())
            for name, angle in angles.items():
                rr.log("joints", robot.get_joint_by_name(name).compute_transform(angle))


if __name__ == "__main__":
    try:
        main()
    except HandholdError as error:
        raise SystemExit(f"error: {error}") from None
    except KeyboardInterrupt:
        pass
