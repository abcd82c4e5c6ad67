"""Each pattern that the backend rewrites, with joints at which a `Twist` can bend it into a near miss.

Most sizes are equal, so that a wrong dimension or a transposed operand still runs.
"""

import math

import torch
import torch.nn.functional as T

N = 4
PATTERNS = {}


def pattern(*shapes, rewrites):
    def register(function):
        PATTERNS[function.__name__] = function, shapes, set(rewrites.split())
        return function

    return register


def product(t, name, x, w, b=None):
    x, w = t(f"{name} input", x), t(f"{name} weight", w)
    how = t.spelling("product", "linear", "matmul", "einsum", "addmm")
    if how == "linear":
        return t(name, T.linear(x, w, None if b is None else t(f"{name} bias", b)))
    if how == "addmm" and b is not None:
        scales = {"alpha": t.number(f"{name} alpha", 1), "beta": t.number(f"{name} beta", 1)}
        return t(
            name, torch.addmm(t(f"{name} bias", b), x.reshape(-1, x.shape[-1]), w.t(), **scales).view(*x.shape[:-1], -1)
        )
    y = t(f"{name} product", torch.einsum("...i,oi->...o", x, w) if how == "einsum" else x @ w.T)
    return y if b is None else t(name, y + t(f"{name} bias", b))


def activate(t, x):
    how, again = (
        t.spelling("activation", "relu", "relu_", "silu", "gelu", "relu2", "sigmoid", "tanh", "erf"),
        t("again", x),
    )
    if how == "sigmoid":
        return x * t("gate", torch.sigmoid(t.number("slope", 1) * again))
    if how == "tanh":
        inner = t.number("slope", math.sqrt(2 / math.pi)) * (
            again + t.number("cubic", 0.044715) * x ** t.choice("power", 3, 2)
        )
        return t.number("half", 0.5) * x * (t.number("one", 1) + t("gate", inner.tanh()))
    if how == "erf":
        return x * 0.5 * (1 + t("gate", torch.erf(again / t.number("slope", math.sqrt(2)))))
    if how == "relu2":
        return t("gate", x.relu()).pow(t.choice("power", 2, 3))
    return x.clone().relu_() if how == "relu_" else getattr(T, how)(x)


@pattern((N, N, N), (N, N), (N,), (N, N, N), rewrites="linear")
def linear(t, x, w, b, r):
    y = product(t, "layer", x, w, b)
    if t.spelling("epilogue", "activation", "residual") == "activation":
        return activate(t, y)
    return torch.add(t("residual", r), y, alpha=2) if t.choice("alpha", False, True) else t("residual", r) + y


@pattern((N, N, N), (N, N), (N,), (N, N), (N,), rewrites="mlp")
def mlp(t, x, w1, b1, w2, b2):
    hidden = t("hidden", activate(t, product(t, "up", x, w1, b1)))
    return product(t, "down", hidden, w2, b2) + t("residual", x)


@pattern((N, N, N), (2 * N, N), (2 * N,), (N, N), rewrites="mlp")
def gated_mlp(t, x, w, b, w_down):
    how = t.spelling("halves", "apart", "chunk", "slices", "swapped")
    if how == "apart":
        gate, up = product(t, "gate layer", x, w[:N], b[:N]), product(t, "up layer", x, w[N:], b[N:])
    elif how == "slices":
        both, step = product(t, "both", x, w, b), t.choice("step", 1, 2)
        gate, up = both[..., : N * step : step], both[..., t.choice("start", N, 1, 0) :][..., :N]
    else:
        gate, up = product(t, "both", x, w, b).chunk(2, -1)[:: 1 if how == "chunk" else -1]
    return product(t, "down", t("hidden", t("up", up) * t("activated", activate(t, t("gate half", gate)))), w_down)


@pattern((N, N, N), (N, N), (N,), (N, N), (N,), rewrites="stacked")
def shared_input(t, x, w1, b1, w2, b2):
    first = T.linear(t("first input", x), t("first weight", w1), b1)
    between = t("between", first.sin())
    return between * t("second", T.linear(t("second input", x), w2, t.choice("second bias", b2, None))).cos()


