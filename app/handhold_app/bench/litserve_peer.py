"""The predictor behind LitServe. Arguments: a bundle or "no-op", workers, batch size, fast queue (0 or 1), port."""

import sys
from typing import Any

import litserve
from fastapi import Request, Response

from handhold import Predictor
from handhold.formats import to_json
from handhold.predictor import Job
from handhold.results import Prediction
from handhold_app.bench.harness import HOST
from handhold_app.bench.no_op import NoOp


class Peer(litserve.LitAPI):  # type: ignore[misc]
    def __init__(self, model: str, batch: int) -> None:
        super().__init__(max_batch_size=batch, batch_timeout=0.002 * (batch > 1))
        self._source = model

    def setup(self, device: str) -> None:
        self._model = NoOp() if self._source == "no-op" else Predictor(self._source, device="cpu")

    def decode_request(self, request: Request) -> Job:
        form: Any = request
        return self._model.prepare(form["image"].file.read())

    def predict(self, jobs: Job | list[Job]) -> Prediction | list[Prediction]:
        return self._model.run(jobs) if isinstance(jobs, list) else self._model.run([jobs])[0]

    def encode_response(self, prediction: Prediction) -> Response:
        return Response(to_json(prediction), media_type="application/json")


if __name__ == "__main__":
    workers, batch, fast, port = map(int, sys.argv[2:])
    server = litserve.LitServer(Peer(sys.argv[1], batch), "cpu", workers_per_device=workers, fast_queue=bool(fast))
    server.run(HOST, port, num_api_servers=1, log_level="warning", generate_client_file=False)
