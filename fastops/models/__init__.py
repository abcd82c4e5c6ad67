"""Models built from fastops' ops alone."""

from fastops.models.gpt import GPT, GPTConfig
from fastops.models.resnet import ResNet, resnet18, resnet50
from fastops.models.small_cnns import CifarResNet, SmallCNN

__all__ = ["GPT", "CifarResNet", "GPTConfig", "ResNet", "SmallCNN", "resnet18", "resnet50"]
