"""Small video files, as cameras and accidents leave them."""

import av
import numpy as np


def ramp(count):
    """Frames of 64×48 pixels, each a little brighter than the last, with a white block at the top left."""
    frames = [np.full((48, 64, 3), 8 * index, np.uint8) for index in range(count)]
    for frame in frames:
        frame[:16, :16] = 255
    return frames


def record(path, frames, container="mp4", codec="libx264", options=None, prepare=lambda stream: None, sound=0):
    """Ten frames a second, with any index at the front, and `sound` seconds of silence."""
    with av.open(
        path, "w", container, container_options={"movflags": "faststart"} if container == "mp4" else {}
    ) as file:
        stream = file.add_stream(codec, 10, options)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        prepare(stream)
        if sound:
            audio = file.add_stream("pcm_s16le", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), np.int16), "s16", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            file.mux(audio.encode(silence))
        for frame in [*frames, None]:
            file.mux(stream.encode(None if frame is None else av.VideoFrame.from_ndarray(frame, "rgb24")))
    return path


def packets(path):
    """The bytes of each packet, and where they lie in the file."""
    data = path.read_bytes()
    with av.open(path) as file:
        return [(bytes(one), data.index(bytes(one), one.pos)) for one in file.demux(video=0) if one.size]


def damage(path, number):
    content, start = packets(path)[number]
    with path.open("r+b") as file:
        file.seek(start)
        file.write(b"\xff" * len(content))
    return path
