"""What only a driver can show: contexts, streams and graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastops import fuse


def wave(x, b):
    return (x + b).sin()


def step(function, x, b):
    y = function(x, b)
    return y.detach(), *torch.autograd.grad(y, (x, b), y.detach())


def inputs(device="cuda"):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in ((50, 128), (128,))]


def test_a_first_call_can_be_captured(gpu):
    def unseen(x, b):
        return (x + b).sin() * 1.0625

    x, b = inputs()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step(fuse(unseen), x, b)
    x.detach().normal_()
    graph.replay()
    torch.testing.assert_close(results, step(unseen, x, b))


def test_it_waits_its_turn_on_a_side_stream(gpu):
    fused, (x, b) = fuse(wave), inputs()
    fused(x, b), x.detach().fill_(0), torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x.detach().fill_(1)
        y = fused(x, b)
    torch.cuda.synchronize()
    torch.testing.assert_close(y, wave(x, b))


def test_a_thread_without_a_context(gpu):
    x, b = inputs()
    with ThreadPoolExecutor(1) as pool:
        torch.testing.assert_close(pool.submit(step, fuse(wave), x, b).result(), step(wave, x, b))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current(gpu):
    x, b = inputs("cuda:1")
    torch.testing.assert_close(step(fuse(wave), x, b), step(wave, x, b))
    assert torch.cuda.current_device() == 0


def test_more_than_two_billion_elements(gpu):
    if torch.cuda.mem_get_info()[0] < 6 << 30:
        pytest.skip("needs 6 GiB")
    x = torch.zeros(2**31 + 5, dtype=torch.int8, device="cuda")
    x[-1] = 4
    y = fuse(lambda x: x + 1)(x)
    assert (y.min(), y[-2], y[-1]) == (1, 1, 5)
