"""The fused loss is reached wherever a model computes one, and whoever reads the logits still gets them."""

import copy
import io

import pytest
import torch

import fastops
from fastops.monitor.recording import recorded_work
from fastops.patching.huggingface import late_logits
from tests.patching.comparison import assert_same, assert_trains_alike, falls_back, fuses_loss, ops_called, patched_copy
from tests.patching.language_models import loss_on, plain_batch, tiny_model
from tests.patching.test_language_models import with_lora
from tests.patching.test_stock_code import edited


def computes_logits(run):
    """By the width of the products, since the fused loss runs none of this op."""
    with torch.profiler.profile(record_shapes=True, activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run()
    return any(each.name == "fastops::linear_forward" and each.input_shapes[1][0] == 67 for each in profile.events())


@pytest.mark.parametrize("mode", ["train", "eval", "no_grad", "inference_mode"])
def test_logits_are_computed_only_when_read(mode, device):
    stock, batch = tiny_model("gemma2", device).train(mode == "train"), plain_batch(device)
    model = patched_copy(stock)
    with getattr(torch, mode, torch.enable_grad)(), falls_back():
        assert fuses_loss(lambda: model(**batch)) and not computes_logits(lambda: model(**batch).logits.float().shape)
        assert computes_logits(lambda: model(**batch).logits.argmax())
        ours, theirs = model(**batch), stock(**batch)
    assert isinstance(ours.logits, torch.Tensor) and ours.logits.requires_grad == theirs.logits.requires_grad
    assert_same({"loss": ours.loss, "logits": ours.logits}, {"loss": theirs.loss, "logits": theirs.logits})


def test_return_logits_forces_either(device):
    stock, batch = tiny_model("llama", device), plain_batch(device)
    model = patched_copy(stock)
    assert type(model(**batch, return_logits=True).logits) is torch.Tensor
    skipped = model(**batch, return_logits=False).logits
    for use in (lambda: skipped.shape, lambda: skipped[0], lambda: torch.softmax(skipped, -1), lambda: skipped / 2):
        with pytest.raises(AttributeError, match="return_logits=True"):
            use()


class Doubled(torch.autograd.Function):
    forward, backward = staticmethod(lambda ctx, x: 2 * x), staticmethod(lambda ctx, grad: 2 * grad)


@pytest.mark.parametrize("use", [lambda z: z[:, 1:].square(), Doubled.apply, lambda z: z.clone().mul_(3).float()])
def test_a_second_loss_on_the_logits_has_its_gradient(use, device):
    stock, batch = tiny_model("gemma2", device), plain_batch(device)

    def run(model):
        output = model(**batch)
        return output.loss + use(output.logits).mean()

    assert_trains_alike(patched_copy(stock), stock, run)


@pytest.mark.parametrize("few_tokens", [0, 512])
@pytest.mark.parametrize("read_in", ["the same step", "an earlier evaluation"])
def test_logits_that_are_read_after_a_step_are_those_of_before(few_tokens, read_in, device, monkeypatch):
    monkeypatch.setattr(late_logits, "_FEW_TOKENS", few_tokens)
    stock, batch = tiny_model("llama", device, hidden_size=48), plain_batch(device)

    def logits_of(model):
        model(**batch).loss.backward()
        with torch.set_grad_enabled(read_in == "the same step"):
            output = model(**batch)
        if output.loss.requires_grad:
            output.loss.backward()
            model.lm_head.weight.data.mul_(2)  # This leaves no trace.
        torch.optim.SGD(model.parameters(), lr=1.0).step()
        return output.logits

    assert_same(logits_of(patched_copy(stock)), logits_of(stock))


def test_logits_whose_weight_has_changed_unseen_say_so():
    model = patched_copy(tiny_model("llama"))
    logits = model(**plain_batch("cpu")).logits
    torch.nn.init.zeros_(model.lm_head.weight)
    with pytest.raises(RuntimeError, match="changed before its logits were read"):
        logits.sum()


@torch.no_grad()
def test_late_logits_leave_torch_as_a_tensor_does():
    stock, batch, file = tiny_model("llama"), plain_batch("cpu"), io.BytesIO()
    model, expected = patched_copy(stock), stock(**batch).logits
    torch.save(model(**batch).logits, file)
    file.seek(0)
    for way in (torch.Tensor.cpu, lambda z: z.numpy(), lambda z: z.tolist(), copy.deepcopy, lambda _: torch.load(file)):
        assert_same(torch.as_tensor(way(model(**batch).logits)), expected)
    logits = model(**batch).logits
    alias, copied = logits.detach(), logits.clone()
    logits[0] = 0
    assert not alias[0].any()
    assert_same(copied, expected)


USES = {
    "a scale": ("logits = 3 * logits / 2", True),
    "a cap between scales": ("logits = (logits * 0.7).tanh() * 5 / 2", True),
    "a bias": ("logits = logits + torch.linspace(-1, 1, 67)", True),
    "all rows and classes": ("logits = logits[..., :, :67].contiguous()", True),
    "a negative scale": ("logits = logits * -1", False),
    "a bias after a scale": ("logits = logits * 2 + torch.linspace(-1, 1, 67)", False),
    "a write": ("logits[..., 3] = -5.0", False),
    "a softmax": ("logits = torch.log_softmax(logits, -1)", False),
}


@pytest.mark.parametrize("use", USES)
def test_what_a_model_does_to_its_logits(use, tmp_path, monkeypatch):
    stock, (line, is_fused), run = tiny_model("llama"), USES[use], loss_on(plain_batch("cpu"))
    monkeypatch.setattr(type(stock), "forward", edited(type(stock), tmp_path, "loss = None", f"{line}; loss = None"))
    model = patched_copy(stock)
    with falls_back(*["computes its logits"] * (not is_fused)):
        assert_trains_alike(model, stock, run)
    assert fuses_loss(lambda: run(model)) == is_fused


@pytest.mark.parametrize("patch_first", [False, True])
def test_the_loss_is_fused_with_the_copy_that_peft_trains(patch_first, device):
    base, run = tiny_model("llama", device), loss_on(plain_batch(device))
    options = {"targets": ["q_proj"], "modules_to_save": ["lm_head"]}
    model, stock = (
        with_lora((patched_copy if patch_first else copy.deepcopy)(base), **options),
        with_lora(base, **options),
    )
    fastops.patch(model)
    for each in (model, stock):
        each.base_model.model.lm_head.modules_to_save["default"].weight.data *= 2
    with falls_back():
        assert_trains_alike(model, stock, run)
        with model.disable_adapter(), stock.disable_adapter():
            assert_same(run(model), run(stock))
    assert fuses_loss(lambda: run(model))


def test_patching_a_model_that_accelerate_has_prepared(monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    monkeypatch.setattr(accelerate.state.AcceleratorState, "_shared_state", {})
    monkeypatch.setattr(accelerate.state.PartialState, "_shared_state", {})
    plain, run = tiny_model("llama"), loss_on(plain_batch("cpu"))
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    model, stock, undone = accelerator.prepare(*[copy.deepcopy(plain) for _ in range(3)])
    fastops.patch(model, strict=True), fastops.patch(undone), fastops.unpatch(undone)
    assert fuses_loss(lambda: run(model)) and not computes_logits(lambda: run(model))
    torch.testing.assert_close(run(model), run(stock), rtol=2e-2, atol=0)
    assert torch.equal(run(undone), run(stock))
    model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert fuses_loss(lambda: run(model))
    assert_trains_alike(model, plain, run)


def test_a_plain_step_copies_no_weight():
    model, batch = patched_copy(tiny_model("llama")), plain_batch("cpu")
    loss = model(**batch).loss
    assert not late_logits._waiting and "FastopsLateLogitsBackward" not in ops_called(loss.backward)


@pytest.mark.parametrize("reads_logits", [False, True])
def test_a_tied_embedding_adds_its_gradient_in_place(device, reads_logits):
    """Token 0 is padding, whose row gets only the output layer's gradient."""
    stock = tiny_model("llama", device, tie_word_embeddings=True).double()
    ours, ids = patched_copy(stock), torch.arange(12, device=device).view(2, 6) % 5

    def gradient(model):
        output = model(input_ids=ids, labels=ids)
        (output.loss + output.logits.sin().mean() if reads_logits else output.loss).backward()
        return model.lm_head.weight.grad

    with recorded_work() as calls:
        torch.testing.assert_close(gradient(ours), gradient(stock), rtol=1e-4, atol=1e-6)
    assert calls["embedding_backward_accumulate"] and not calls["embedding_backward"]
