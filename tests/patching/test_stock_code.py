"""A rule applies only to the code that it was written for, whether that changes before patch or after."""

import copy
import functools
import importlib.util
import inspect
import sys
import textwrap
from types import MethodType

import pytest
import torch
from torch import nn

import fastops
from fastops.patching import catalog
from fastops.patching.proof import Proof
from tests import known_code
from tests.patching.comparison import assert_same, assert_trains_alike, falls_back, patched_copy, runs_our_ops
from tests.patching.language_models import loss_on, padded_batch, tiny_model, transformers
from tests.patching.layers import every_layer, inputs_for, make_layer
from tests.patching.test_cnns import small_resnet

either_order = pytest.mark.parametrize("is_patched_first", [False, True], ids=["before", "after"])


def test_the_installed_libraries_are_known():
    assert [name for name, *_ in known_code.unknown_code()] == [], "see python -m tests.known_code"
    assert len(list(known_code.installed_code())) > 65


def loaded(source, folder, names=None):
    """The functions of a new file, as a new release would bring them."""
    path = folder / f"release{len(list(folder.iterdir()))}.py"
    path.write_text(textwrap.dedent(source))
    scope = {}
    exec(compile(path.read_text(), path, "exec"), scope if names is None else names, scope)
    return scope


def edited(cls, folder, old, new):
    """Its forward with one change, under the same decorators and among the same globals."""
    core = inspect.unwrap(cls.forward)
    source = textwrap.dedent(inspect.getsource(core.__code__))
    assert old in source
    source = source[source.index("def forward") :].replace(old, new)
    return loaded(source, folder, core.__globals__)["forward"]


def test_a_fingerprint_minds_code_but_not_its_wording(tmp_path):
    def fingerprint(source):
        return Proof(loaded(source, tmp_path)["f"]).fingerprint

    first = fingerprint("def f(x, k=1):\n  if x: raise ValueError('a')\n  return 2 * x")
    assert first == fingerprint(
        'def f(x: int, k: int = 1) -> int:\n  "Doc."\n  if x:\n    raise KeyError  # Why.\n  return (2*x)'
    )
    for other in (
        "f(x, k=1):\n  return 2 * x",
        "f(x, k=2):\n  if x: raise KeyError\n  return 2 * x",
        "f(x, k=1):\n  if x: raise KeyError\n  return 2.0 * x",
    ):
        assert first != fingerprint("def " + other)


def test_a_file_that_is_not_what_was_imported_proves_nothing(monkeypatch):
    stock = nn.Linear.forward
    code = stock.__code__.replace(
        co_names=tuple("bilinear" if name == "linear" else name for name in stock.__code__.co_names)
    )
    monkeypatch.setattr(stock, "__code__", code)
    assert "not the code" in fastops.patch(nn.Linear(2, 2)).left[""]


EDITS = {
    "extra scale in the MLP": ("layers.0.mlp", "return down_proj", "return 0.5 * down_proj"),
    "extra scale in attention": ("layers.0.self_attn", "scaling=self.scaling", "scaling=3 * self.scaling"),
    "renamed argument": ("layers.0.self_attn", "position_embeddings", "rope"),
    "the mask read by attention": (
        "layers.0.self_attn",
        "cos, sin = ",
        "attention_mask = attention_mask.flip(0); cos, sin = ",
    ),
    "scaled residual": ("layers.0", "residual + hidden_states", "residual + 0.5 * hidden_states"),
    "another norm": ("norm", "pow(2)", "pow(4)"),
    "interleaved tables": ("rotary_emb", "torch.cat((freqs, freqs), dim=-1)", "freqs.repeat_interleave(2, -1)"),
    "scaled embeddings": ("", "hidden_states = inputs_embeds", "hidden_states = 2 * inputs_embeds"),
}


# What these edits compute is an option of a form.
UNDERSTOOD = ("extra scale in attention", "scaled residual", "interleaved tables", "scaled embeddings")


@either_order
@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_layer_of_a_language_model_is_read_again_or_left(edit, is_patched_first, tmp_path, monkeypatch):
    (name, old, new), stock = EDITS[edit], tiny_model("llama")
    cls, run = type(stock.model.get_submodule(name)), loss_on(padded_batch("cpu"))
    model, before = (patched_copy if is_patched_first else copy.deepcopy)(stock), run(stock)
    with monkeypatch.context() as release:
        release.setattr(cls, "forward", edited(cls, tmp_path, old, new))
        if edit == "renamed argument":
            layer = type(stock.model.layers[0])
            release.setattr(layer, "forward", edited(layer, tmp_path, "position_embeddings=position", "rope=position"))
        else:
            assert run(stock) != before
        report = fastops.patch(model)
        is_left = f"model.{name}".rstrip(".") in {**report.left, **report.on_pytorch}
        assert is_left == (is_patched_first or edit not in UNDERSTOOD or name == "rotary_emb")
        assert_trains_alike(model, stock, run)
    if not is_left:  # It was patched for the edited code, which has now changed under it.
        assert f"model.{name}".rstrip(".") in fastops.patch(model).on_pytorch
        assert_trains_alike(model, stock, run)
        fastops.unpatch(model)
    assert fastops.patch(model, strict=True).on_pytorch.keys() == {"model.rotary_emb"}


