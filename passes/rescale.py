"""Corrects each loss curve by the effect that one real cut has on the outputs.

A ranking treats the error at each position, and at each reading layer, as independent of the
others. They add up coherently, by a factor that differs from layer to layer. Here a trial cut's
whole error is projected on the gradients of samples that the ranking has not seen, which leaves
nothing out to first order, and puts channels, heads, blocks and gates on one scale.
"""

from __future__ import annotations

import torch

from ..compiler.execute.gradients import Gradients
from ..compiler.ranking import Ranking
from .job import Job


def rescale_losses(job: Job) -> None:
    if not (trials := job.statistics.trials):
        return
    sources = [value for trial in trials.values() for value in trial.sources]
    seen = [value for trial in trials.values() for value in trial.seen]
    gradients, effects = Gradients(job.analysis, sources, seen, job.generator(1), job.is_rough), []
    for chunk in job.progress(job.weighing_chunks or job.chunks, "Weighing cuts"):
        tensors, slopes = gradients.run(chunk)
        effects.append(torch.stack([trial.effect(tensors, slopes) for trial in trials.values()], 1))
    squares = torch.cat(effects).double().square()
    # A few samples are far more sensitive than the rest to every cut; each gets an equal say.
    sensitivity = (squares / squares.mean(0)).nanmean(1, keepdim=True)
    losses = (squares / sensitivity).nanmean(0).nan_to_num(0) / 2
    for (choice, trial), measured in zip(trials.items(), losses.tolist(), strict=True):
        ranking = job.rankings[choice]
        expected = ranking.loss[trial.steps]
        if expected > 0 and (measured > 0 or choice.steps == 1):
            job.rankings[choice] = Ranking(ranking.order, ranking.loss * measured / expected)
    trials.clear()
