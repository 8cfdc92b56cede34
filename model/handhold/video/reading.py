"""A video file's frames and times, and what is missing from it."""

from array import array
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from handhold.arrays import Floats, Ints, Pixels
from handhold.errors import InputError
from handhold.timeline import DEFAULT_FPS, Timed

# A closed list: some of FFmpeg's other readers open further files or URLs (playlists), or take text for a video.
CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,dv,ivf,nut,yuv4mpegpipe,h264,hevc,m4v,mpegvideo"
DECODING_ORDER_ONLY = ("avi", "asf")  # They stamp packets in the order of decoding, not of showing.
SKIPS_SILENTLY = ("matroska,webm",)  # Its reader goes on at the next intact cluster, and raises no error.
# These decoders hide damage unless they are told to verify checksums and to stop at an error. The others that can see
# damage mark the frame by themselves, and would only refuse harmless quirks if told so. VP8 and VP9 cannot see it.
HIDES_DAMAGE = ("hevc", "mjpeg")
LONGEST_HEADER = 256  # bytes between two packets of such a file, if nothing was skipped
END_SLACK = 0.1  # seconds by which a whole file may end before its header says
SAME_FRAME = 0.75  # of the shortest interval; a packet this near to a frame is part of it, as a second field is
LISTED_FRAMES = 8  # in a message


@dataclass(frozen=True)
class _Contents:
    times: Floats
    numbers: Ints
    loss: str | None


class Video(Timed):
    """A file's RGB frames (H, W, 3) as a player shows them: upright, and stretched until their pixels are square.

    Each iteration decodes them again, so they never fill the memory. Damaged frames are left out; see `loss`.
    `times`, `numbers` and `loss` read the whole file, unless an iteration has done so.
    """

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self._known: _Contents | None = None
        with self._open() as reader:
            first = next(reader.frames(), None)
            if first is None:
                raise self._unreadable()
            self.fps = reader.fps  # the header's mean rate
            self.stated_frames = reader.stream.frames  # the header's count, or 0
            self.comment = reader.container.metadata.get("comment", "")
            aspect = float(reader.stream.sample_aspect_ratio or 1)
            self._stretched = round(first.width * max(aspect, 1)), round(first.height * max(1 / aspect, 1))
            self._turn = _turn(first)
        self.size = self._stretched if self._turn[0, 0] else self._stretched[::-1]  # width and height

    @property
    def times(self) -> Floats:
        """Each frame's seconds (T,) from the start, as the file states them. They rise strictly."""
        return self._contents().times

    @property
    def numbers(self) -> Ints:
        """Each frame's place (T,) in the file, from 0. A damaged frame leaves a gap."""
        return self._contents().numbers

    @property
    def loss(self) -> InputError | None:
        """What could not be read; None if the file is whole."""
        loss = self._contents().loss
        return InputError("damaged_video", loss) if loss else None

    def __iter__(self) -> Iterator[Pixels]:
        return map(self._shown, self._decode())

    def pick(self, indices: Iterable[int]) -> Iterator[Pixels]:
        """The frames at these rising `indices`. Quicker than skipping the rest, which are not converted."""
        frames = enumerate(self._decode())
        for wanted in indices:
            yield self._shown(next(frame for index, frame in frames if index == wanted))

    def _contents(self) -> _Contents:
        if self._known is None:
            for _ in self._decode():
                pass
        assert self._known
        return self._known

    def _decode(self) -> Iterator[av.VideoFrame]:
        with self._open() as reader:
            yield from reader.frames()
            self._known = reader.contents()

    def _shown(self, frame: av.VideoFrame) -> Pixels:
        pixels = frame.reformat(*self._stretched, "rgb24").to_ndarray()
        across, down = self._turn.sum(axis=0)
        return np.ascontiguousarray((pixels if self._turn[0, 0] else pixels.swapaxes(0, 1))[::down, ::across], np.uint8)

    @contextmanager
    def _open(self) -> Iterator["_Reader"]:
        with ExitStack() as stack:
            try:
                options = {"format_whitelist": CONTAINERS}
                container = stack.enter_context(av.open(self.path, container_options=options))
            except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
                raise InputError("unreadable_file", f"Cannot read {self.path}: {error.strerror}.") from error
            except av.FFmpegError as error:
                raise self._unreadable() from error
            streams = [
                stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic
            ]
            if not streams:
                raise self._unreadable()
            yield _Reader(container, streams[0])

    def _unreadable(self) -> InputError:
        message = f"{self.path} is not a video that can be read, or it is damaged. Give MP4, MOV, WebM, MKV or AVI."
        return InputError("unreadable_video", message)


def _turn(frame: av.VideoFrame) -> Ints:
    """The quarter turn or mirroring (2, 2) nearest to the frame's display matrix: `shown = (x, y) @ turn`."""
    stated = frame.side_data.get("DISPLAYMATRIX")
    matrix = np.frombuffer(bytes(stated), np.int32).reshape(3, 3)[:2, :2] if stated else np.eye(2)
    pattern = np.eye(2, dtype=int)[:: 1 if abs(int(matrix[0, 0])) >= abs(int(matrix[0, 1])) else -1]
    return np.where(matrix < 0, -pattern, pattern)