@either_order
def test_an_edited_head_is_left(is_patched_first, tmp_path, monkeypatch):
    stock = tiny_model("llama")
    model = (patched_copy if is_patched_first else copy.deepcopy)(stock)
    monkeypatch.setattr(
        type(stock), "forward", edited(type(stock), tmp_path, "logits=logits, labels", "logits=logits / 8, labels")
    )
    fastops.patch(model)
    assert_trains_alike(model, stock, loss_on(padded_batch("cpu")))


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


def with_doubled_queries(function):
    return functools.wraps(function)(lambda module, q, *args, **kwargs: function(module, 2 * q, *args, **kwargs))


CALLEES = {
    "rotate_half": ("models.llama.modeling_llama", doubled),
    "eager_attention_forward": ("models.llama.modeling_llama", with_doubled_queries),
    "apply_rotary_pos_emb": (
        "models.llama.modeling_llama",
        lambda _: transformers.models.cohere.modeling_cohere.apply_rotary_pos_emb,
    ),
    "create_causal_mask": ("models.llama.modeling_llama", lambda make: lambda **arguments: make(**arguments).flip(0)),
    "fixed_cross_entropy": ("loss.loss_utils", doubled),
}


@either_order
@pytest.mark.parametrize("name", CALLEES)
def test_a_replaced_function_that_a_forward_calls_is_used(name, is_patched_first, monkeypatch):
    importlib.import_module("transformers.models.cohere.modeling_cohere")
    stock, run = tiny_model("llama"), loss_on(padded_batch("cpu"))
    model, before = (patched_copy if is_patched_first else copy.deepcopy)(stock), run(stock)
    home = sys.modules["transformers." + CALLEES[name][0]]
    monkeypatch.setattr(home, name, CALLEES[name][1](getattr(home, name)))
    fastops.patch(model)
    assert run(stock) != before
    assert_trains_alike(model, stock, run)


@either_order
@pytest.mark.parametrize("replaced", ["interface", "torch"])
def test_a_replaced_sdpa_is_used(replaced, is_patched_first, monkeypatch):
    stock = tiny_model("llama")
    stock.set_attn_implementation("sdpa")
    model, table = (
        (patched_copy if is_patched_first else copy.deepcopy)(stock),
        transformers.AttentionInterface._global_mapping,
    )
    if replaced == "interface":
        monkeypatch.setitem(table, "sdpa", with_doubled_queries(table["sdpa"]))
    else:
        monkeypatch.setattr(
            nn.functional, "scaled_dot_product_attention", doubled(nn.functional.scaled_dot_product_attention)
        )
    fastops.patch(model)
    assert_trains_alike(model, stock, loss_on(padded_batch("cpu")))


@every_layer
def test_a_forward_wrapped_on_the_class_is_used_until_it_is_put_back(name, monkeypatch):
    stock, inputs = make_layer(name).eval(), inputs_for(name)
    model = patched_copy(stock).eval()
    with monkeypatch.context() as change, falls_back("has been replaced"):
        change.setattr(type(stock), "forward", doubled(type(stock).forward))
        assert torch.equal(model(*inputs), stock(*inputs)) and torch.equal(model(*inputs), stock(*inputs))
        assert "not the code" in fastops.patch(copy.deepcopy(stock)).left[""]
    assert runs_our_ops(lambda: model.train()(*inputs))


@either_order
def test_a_replaced_function_of_torch_s_is_used(is_patched_first, monkeypatch):
    stock, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.randn(3, 4)
    model = (patched_copy if is_patched_first else copy.deepcopy)(stock)
    monkeypatch.setattr(nn.functional, "linear", doubled(nn.functional.linear))
    monkeypatch.setattr(nn.functional, "relu", nn.functional.silu)
    fastops.patch(model)
    assert torch.equal(model(x), stock(x))


OVERRIDES = {
    "conv1._conv_forward": lambda self, x, weight, bias: nn.Conv2d._conv_forward(self, x, weight.flip(0), bias),
    "layer1.0.conv2._conv_forward": lambda self, x, weight, bias: nn.Conv2d._conv_forward(
        self, x, weight.flip(0), bias
    ),
    "layer1.1.bn1.forward": lambda self, x: x,
    "layer1.1.relu.forward": lambda self, x: x.tanh(),
    "layer2.0.forward": lambda self, x: self.downsample(x),
    "layer1.forward": lambda self, x: self[1](x),
    "_forward_impl": lambda self, x: self.layer1(self.conv1(x)),
}


@either_order
@pytest.mark.parametrize("path", OVERRIDES)
def test_a_method_set_on_an_instance_is_used(path, is_patched_first):
    stock, images = small_resnet("BasicBlock"), torch.randn(4, 3, 32, 32)
    model, (owner, _, method) = (patched_copy if is_patched_first else copy.deepcopy)(stock), path.rpartition(".")
    for module in (stock.get_submodule(owner), model.get_submodule(owner)):
        setattr(module, method, MethodType(OVERRIDES[path], module))
    fastops.patch(model)
    assert_same(model(images), stock(images), relative_error=1e-3)


class Scale(nn.Module):
    def forward(self, x):
        return 2 * x


def test_a_rule_of_the_user_s_is_for_the_forward_that_the_class_had(monkeypatch):
    monkeypatch.setattr(catalog, "_registered", {})
    fastops.patching.register(Scale)(lambda self, x: fastops.functional.add(x, x))
    model = patched_copy(Scale())
    monkeypatch.setattr(Scale, "forward", lambda self, x: 3 * x)
    with falls_back("has been replaced"):
        assert model(torch.ones(1)) == 3
    assert "has been replaced" in fastops.patch(Scale()).left[""]
