"""Arguments, inputs and attributes that the rules do not know get the stock result, and results act as stock ones."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import fastops
from tests.patching.comparison import (
    assert_same,
    assert_trains_alike,
    falls_back,
    ops_called,
    patched_copy,
    runs_our_ops,
)
from tests.patching.language_models import (
    every_family,
    loss_on,
    packed_batch,
    padded_batch,
    plain_batch,
    tiny_model,
    tokens,
    transformers,
)
from tests.patching.layers import every_layer, inputs_for, make_layer
from tests.patching.test_cnns import small_resnet


class Tagged(torch.Tensor):
    pass


def ones(*shape, **options):
    return torch.linspace(-1, 1, torch.Size(shape).numel()).view(shape).to(**options)


UNUSUAL = {
    "sparse": (lambda: nn.Linear(4, 2), lambda: [torch.eye(4).to_sparse()]),
    "nested": (
        lambda: nn.Linear(4, 2),
        lambda: [torch.nested.nested_tensor([ones(2, 4), ones(3, 4)], layout=torch.jagged)],
    ),
    "subclass": (
        lambda: nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)),
        lambda: [ones(2, 2, 3, 3).as_subclass(Tagged)],
    ),
    "complex": (nn.Tanh, lambda: [ones(4, dtype=torch.complex64)]),
    "integers": (nn.ReLU, lambda: [torch.arange(-2, 2)]),
    "integer images": (lambda: nn.MaxPool2d(2), lambda: [torch.arange(16).view(1, 4, 4)]),
    "float64 target": (nn.BCEWithLogitsLoss, lambda: [ones(4), ones(4, dtype=torch.float64).abs()]),
    "integer target": (nn.L1Loss, lambda: [ones(4), torch.arange(4)]),
    "byte labels": (nn.CrossEntropyLoss, lambda: [ones(2, 3), torch.tensor([0, 2], dtype=torch.uint8)]),
}


@pytest.mark.parametrize("kind", UNUSUAL)
def test_an_input_that_our_ops_lack_gets_the_stock_result(kind):
    stock, inputs = UNUSUAL[kind][0](), UNUSUAL[kind][1]()
    model, expected = patched_copy(stock), stock(*inputs)
    with pytest.warns(fastops.FallbackWarning, match="runs its stock forward"):
        result = model(*inputs)
    with falls_back():
        model(*inputs)
    assert type(result) is type(expected)
    torch.testing.assert_close(*[y.unbind() if y.is_nested else y for y in (result, expected)], rtol=0, atol=0)


def test_a_call_that_is_simply_wrong_raises_the_stock_error():
    with falls_back(), pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        patched_copy(nn.Linear(4, 2))(torch.ones(3, 5))


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [("ReLU6", "max_val", 0.5), ("Conv2d", "padding_mode", "circular"), ("Embedding", "max_norm", 0.1)],
)
def test_an_option_that_is_set_after_patch_is_heeded(name, option, value):
    stock, inputs = nn.Conv2d(6, 4, 3, padding=1) if name == "Conv2d" else make_layer(name), inputs_for(name)
    model = patched_copy(stock)
    setattr(model, option, value), setattr(stock, option, value)
    with falls_back(f"{option}={value!r} is not supported"):
        assert torch.equal(model(*inputs), stock(*inputs))


def test_weights_that_are_changed_after_patch_are_heeded():
    stock, x = nn.Linear(4, 2), ones(3, 4)
    model = patched_copy(stock)
    model.weight = stock.weight = nn.Parameter(stock.weight.detach().as_subclass(Tagged))
    with falls_back("its weight is a Tagged"):
        assert type(model(x)) is type(stock(x)) is Tagged


class DoubledLinear(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return 2 * result if function is nn.functional.linear else result


def dual_tangent(model, x):
    with torch.no_grad(), forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


def under_a_mode(model, x):
    with DoubledLinear():
        return model(x)


TRANSFORMS = {
    "grad": lambda model, x: torch.func.grad(lambda x: model(x).sum())(x),
    "vmap": lambda model, x: torch.func.vmap(model)(x[None]),
    "jvp": torch.no_grad()(lambda model, x: torch.func.jvp(model, (x,), (torch.ones_like(x),))[1]),
    "dual": dual_tangent,
    "fx": lambda model, x: torch.fx.symbolic_trace(model)(x),
    "mode": under_a_mode,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_what_transforms_a_model_gets_the_stock_layers(transform):
    stock, images = nn.Sequential(small_resnet("BasicBlock")).eval(), torch.randn(1, 3, 16, 16)
    assert_same(*[TRANSFORMS[transform](model, images) for model in (patched_copy(stock), stock)])


def test_a_gradient_penalty_can_be_trained(device):
    def penalty(model):
        (grad,) = torch.autograd.grad(model(images).square().sum(), images, create_graph=True)
        return grad.square().sum()

    stock = small_resnet("BasicBlock").to(device, torch.float64)
    images = torch.randn(8, 3, 16, 16, device=device, dtype=torch.float64, requires_grad=True)
    model = patched_copy(stock)
    with falls_back():
        assert_trains_alike(model, stock, penalty)


def test_an_op_gives_a_tangent_even_without_gradients():
    ours, stock = fastops.nn.Linear(4, 2), nn.Linear(4, 2)
    stock.load_state_dict(ours.state_dict())
    assert_same(dual_tangent(ours, ones(3, 4)), dual_tangent(stock, ones(3, 4)))


def test_a_default_device_is_no_reason_to_fall_back():
    with torch.device("cpu"), falls_back():
        assert runs_our_ops(lambda: patched_copy(nn.Linear(4, 2))(ones(3, 4)))


@pytest.mark.parametrize("convert", ["fx", "script"])
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_traced_or_scripted_part_is_no_obstacle(convert):
    if convert == "script" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    part = (torch.fx.symbolic_trace if convert == "fx" else torch.jit.script)(nn.Sequential(nn.Linear(4, 2), nn.Tanh()))
    stock = nn.Sequential(nn.Linear(4, 4), part)
    model = copy.deepcopy(stock)
    assert ("1.0" in fastops.patch(model).left) == (convert == "script")
    assert_same(model(ones(3, 4)), stock(ones(3, 4)))


@every_layer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_result_has_the_stock_strides(name, dtype, device):
    """For every order of the input's dimensions, with and without gaps."""
    stock = make_layer(name).to(device, dtype)
    x, *others = (x.to(dtype) if x.is_floating_point() else x for x in inputs_for(name, device))
    if name.endswith("Loss"):
        stock.reduction = "none"
    model = patched_copy(stock)
    if (name, device) == ("Conv3d", "cpu"):
        # In bfloat16, torch's layout depends on whether oneDNN supports the processor.
        stock.float().register_forward_pre_hook(lambda _, args: torch.empty_strided(args[0].shape, args[0].stride()))
    for order, source in itertools.product(itertools.permutations(range(x.dim())), (x, torch.cat([x, x], -1)[..., :6])):
        ours, theirs = (each(source.permute(order), *others) for each in (model, stock))
        # torch's own order for these is an accident of its decompositions, and a contiguous result serves any view.
        assert ours.stride() == theirs.stride() or (name in ("RMSNorm", "Dropout2d") and ours.is_contiguous()), order
        if "BatchNorm" in name:
            torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0.02)


