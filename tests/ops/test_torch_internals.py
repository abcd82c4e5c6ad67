"""The private names of torch that we rely on still mean what we take them to."""

import torch
from torch.autograd import forward_ad
from torch.nn.modules import module
from torch.utils.checkpoint import checkpoint

from fastops.ops.core import torch_internals


def test_a_checkpointed_region_is_the_same_in_its_recomputation():
    def run(x):
        seen.append(torch_internals.checkpointed_region())
        return x.sin()

    seen, x = [], torch.ones(1, requires_grad=True)
    first, _ = (checkpoint(run, x, use_reentrant=False) for _ in range(2))
    first.backward()
    assert [is_recomputing for _, is_recomputing in seen] == [False, False, True]
    assert seen[0][0] is seen[2][0] is not seen[1][0] and torch_internals.checkpointed_region() is None


def test_global_hooks_are_seen():
    kinds = ("forward", "forward_pre", "full_backward", "full_backward_pre")
    for register in [getattr(module, f"register_module_{kind}_hook") for kind in kinds]:
        with register(print):
            assert torch_internals.has_global_hooks()
            assert torch_internals.global_hooks_on_inputs() == [print] * ("forward_pre" in register.__name__)
    assert not torch_internals.has_global_hooks()


def test_modes_are_seen():
    assert not (torch_internals.is_transformed() or torch_internals.function_modes())
    with forward_ad.dual_level(), torch.device("cpu"):
        assert torch_internals.is_transformed() and len(torch_internals.function_modes()) == 1
    assert torch.func.vmap(lambda x: x * torch_internals.is_under_torch_func())(torch.ones(1)) == 1


def test_the_compiler_calls_what_is_not_to_be_traced():
    answer = torch_internals.not_traced(lambda: len(open(__file__).read()) > 0)  # noqa: SIM115
    assert torch.compile(lambda x: x * answer(), fullgraph=True, backend="eager")(torch.ones(1)) == 1


def test_a_backward_pass_says_what_kind_it_is():
    def look(grad):
        seen.append((torch_internals.retains_graph(), torch_internals.reaches_every_leaf()))

    seen, x = [], torch.ones(1, requires_grad=True)
    y = x.sin()
    y.register_hook(look)
    torch.autograd.grad(y, x, retain_graph=True)
    y.backward(inputs=[x], retain_graph=True)
    y.backward()
    assert seen == [(True, False), (True, False), (False, True)]


def test_hooks_on_gradients_and_on_saved_tensors_are_seen():
    for register in (torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook):
        x = torch.ones(1, requires_grad=True)
        with register(x, print):
            assert torch_internals.has_gradient_hooks(x)
        assert not torch_internals.has_gradient_hooks(x)
    with torch.autograd.graph.save_on_cpu():
        assert torch_internals.has_saved_tensors_hooks()
    assert not torch_internals.has_saved_tensors_hooks()


def test_switches_are_seen():
    assert not (torch_internals.allows_tf32() or torch_internals.is_any_autocast_enabled())
    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast("cpu"):
            assert torch_internals.allows_tf32() and torch_internals.is_any_autocast_enabled()
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_raw_stream_is_the_current_one(gpu):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert torch_internals.raw_stream(0) == stream.cuda_stream
    assert torch_internals.raw_stream(0) == 0
