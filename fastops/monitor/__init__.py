"""Seeing and keeping a training run."""

from fastops.monitor import flop_counter
from fastops.monitor.log_file import RunError
from fastops.monitor.profiler import Profile, profile
from fastops.monitor.run_log import RunLog
from fastops.monitor.training_run import TrainingRun

__all__ = ["Profile", "RunError", "RunLog", "TrainingRun", "profile"]

flop_counter.register()
