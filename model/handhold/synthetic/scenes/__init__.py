"""Synthetic training scenes: a hand rig, grasps, and a renderer that runs on any PyTorch device."""
