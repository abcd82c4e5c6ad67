"""Parameters and gradients that are the same in every dtype, and a variant of each optimizer with every option on."""

import pytest
import torch

SHAPES = [(3,), (), (33, 7), (0, 4), (8200,)]

FULL_OPTIONS = {
    "SGD": {"momentum": 0.9, "dampening": 0.25, "weight_decay": 0.03},
    "AdamW": {"amsgrad": True, "betas": (0.8, 0.9)},
    "RMSprop": {"momentum": 0.5, "centered": True, "alpha": 0.9, "weight_decay": 0.03},
}
every_rule = pytest.mark.parametrize("name", FULL_OPTIONS)


def make_optimizer(module, name, parameters, **options):
    return getattr(module, name)(parameters, **{"lr": 0.05, **FULL_OPTIONS[name], **options})


def flattened(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def make_parameters(device, dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).bfloat16().to(device, dtype).requires_grad_() for shape in shapes]


def set_gradients(parameters, step, lay_out=lambda x: x):
    generator = torch.Generator().manual_seed(step)
    for parameter in parameters:
        parameter.grad = lay_out(
            (torch.rand(parameter.shape, generator=generator) + 0.25).bfloat16().to(parameter) * (-1) ** (step // 2)
        )


def run(optimizer, steps, **options):
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for step in steps:
        set_gradients(parameters, step, **options)
        optimizer.step()
    return parameters