@pattern((N, N, N), (N, N, N), (N,), (N,), rewrites="norm")
def norm(t, x, r, w, b):
    total = t("sum", t("x", x) + t("residual", r))
    how, w, eps = (
        t.spelling("norm", "layer_norm", "rms_norm", "rms", "centered", "var"),
        t("weight", w),
        t.number("eps", 0.1),
    )
    if how == "layer_norm":
        return T.layer_norm(total, (N,), w, t("bias", b), eps), total
    if how == "rms_norm":
        return T.rms_norm(total, (N,), w, eps), total
    keeps = t.choice("keepdim", True, False)
    y = (
        total
        if how == "rms"
        else t("centered", total - t("mean", t("averaged", total).mean(t.dim("mean dim"), keepdim=True)))
    )
    if how == "var":
        variance = t("varied", total).var(t.dim("dim"), unbiased=t.choice("unbiased", False, True), keepdim=keeps)
    else:
        variance = t("squares", t("squared", y) ** t.choice("power", 2, 4)).mean(t.dim("dim"), keepdim=keeps)
    variance = t("variance", variance)
    if t.choice("eps outside", False, True):
        y = y / (variance.sqrt() + eps)
    elif t.spelling("root", "rsqrt", "sqrt") == "rsqrt":
        y = t("normed", y) * t("rstd", torch.rsqrt(variance + eps))
    else:
        y = t("normed", y) / t("std", (variance + eps).sqrt())
    y = (t.spelling("offset", 0, 1) + w) * t("unweighted", y) * t.number("gain", 1)
    return y if how == "rms" else y + t("bias", b), total


def visible(t, padding):
    """A mask, as a band or with padding."""
    places = torch.arange(N)
    query, key = t("query places", places[:, None]), t("key places", places[None, :])
    how = t.spelling("mask", "compare", "tril", "window", "distance", "padding", "both")
    if how == "tril":
        return torch.ones(N, N, dtype=torch.bool).tril(t.choice("diagonal", 0, 1, -1))
    if how == "distance":
        return (query - key).abs() <= t.choice("reach", 1, 0, 1.5)
    causal = t("causal", key * t.choice("stretch", 1, 2) <= query + t.choice("offset", 0, 1, -1))
    keys = t("padding", (padding > -0.7) | (places == t.choice("kept", 0, 9)))[:, None, None, :]
    window = query - key < t.choice("window", 2, 1, 0)
    return {
        "compare": causal,
        "window": causal | window if t.choice("or", False, True) else causal & window,
        "padding": keys,
        "both": causal & keys,
    }[how]


def attend(t, q, k, v, padding, bias):
    keep = t("keep", visible(t, padding))
    how, fill = (
        t.spelling("masking", "fill", "where", "add", "bias"),
        t.choice("fill", t.spelling("lowest", -math.inf, -1e30), -5.0),
    )
    added = t(
        "added", torch.where(keep, t("bias", bias) if how == "bias" else t.choice("shown", 0.0, 0.5), fill).double()
    )
    if t.spelling("attention", "sdpa", "softmax") == "sdpa":
        return T.scaled_dot_product_attention(
            q, k, v, keep if how in ("fill", "where") else added, scale=t.number("scale", 0.3)
        )
    if t.spelling("scores", "matmul", "einsum") == "einsum":
        scores = torch.einsum(t.choice("equation", "bhqd,bhkd->bhqk", "bhqd,bhkd->bhkq", "bhqd,hbkd->bhqk"), q, k)
    else:
        scores = q @ k.transpose(t.choice("transposed", -2, 1), -1)
    scores = t("scaled", t("scores", scores) / t.number("scale", 2))
    if t.spelling("cap", False, True):
        scores = t("capped", (scores / t.number("cap", 3)).tanh()) * t.number("height", 3)
    if how == "fill":
        scores = scores.masked_fill(~keep, fill)
    else:
        scores = torch.where(keep, scores, fill) if how == "where" else scores + added
    scores = t("masked", scores) * t.number("late scale", 1)
    return t("weights", scores.softmax(t.dim("softmax dim"))) @ v


@pattern((N, N, N, N), (N, 2, N, N), (N, 2, N, N), (N, N), (1, N, N, N), rewrites="attention")
def attention(t, q, k, v, padding, bias):
    def repeat(name, x):
        how = t.choice(f"{name} order", t.spelling("repeat", "expand", "interleave"), "tile", "outer")
        if how == "interleave":
            return x.repeat_interleave(2, 1)
        return (
            x.repeat(1, 2, 1, 1)
            if how == "tile"
            else x.unsqueeze(2 if how == "expand" else 1).expand(N, 2, 2, N, N).reshape(N, N, N, N)
        )

    return attend(t, t("q", q), t("k", repeat("k", k)), t("v", repeat("v", v)), padding.detach(), bias)


