"""The training loop, on a model of one layer."""

import math
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from handhold import ModelError
from handhold.bundle.manifest import WEIGHTS_FILE
from handhold.modeling import checkpoint
from handhold.modeling.checkpoint import CHECKPOINT_FILE, Progress
from handhold.training import loop
from handhold.training.loop import RunFiles, Schedule, Trainer, TrainingLoop, fit, step_decay
from handhold.training.optimizer import Muon
from support.commands import log_of

TEN_STEPS = Schedule(steps=10, warm_up_steps=2, save_seconds=0)


class Regression(Trainer):
    """Its batches come from both of a step's generators. The layer is wide enough for Muon, and its bias takes Adam."""

    def __init__(self, killed_at=None, width=32):
        torch.manual_seed(0)
        layer = torch.nn.Linear(32, width)
        super().__init__(layer, {"optimizer.": Muon(dict.fromkeys(layer.parameters(), 1.0))}, 4)
        self.killed_at, self.batches, self.biases = killed_at, [], []

    def losses(self, step):
        if step.number == self.killed_at:
            raise KeyboardInterrupt
        self.batches.append(torch.randn(4, 32) + step.rng.normal())
        return {"error": (self.model(self.batches[-1]) - 1).square().mean()}

    def learn(self, step):
        terms = super().learn(step)
        self.biases.append(self.model.bias.detach().clone())
        return terms


class Scripted(Regression):
    """Reports the given losses and errors, and sets its weights to `weight`."""

    def __init__(self, terms, weight=1.0):
        super().__init__()
        self.terms, self.weight = terms, weight

    def learn(self, step):
        self.model.weight.data.fill_(self.weight)
        return dict(zip(("loss", "hand_mm"), torch.tensor(self.terms[step.number]).float(), strict=True))


def train(trainer, run, schedule=TEN_STEPS):
    return TrainingLoop(trainer, schedule, RunFiles.in_folder(run), samples=100).run()


@pytest.mark.parametrize("killed_at", [3, 8])
def test_a_killed_run_ends_exactly_as_an_unbroken_one(tmp_path, killed_at):
    schedule, whole, resumed = replace(TEN_STEPS, averaged_share=0.45), Regression(), Regression()
    train(whole, tmp_path / "whole", schedule)
    with pytest.raises(KeyboardInterrupt):
        train(Regression(killed_at), tmp_path / "broken", schedule)
    train(resumed, tmp_path / "broken", schedule)
    assert len(resumed.batches) == 10 - killed_at and len({batch[0, 0].item() for batch in whole.batches}) == 10
    assert [(line["steps"], line["samples"]) for line in log_of(tmp_path / "broken")] == [
        (step, 100 + 4 * step) for step in range(1, 11)
    ]
    for file in (CHECKPOINT_FILE, WEIGHTS_FILE):
        torch.testing.assert_close(*(load_file(tmp_path / run / file) for run in ("whole", "broken")), atol=0, rtol=0)


@pytest.mark.parametrize(("share", "steps"), [(0, 1), (0.35, 4), (1, 10)])
def test_the_result_is_the_mean_of_the_last_weights_and_the_checkpoint_holds_the_very_last(tmp_path, share, steps):
    trainer, again, schedule = Regression(), Regression(), replace(TEN_STEPS, averaged_share=share)
    train(trainer, tmp_path, schedule), train(again, tmp_path, schedule)
    for result in (trainer.model.bias.data, again.model.bias.data, load_file(tmp_path / WEIGHTS_FILE)["bias"]):
        torch.testing.assert_close(result, torch.stack(trainer.biases[-steps:]).mean(0), atol=1e-7, rtol=0)
    assert torch.equal(load_file(tmp_path / CHECKPOINT_FILE)["bias"], trainer.biases[-1]) and not again.batches


def test_a_run_that_is_made_longer_averages_over_its_new_end(tmp_path):
    train(Regression(), tmp_path, replace(TEN_STEPS, averaged_share=0.22))
    train(longer := Regression(), tmp_path, replace(TEN_STEPS, steps=20, averaged_share=0.22))
    torch.testing.assert_close(longer.model.bias.data, torch.stack(longer.biases[-5:]).mean(0), atol=1e-7, rtol=0)


def test_a_run_of_minutes_counts_them_across_a_kill_and_saves_when_it_is_due(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=count(0, 20).__next__))  # 20 s a step
    with pytest.raises(KeyboardInterrupt):
        train(Regression(killed_at=4), tmp_path, Schedule(minutes=2.5))
    train(Regression(), tmp_path, Schedule(minutes=2.5))
    assert [(line["steps"], line["seconds"]) for line in log_of(tmp_path)] == [(3, 60), (6, 120), (8, 160)]


def test_the_schedules():
    linear, papers = Schedule(steps=100, rate=2, warm_up_steps=10), Schedule(250, warm_up_steps=1, decay=step_decay)
    assert [linear.rate_at(Progress(step)) for step in (0, 9, 30, 65, 100)] == pytest.approx([0.2, 2, 2, 1.02, 0.02])
    assert [papers.rate_at(Progress(step)) for step in (0, 99, 100, 199, 200, 249)] == [1, 1, 0.1, 0.1, 0.01, 0.01]


def test_a_run_of_another_network_is_not_resumed(tmp_path):
    train(Regression(), tmp_path, Schedule(steps=1))
    with pytest.raises(ModelError, match="another network"):
        train(Regression(width=33), tmp_path)


@pytest.mark.parametrize(
    ("terms", "weight", "sign"),
    [
        ([(1, 15)] * 100 + [(math.nan, 15)] * 15, 1.0, "loss is nan"),
        ([(1, 15)] + [(50, 900)] * 3, 1.0, "hand_mm is 900"),
        ([(1, 15)], math.nan, "weight is not finite"),
        ([(1, 15)], 1e6, "weight is not finite"),
    ],
    ids=["no loss", "a blown-up error", "broken weights", "weights too large for half precision"],
)
def test_a_diverged_run_stops_and_leaves_its_last_save(tmp_path, terms, weight, sign):
    train(Scripted([(1, 15)]), tmp_path, Schedule(steps=1))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ModelError, match=f"diverged.*{sign}"):
        train(Scripted([(1, 15), *terms], weight), tmp_path, Schedule(steps=1 + len(terms)))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_degenerate_scene_and_an_untrained_start_are_not_divergence(tmp_path):
    train(Scripted([(1, 0), (math.nan, 300), (3, 600)]), tmp_path, Schedule(steps=3))
    assert [(line["loss"], line["hand_mm"]) for line in log_of(tmp_path)] == [(2, 300)]


def test_fit_learns_only_the_given_parameters_and_not_from_metrics(tmp_path):
    torch.manual_seed(0)
    layer, path = torch.nn.Linear(1, 1), tmp_path / "head.safetensors"
    bias = layer.bias.item()

    def losses(rng):
        inputs = torch.tensor(rng.normal(size=(8, 1)), dtype=torch.float32)
        return {"error": (layer(inputs) - 2 * inputs - bias).square().mean(), "size_mm": 25 * layer.weight.sum()}

    fit(layer, losses, 8, {layer.weight: 50.0}, Schedule(steps=150, warm_up_steps=1), path)
    np.testing.assert_allclose(layer.weight.item(), 2, atol=0.05)
    assert (layer.bias.item(), layer.training, checkpoint.load(path)[1].samples) == (bias, False, 1200)
