"""Saves programs with `torch.export.save`, and what they give. Its argument is a folder."""

import sys
from pathlib import Path

import torch
import transformers

import fastops
from fastops.models import GPT, GPTConfig, ResNet
from tests.cases import CASES


class EveryOp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.tensors = [], torch.nn.ModuleList()
        for case in CASES:
            tensors, call = case.small.make(torch.float32, "cpu")
            self.calls.append((call, case.op))
            self.tensors.append(torch.nn.ParameterList([torch.nn.Parameter(x, x.requires_grad) for x in tensors]))

    def forward(self):
        return [call(op, *tensors) for (call, op), tensors in zip(self.calls, self.tensors, strict=True)]


class Models(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gpts = torch.nn.ModuleList(GPT(GPTConfig(11, 8, 1, 8, 2, style=style)) for style in ("gpt2", "llama"))
        self.resnet = ResNet((1, 1, 1, 1), bottleneck=False, num_classes=3, width=1)
        sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        self.llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1))
        fastops.patch(self.llama)

    def forward(self, tokens, images):
        loss = self.llama(tokens, labels=tokens, use_cache=False).loss
        return [gpt(tokens, tokens) for gpt in self.gpts], self.resnet(images), loss


def results_of(program):
    """Its outputs, the gradients of its parameters, and its buffers after a call."""
    module, (args, _) = program.module(), program.example_inputs
    torch.manual_seed(0)
    outputs = torch.utils._pytree.tree_leaves(module(*args))
    parameters = {name: each for name, each in module.named_parameters() if each.requires_grad}
    total = sum(y.nan_to_num(0, 0, 0).sin().sum() for y in outputs if y.requires_grad)
    grads = torch.autograd.grad(total, list(parameters.values()), materialize_grads=True)
    parts = [outputs, [grad for _, grad in sorted(zip(parameters, grads, strict=True))]]
    parts.append([buffer for _, buffer in sorted(module.named_buffers())] or [torch.zeros(0)])
    return [torch.cat([each.detach().flatten().float() for each in part]) for part in parts]


def main(folder):
    torch.manual_seed(0)
    inputs = (torch.randint(11, (2, 6)), torch.randn(16, 3, 8, 8))
    for name, module, args in (("every_op", EveryOp(), ()), ("models", Models(), inputs)):
        program = torch.export.export(module, args)
        for graph in program.graph_module.modules():
            for node in graph.graph.nodes:
                node.meta.pop("stack_trace", None)
        torch.export.save(program, folder / f"{name}.pt2")
        torch.save(results_of(torch.export.load(folder / f"{name}.pt2")), folder / f"{name}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