def rotate(t, name, x, angles):
    is_interleaved = t.spelling("interleaved", False, True)
    if t.choice(f"{name} pairs", is_interleaved, not is_interleaved):
        first, second = x[..., 0::2], x[..., 1::2]
    else:
        first, second = x.chunk(2, -1)
    first, second = t(f"{name} first", first), t(f"{name} second", second)

    def join(*parts):
        return t(f"{name} joined", torch.stack(parts, -1).flatten(-2) if is_interleaved else torch.cat(parts, -1))

    if t.spelling("tables", "half", "full") == "half":
        cos, sin = t(f"{name} cos", angles.cos()), t(f"{name} sin", angles.sin())
        return join(
            first * cos - second * sin * t.number(f"{name} sign", 1), second * t(f"{name} cos again", cos) + first * sin
        )
    if t.choice(f"{name} doubling", is_interleaved, not is_interleaved):
        angles = angles.repeat_interleave(2, -1)
    else:
        angles = torch.cat([angles, t(f"{name} angles", angles)], -1)
    turned = join(second, -first) if t.choice(f"{name} backwards", False, True) else join(-second, first)
    return t(f"{name} unturned", x) * t(f"{name} cos", angles.cos()) + turned * t(f"{name} sin", angles.sin())


@pattern((N, N, N * N), (3 * N * N, N * N), (3 * N * N,), (N, 2), rewrites="rope attention qkv")
def qkv(t, x, w, b, angles):
    angles = angles.detach()
    how = t.spelling("qkv", "apart", "chunk", "unbind")
    if how == "apart":
        layers = list(zip("qkv", w.chunk(3), b.chunk(3), strict=True))
        q, k, v = [t(f"{name} rows", T.linear(t(f"{name} input", x), *layer)) for name, *layer in layers]
    elif how == "chunk":
        q, k, v = t("packed", T.linear(x, w, b)).chunk(3, -1)
    else:
        packed = t("packed", T.linear(x, w, b))
        q, k, v = (
            packed.view(N, N, N, 3, N).unbind(3)
            if t.choice("by head", False, True)
            else packed.view(N, N, 3, N, N).unbind(2)
        )
    q, k, v = t.choice("order", (q, k, v), (k, q, v), (q, v, k), (q, k, k))
    q, k, v = [t(name, part.reshape(N, N, N, N).transpose(1, 2)) for name, part in zip("qkv", (q, k, v), strict=True)]
    q, k = t("rotated q", rotate(t, "q", q, angles)), t("rotated k", rotate(t, "k", k, angles))
    return T.scaled_dot_product_attention(q, k, v, is_causal=True)


@pattern((N, N, N), (N, N), (N,), (N, N), (N,), rewrites="loss")
def loss(t, x, w, b, draws, class_weights):
    logits, target = product(t, "head", x, w, b), (draws.detach() * 100).long() % N
    if t.spelling("cap", False, True):
        logits = t("capped", torch.tanh(logits * t.number("scale", 0.5))) * t.number("height", 3)
    options = {
        "reduction": t.spelling("reduction", "mean", "sum", "none"),
        "ignore_index": t.spelling("ignored", -100, 1),
    }
    options["weight"] = t.spelling("weight", None, class_weights.detach().abs())
    how = t.spelling("rows", "flat", "shifted", "transposed")
    if how == "shifted":
        logits, target = t.choice("shift", logits[:, :-1], logits[..., :-1].mT), target[:, 1:]
    if how == "transposed":
        logits = logits.transpose(1, t.choice("classes", 2, 1, 0))
    else:
        logits, target = t("rows", logits.contiguous()).view(-1, N), target.flatten()
    if t.spelling("loss", "cross_entropy", "nll_loss") == "nll_loss":
        return T.nll_loss(t("log", t("logits", logits).log_softmax(t.choice("dim", 1, 0))), target, **options)
    return T.cross_entropy(t("logits", logits), target, label_smoothing=t.spelling("smoothing", 0.0, 0.1), **options)


@pattern((N, N, N, N), (N, N, 3, 3), (N, N, 1, 1), (N,), (N,), rewrites="batch_norm")
def conv_norm(t, x, w1, w2, weight, bias):
    def unit(name, x, w):
        y = t(f"{name} conv", T.conv2d(t(f"{name} input", x), t(f"{name} filters", w), padding="same"))
        mean, variance = t.buffers[name]
        return t(
            f"{name} norm",
            T.batch_norm(
                y, mean, variance, weight, bias, t.spelling("training", True, False), t.number("momentum", 0.1)
            ),
        )

    y = unit("second", t("activated", activate(t, unit("first", x, w1))), w2)
    if t.choice("reads statistics", False, True):
        t.extra.append(t.buffers["second"][0] * 2)
    y += t("residual", x)
    y = t("result", T.relu(y, inplace=True))
    return y.view(N, -1) if t.spelling("view", False, True) else y * T.max_pool2d(y, 3, 1, 1)


