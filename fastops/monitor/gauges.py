"""A device's vital signs. Nothing here calls CUDA, so a thread may read them while another captures a graph."""

import resource
from collections.abc import Callable
from contextlib import suppress

import torch


class Gauges:
    def __init__(self, device: torch.device) -> None:
        self.problem: str | None = None  # why NVML's gauges are missing
        self._nvml_readers: dict[str, Callable[[], float]] = {}
        self._device = device
        if device.type == "cuda":
            self.problem = self._open_nvml()

    def _open_nvml(self) -> str | None:
        try:
            import pynvml  # type: ignore[import-untyped]
        except ImportError:
            return "GPU gauges need a package: pip install nvidia-ml-py"
        try:
            pynvml.nvmlInit()
            # NVML's indices ignore CUDA_VISIBLE_DEVICES.
            card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(self._device).uuid}")
        except pynvml.NVMLError as error:
            return f"NVML cannot read this GPU: {error}"
        self._nvml_error = pynvml.NVMLError
        self._nvml_readers = {
            "utilization": lambda: pynvml.nvmlDeviceGetUtilizationRates(card).gpu,
            "memory_used": lambda: pynvml.nvmlDeviceGetMemoryInfo(card).used,
            "memory_total": lambda: pynvml.nvmlDeviceGetMemoryInfo(card).total,
            "power": lambda: pynvml.nvmlDeviceGetPowerUsage(card) / 1e3,
            "power_limit": lambda: pynvml.nvmlDeviceGetEnforcedPowerLimit(card) / 1e3,
            "temperature": lambda: pynvml.nvmlDeviceGetTemperature(card, pynvml.NVML_TEMPERATURE_GPU),
        }
        return None

    def read(self) -> dict[str, float]:
        if self._device.type == "cpu":
            return {"peak_memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}
        values: dict[str, float] = {"peak_memory": torch.cuda.max_memory_allocated(self._device)}
        for name, read in self._nvml_readers.items():
            with suppress(self._nvml_error):  # Many cards lack a sensor or two.
                values[name] = read()
        return values