class _Reader:
    """One pass through a file, which notes what went into the decoder and what came out."""

    def __init__(self, container: InputContainer, stream: av.VideoStream) -> None:
        self.container, self.stream = container, stream
        if stream.codec_context.name in HIDES_DAMAGE:
            stream.codec_context.options = {"err_detect": "crccheck+explode"}
        stamped_rate = None if stream.start_time is None else stream.average_rate  # A bare stream's is made up.
        self.fps = float(stamped_rate or stream.guessed_rate or DEFAULT_FPS)
        self._tick = float(stream.time_base or 1 / self.fps)
        self._sent, self._received = array("d"), array("d")  # the seconds of packets, and of good frames
        self._packets, self._end, self._next_byte = 0, 0.0, np.inf
        self._damaged = False
        self._skipped_after: float | None = None  # seconds

    def frames(self) -> Iterator[av.VideoFrame]:
        refused: set[int | None] = set()  # the stamps of bad packets, whose frames may still come out later
        for packet in self._demux():
            try:
                decoded = self.stream.decode(packet)
            except av.FFmpegError:
                decoded, self._damaged = [], True
                if packet is not None and packet.pts is not None:
                    refused.add(packet.pts)
            for frame in decoded:
                if frame.is_corrupt or frame.decode_error_flags or frame.pts in refused:
                    self._damaged = True
                else:
                    self._received.append(self._seconds(frame.pts))
                    yield frame

    def _demux(self) -> Iterator[av.Packet[av.VideoStream] | None]:
        """The stream's packets, as far as the file can be read, and then None to flush the decoder."""
        try:
            for packet in self.container.demux():
                if self.container.format.name in DECODING_ORDER_ONLY:
                    packet.pts = packet.dts
                self._note_place(packet)
                if packet.stream_index == self.stream.index and packet.size:
                    self._packets += 1
                    self._damaged |= packet.is_corrupt
                    if not packet.is_discard:
                        self._sent.append(self._seconds(packet.pts))
                    yield packet  # type: ignore[misc]
        except av.FFmpegError:
            self._damaged = True
        yield None

    def _note_place(self, packet: av.Packet[Any]) -> None:
        """Follow the packets of all streams: the sound may last longer, and lies between the frames."""
        if packet.pos is not None and self.container.format.name in SKIPS_SILENTLY:
            if packet.pos > self._next_byte + LONGEST_HEADER and self._skipped_after is None:
                self._skipped_after = self._end
            # Laced packets share their block's position.
            start = self._next_byte if packet.pos < self._next_byte < np.inf else packet.pos
            self._next_byte = start + packet.size + sum(extra.buffer_size for extra in packet.iter_sidedata())
        if packet.pts is not None and packet.time_base:
            self._end = max(self._end, float((packet.pts + (packet.duration or 0)) * packet.time_base))

    def _seconds(self, stamp: int | None) -> float:
        return np.nan if stamp is None else stamp * self._tick

    def contents(self) -> _Contents:
        """For after `frames` has ended."""
        stamps, lost = np.array(self._received), self._lost()
        if self.container.format.name in DECODING_ORDER_ONLY:
            stamps.sort()
        steps = np.diff(stamps)
        steps[~(steps > 0)] = 1 / self.fps  # where stamps are absent, or start again as in joined files
        start = stamps[0] - lost[0] if len(lost) and lost[0] < stamps[0] else 0
        times = start + np.r_[0, steps.cumsum()]
        numbers = np.arange(len(stamps)) + np.searchsorted(lost, np.fmax.accumulate(stamps))
        missing = np.setdiff1d(np.arange(len(stamps) + len(lost)), numbers).tolist()
        return _Contents(times, numbers, self._describe_loss(missing, times))

    def _lost(self) -> Floats:
        """The rising seconds of packets that gave no frame. Those before the first packet's need an earlier file."""
        sent, received = np.array(self._sent), np.unique(self._received)
        near = SAME_FRAME * np.nanmin(np.diff(received), initial=1 / self.fps)
        sent = np.sort(sent[sent >= sent[0]])
        return np.asarray(sent[np.searchsorted(received, sent - near) == np.searchsorted(received, sent + near)])

    def _describe_loss(self, missing: list[int], times: Floats) -> str | None:
        # AVI counts its frames in ticks; in other containers they fall far short of the duration.
        stated_end = max((self.container.duration or 0) / av.time_base, self.stream.frames * self._tick)
        faults = []
        if missing:
            listed = ", ".join(map(str, missing[:LISTED_FRAMES])) + " and more" * (len(missing) > LISTED_FRAMES)
            faults.append(f"is damaged at frame{'s' * (len(missing) > 1)} {listed}")
        if self._skipped_after is not None:
            faults.append(f"lacks a stretch after {self._skipped_after:.2f} s")
        if self._packets < len(self.stream.index_entries) or 0 < self._end < stated_end - END_SLACK:
            faults.append(f"is cut off after {times[-1]:.2f} of its {stated_end:.2f} s")
        if not faults and not self._damaged:
            return None
        return f"The video {' and '.join(faults) or 'is damaged'}. {len(times)} of its frames could be read."
