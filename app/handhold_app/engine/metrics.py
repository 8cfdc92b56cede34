"""Prometheus metrics. Every label value comes from a closed set, never from a request's text."""

from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from handhold.options import MAX_HANDS_RANGE
from handhold.results import UNNAMED, Prediction

STAGES = ("upload", "decode", "queue", "model", "smooth", "encode")
# The codes of requests that were given up for reasons other than their content.
DROPS = ("queue_full", "deadline_exceeded", "abandoned", "upload_timeout", "warming_up", "draining", "unhealthy")
SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
BATCH_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)


class Findings(NamedTuple):
    """What is counted of a prediction."""

    side: str
    object: str
    hands: int

    @staticmethod
    def of(prediction: Prediction) -> "Findings":
        name = (prediction.object.name or UNNAMED) if prediction.object else "none"
        return Findings(prediction.hand.side if prediction.hand else "none", name, len(prediction.hands))


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(namespace="handhold", registry=registry)
        self.model = Info("handhold_model", "The model, backend and device in use", registry=registry)
        self.ready = Gauge("handhold_ready", "1 when requests are admitted", registry=registry)
        self.healthy = Gauge("handhold_healthy", "1 unless the worker is dead, stuck or failing", registry=registry)
        self.queue_depth = Gauge("handhold_queue_depth", "Decoded requests waiting for the model", registry=registry)
        self.in_flight = Gauge("handhold_in_flight", "Requests admitted and not yet answered", registry=registry)
        self.buffered_bytes = Gauge("handhold_buffered_bytes", "Request bodies held in memory", registry=registry)
        self.capacity = Gauge("handhold_queue_capacity", "The most requests that can be in flight", registry=registry)
        self.streams = Gauge("handhold_streams", "Open connections to /track", registry=registry)
        self.skipped_frames = Counter("handhold_skipped_frames", "Frames that a newer one overtook", registry=registry)
        self.batch_size = Histogram(
            "handhold_batch_size", "Requests in a batch", buckets=BATCH_SIZES, registry=registry
        )
        self.requests = Counter("handhold_requests", "Requests answered", ["route", "status"], registry=registry)
        self.request_seconds = Histogram(
            "handhold_request_seconds", "Time to a successful answer", ["route"], buckets=SECONDS, registry=registry
        )
        stages = Histogram(
            "handhold_stage_seconds", "Time in each stage", ["stage"], buckets=SECONDS, registry=registry
        )
        drops = Counter("handhold_dropped", "Requests given up", ["reason"], registry=registry)
        hands = Counter("handhold_hands", "Predictions by the main hand", ["side"], registry=registry)
        self._objects = Counter("handhold_objects", "Predictions by the main object", ["name"], registry=registry)
        self._hand_count = Histogram(
            "handhold_hand_count", "Hands in a prediction", buckets=range(MAX_HANDS_RANGE[1] + 1), registry=registry
        )

        # Series start at zero, or `rate` would miss the first event of each.
        self.stages = {stage: stages.labels(stage) for stage in STAGES}
        self.drops = {reason: drops.labels(reason) for reason in DROPS}
        self._hands = {side: hands.labels(side) for side in ("right", "left", "none")}

    def count_findings(self, findings: Findings) -> None:
        self._hands[findings.side].inc()
        self._objects.labels(findings.object).inc()
        self._hand_count.observe(findings.hands)
