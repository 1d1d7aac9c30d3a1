"""Lets the search stop computing tokens that no output reads."""

from __future__ import annotations

import numpy as np

from ..compiler.ranking import Ranking
from .job import Job


def offer_trims(job: Job) -> None:
    """These lose nothing, so the search takes them first."""
    for trim in job.analysis.trims if job.has_speed_goal else ():
        job.legal[trim], job.rankings[trim] = [0, 1], Ranking.of_curve(np.zeros(2))