@every_layer
@pytest.mark.parametrize("overwritten", ["input", "output"])
def test_what_torch_lets_one_overwrite_may_be_overwritten(name, overwritten, device):
    def gradients(layer):
        x, *others = (tensor.clone() for tensor in inputs)
        leaves = [x.requires_grad_()] if x.is_floating_point() else list(layer.parameters())
        x = x.clone()
        y = layer(x, *others)
        (x if overwritten == "input" else y).mul_(2)
        return torch.autograd.grad(y.sum(), leaves)

    stock, inputs = make_layer(name).to(device).eval(), inputs_for(name, device)
    try:
        expected = gradients(stock)
    except RuntimeError:
        pytest.skip("torch keeps it too")
    if (name, overwritten) == ("L1Loss", "input"):  # A stated limit: torch keeps a difference that we never store.
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            gradients(patched_copy(stock))
    else:
        torch.testing.assert_close(gradients(patched_copy(stock)), expected, rtol=1e-2, atol=1e-2)


def test_torch_s_linear_cross_entropy_loss_is_fused():
    if not hasattr(nn, "LinearCrossEntropyLoss"):
        pytest.skip("this torch has none")
    stock, x = nn.LinearCrossEntropyLoss(4, 5, bias=True, label_smoothing=0.1), ones(3, 4)
    model = patched_copy(stock, strict=True)
    for target in (torch.tensor([0, -100, 4]), ones(3, 5).softmax(1)):
        with falls_back():
            assert_trains_alike(model, stock, lambda loss, target=target: loss(x, target))
    assert "fastops::summarize_logits" in ops_called(lambda: model(x, torch.tensor([0, 1, 4])))
    assert "out_features" in fastops.patch(nn.LinearCrossEntropyLoss(4, 5, out_features=(2,))).left[""]


