"""Logs written by hand, for what would take a real run too long, or a GPU."""

import time

from fastops.monitor.log_file import FORMAT, LogFile, json_number


def record(kind, ago=0, **fields):
    return {"kind": kind, "time": time.time() - ago, **fields}


def start(name, ago=0, gpu=None):
    return record("start", ago, format=FORMAT, version=1, name=name, unit="tokens", gpu=gpu, gauge_problem=None)


def values(step, ago=0, **numbers):
    return record("values", ago, step=step, values={name: json_number(value) for name, value in numbers.items()})


def gauges(step, **numbers):
    return record("gauges", step=step, values=numbers)


def append(folder, *records):
    file = LogFile(folder)
    file.append(records)
    file.close()


def finished_run(folder, steps, **quantities):
    """Each quantity is a function of the step."""
    logged = (values(step, **{name: of(step) for name, of in quantities.items()}) for step in range(1, steps + 1))
    append(folder, start(folder.name), *logged, record("end", outcome="finished"))
