"""Converts the checked model to the type in which it ships, and measures what each lever gave."""

from __future__ import annotations

from .job import Job

CALIBRATION_ITEMS = 64
LEVER_SECONDS = 4.0


def convert(job: Job) -> None:
    """Int8 is calibrated on the compact model, after any recovery. A replay brings its ranges."""
    assert job.emitted is not None
    job.unconverted = job.emitted
    items = job.samples.fit[:CALIBRATION_ITEMS] if job.samples else [job.source.example]
    if job.goal is not None:
        job.conversion = job.conversion_of(job.emitted, items)
    if job.conversion:
        job.emitted = job.emitted.converted(job.conversion, items)


def measure_levers(job: Job) -> None:
    if job.settings.quantize and job.latency and job.unconverted and not job.latency.predicted:
        pruning = (
            1.0 if job.cut.is_empty else job.time(job.cut, job.unconverted, LEVER_SECONDS).speedup
        )
        job.levers = {"pruning": pruning, "int8": job.latency.speedup / pruning}
