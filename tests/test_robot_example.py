"""examples/robot_hand.py, with a made-up robot that has the link names and the frame of dex-urdf's Allegro hand."""

import json
import runpy
import sys

import numpy as np
import pytest

from handhold.video import write_video
from support import ROOT
from support.example import IMAGE

pytest.importorskip("dex_retargeting", reason="needs `pip install dex-retargeting`, which takes 600 MB")

LINK = 0.045  # metres
# The number of each finger's tip, where it starts, and how it is turned there. Each bends towards +x.
FINGERS = {15: ("0 0.04 0.03", "-0.9 0 0"), 3: ("0 0.04 0.13", "0 0 0"), 7: ("0 0 0.13", "0 0 0")}
FINGERS[11] = ("0 -0.04 0.13", "0 0 0")


def write_urdf(path):
    parts = ['<link name="wrist"/>']
    for tip, (place, turn) in FINGERS.items():
        parent, origin = "wrist", f'xyz="{place}" rpy="{turn}"'
        for link in (f"link_{tip - 2}.0", f"link_{tip - 1}.0", f"link_{tip}.0", f"link_{tip}.0_tip"):
            parts.append(
                f'<link name="{link}"><visual><geometry><sphere radius="0.01"/></geometry></visual></link>'
                f'<joint name="to_{link}" type="{"fixed" if "tip" in link else "revolute"}">'
                f'<parent link="{parent}"/><child link="{link}"/><origin {origin}/><axis xyz="0 1 0"/>'
                '<limit lower="-0.2" upper="1.7" effort="1" velocity="1"/></joint>'
            )
            parent, origin = link, f'xyz="0 0 {LINK}" rpy="0 0 0"'
    path.parent.mkdir()
    path.write_text(f'<robot name="made_up">{"".join(parts)}</robot>')


@pytest.mark.slow
def test_the_robots_fingers_curl_with_those_in_a_video(tmp_path, monkeypatch, capfd):
    write_urdf(tmp_path / "allegro_hand/allegro_hand_right.urdf")
    write_video(tmp_path / "clip.mp4", [np.full_like(IMAGE, 128), *[IMAGE] * 4], 2)
    options = ["--source", tmp_path / "clip.mp4", "--save", tmp_path / "robot.rrd"]
    monkeypatch.setattr(sys, "argv", ["robot_hand.py", str(tmp_path), *map(str, options)])
    example = runpy.run_path(str(ROOT / "examples/robot_hand.py"), run_name="__main__")
    lines = [json.loads(line) for line in capfd.readouterr().out.splitlines()]
    assert [line["time"] for line in lines] == [0.5, 1, 1.5, 2]
    assert all(-0.2 <= angle <= 1.7 for line in lines for angle in line["angles"].values())

    hand = example["Predictor"]().predict(IMAGE, object="none").hand
    _, along, out_of_the_back = 1.6 * (hand.joints[12] - hand.joints[0]) @ hand.wrist_rotation  # Allegro's scale
    bends = np.cumsum([lines[-1]["angles"][f"to_link_{link}.0"] for link in (5, 6, 7)])
    reached = LINK * np.sin(bends).sum(), 0.13 + LINK * np.cos(bends).sum()
    assert out_of_the_back < -0.03 and np.allclose(reached, (-out_of_the_back, along), atol=0.015)
    example["rr"].disconnect()
    recorded = example["rr"].chunk.RrdReader(tmp_path / "robot.rrd").stream()
    assert sum(chunk.num_rows for chunk in recorded if chunk.entity_path == "/joints") == 4 * 12