def with_attention(family, attention, **changes):
    model = tiny_model(family, **changes)
    try:
        model.set_attn_implementation(attention)
    except ValueError:
        pytest.skip(f"this transformers does not give {family} {attention}")
    return model


@every_family
@pytest.mark.parametrize("make_batch", [plain_batch, padded_batch, packed_batch])
def test_a_model_that_had_sdpa(family, make_batch):
    stock = with_attention(family, "sdpa")
    with falls_back(*["sdpa ignores its cap"] * (family == "gemma2")):
        assert_trains_alike(patched_copy(stock), stock, loss_on(make_batch("cpu")))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("make_batch", [plain_batch, padded_batch])
def test_attention_whose_is_causal_is_off(attention, make_batch):
    stock = with_attention("llama", attention)
    stock.model.layers[0].self_attn.is_causal = False
    assert_trains_alike(patched_copy(stock), stock, loss_on(make_batch("cpu")))


def test_an_unknown_argument_reaches_the_stock_attention():
    stock = with_attention("llama", "sdpa")
    run, model = loss_on(padded_batch("cpu"), position_bias=torch.randn(3, 4, 12, 12), later=1), patched_copy(stock)
    with falls_back(*["unknown argument"] * 3):  # the attention function, its module, and its layer
        assert_trains_alike(model, stock, run)
        run(model)


def test_a_model_that_is_only_given_our_attention_keeps_its_sinks():
    fastops.patch(tiny_model("llama"))
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "head_dim": 8,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    config = transformers.GptOssConfig(
        vocab_size=67, num_hidden_layers=2, num_local_experts=2, num_experts_per_tok=1, **sizes
    )
    stock, ids = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"), tokens("cpu")
    model = copy.deepcopy(stock)
    model.set_attn_implementation("fastops")
    with falls_back():
        assert_same(model(ids).logits, stock(ids).logits)
    assert runs_our_ops(lambda: model(ids))


def test_attributes_that_the_stock_code_ignores_or_calls():
    stock = tiny_model("llama", hidden_act="gelu")
    model = patched_copy(stock)
    for each in (model, stock):
        each.config.final_logit_softcapping = 0.1
        each.model.layers[0].self_attn.q_norm = each.model.layers[0].self_attn.k_norm = nn.Tanh()
        each.model.layers[1].mlp.act_fn.act = torch.tanh
    assert_trains_alike(model, stock, loss_on(plain_batch("cpu")))


def test_rope_frequencies_can_be_trained():
    stock = tiny_model("llama")
    stock.model.rotary_emb.register_forward_hook(lambda module, _, tables: [table * module.gain for table in tables])
    stock.model.rotary_emb.gain = nn.Parameter(torch.rand(16))
    assert_trains_alike(patched_copy(stock), stock, loss_on(plain_batch("cpu")))


@pytest.mark.parametrize("kind", ["positions", "mask"])
def test_the_loss_heeds_two_dimensions_of_logits_to_keep(kind):
    if not hasattr(transformers.modeling_utils, "slice_logits_to_keep"):
        pytest.skip("this transformers takes one")
    stock, ids = tiny_model("llama"), tokens("cpu")
    keep = ids % 3 == 0 if kind == "mask" else ids[:, :4] % 12
    labels = ids[keep] if kind == "mask" else ids.gather(1, keep)
    with falls_back():
        assert_trains_alike(
            patched_copy(stock),
            stock,
            loss_on({"input_ids": ids, "labels": labels}, shift_labels=labels, logits_to_keep=keep),
        )


def test_blocks_that_see_ahead_inside_packed_rows_are_no_causal_band():
    stock, batch = tiny_model("llama"), packed_batch("cpu")
    model, blocks = patched_copy(stock), torch.tensor([-1] * 4 + [0] * 3 + [-1] * 5).expand(3, 12)

    def run(model):
        embedded = model.model.embed_tokens(batch["input_ids"])
        make = transformers.masking_utils.create_causal_mask
        mask = make(model.config, embedded, None, None, batch["position_ids"], block_sequence_ids=blocks)
        return model(**batch, attention_mask=mask).loss

    assert_trains_alike(model, stock, run)