@pattern((N, N, N, N), (N, N, 3, 3), (N, N, 1, 1), (N,), (N,), rewrites="batch_norm")
def conv_norm_ends(t, x, w1, w2, weight, bias):
    """In a pool, or beside a shortcut that has a norm too."""

    def unit(name, w, weight, bias):
        y = t(f"{name} conv", T.conv2d(t(f"{name} input", x), w, padding="same"))
        return t(
            f"{name} norm", T.batch_norm(y, *t.buffers[name], weight, bias, t.choice(f"{name} trains", True, False))
        )

    if t.spelling("end", "shortcut", "pool") == "pool":
        y = t("activated", t.choice("activation", T.relu, T.silu)(unit("first", w1, weight, bias)))
        return T.max_pool2d(y, 3, t.choice("stride", 2, 1), 1, t.choice("dilation", 1, 2))
    total = t("sum", unit("first", w1, weight, bias) + unit("second", w2, bias, weight))
    return t.choice("activation", T.relu, T.silu)(total).flatten(1)


@pattern((N, N, N, N), (N, N, 3, 3), (N,), (N,), rewrites="conv group_norm")
def group_norm(t, x, w, weight, bias):
    y = t(
        "conv",
        T.conv_transpose2d(t("input", x), w, padding=1)
        if t.spelling("transposed", False, True)
        else T.conv2d(t("input", x), w, bias, 1, 1),
    )
    return t("result", activate(t, t("norm", T.group_norm(y, 2, t("weight", weight), bias)))).flatten(1)


def attention_branch(t, name, x, w, b):
    """Two heads. `w` and `b` hold four layers."""
    if t.spelling("qkv", "apart", "packed") == "apart":
        layers = list(zip("qkv", w.unbind(), b.unbind(), strict=False))
        q, k, v = [T.linear(t(f"{name} {role} input", x), *layer) for role, *layer in layers]
    else:
        q, k, v = t(f"{name} packed", T.linear(x, w[:3].flatten(0, 1), b[:3].flatten())).chunk(3, -1)
    rows = t.choice(f"{name} rows", (N, N), (2, 2 * N), (1, N * N))
    q, k, v = [part.reshape(*rows, 2, 2).transpose(1, 2) for part in (q, k, v)]
    mixed = t(f"{name} mixed", T.scaled_dot_product_attention(q, k, v, is_causal=True))
    merged = t(
        f"{name} merged", (mixed if t.choice("by head", False, True) else mixed.transpose(1, 2)).reshape(N, N, N)
    )
    y = t(f"{name} out", T.linear(merged, w[3], b[3]))
    return t(f"{name} branch", y.relu() if t.choice(f"{name} activated", False, True) else y)


def mlp_branch(t, name, x, w, b):
    hidden = T.gelu(T.linear(x, w[0], b[0]))
    if t.spelling("gated", False, True):
        hidden = hidden * T.linear(t(f"{name} up input", x), w[1], b[1])
    return t(f"{name} branch", T.linear(t(f"{name} hidden", hidden), w[2], b[2]))


def normalize(t, name, x, w, b):
    rank = t.choice(f"{name} rank", 1, 2)
    w, b = [each.expand(N, N) if rank == 2 else each for each in (w, b)]
    if t.spelling(f"{name} norm", "layer_norm", "rms_norm") == "rms_norm":
        return t(f"{name} normed", T.rms_norm(x, (N,) * rank, w, t.number(f"{name} eps", 0.1)))
    return t(f"{name} normed", T.layer_norm(x, (N,) * rank, w, b, t.number(f"{name} eps", 0.2)))


_BLOCK = ((N, N, N), (N, N, N), (4, N, N), (4, N), (3, N, N), (3, N), (2, N), (2, N))


@pattern(*_BLOCK, rewrites="pre_norm")
def pre_norm(t, x, update, w_attention, b_attention, w_mlp, b_mlp, w, b):
    first = t("first sum", x + update) if t.spelling("update", False, True) else x
    normed = normalize(t, "first", first, w[0], b[0])
    branch = attention_branch(t, "attention", t.choice("attended", normed, first), w_attention, b_attention)
    second = t("second sum", t("stream", t.choice("residual", first, normed, update)) + branch)
    fed = t.choice("fed", normalize(t, "second", second, w[1], b[1]), normed, second)
    return mlp_branch(t, "mlp", fed, w_mlp, b_mlp), second


@pattern(*_BLOCK, rewrites="post_norm")
def post_norm(t, x, other, w_attention, b_attention, w_mlp, b_mlp, w, b):
    branch = attention_branch(t, "attention", t("attended", x), w_attention, b_attention)
    y = normalize(t, "first", t("first sum", branch + t("stream", t.choice("residual", x, other))), w[0], b[0])
    total = t("second sum", t.choice("second residual", y, x) + mlp_branch(t, "mlp", t("fed", y), w_mlp, b_mlp))
    return normalize(t, "second", total, w[1], b[1])
