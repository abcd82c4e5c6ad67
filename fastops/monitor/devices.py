"""Which device is watched."""

import torch

DeviceLike = torch.device | str | None


def resolve(device: DeviceLike) -> torch.device:
    """The CPU, or a GPU with its index. The default is the current GPU, if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    chosen = torch.device(device)
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda" or (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"fastops.monitor: device is {chosen}; expected the CPU or one of this machine's GPUs")
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
