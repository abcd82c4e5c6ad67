"""What torch.compile calls."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import fx

from fastops.backend import catalog, regions
from fastops.backend.graph import Graph
from fastops.backend.outcome import history
from fastops.nn.fallback import FallbackWarning
from fastops.ops.core.cache_key import source_digest
from fastops.ops.core.checks import check_choice, complaint
from fastops.ops.core.recipes import checked_recipe
from fastops.ops.core.torch_internals import inductor


def _checked(mode: str | None, options: Mapping[str, Any]) -> tuple[set[str], dict[str, Any] | None]:
    """The rewrites to skip, and Inductor's configuration if it is to run."""
    config = {key.replace("-", "_"): setting for key, setting in options.items()}
    uses_inductor, skip = config.pop("inductor", True), config.pop("skip", ())
    if not isinstance(uses_inductor, bool):
        raise TypeError(complaint("backend", 'the option "inductor"', repr(uses_inductor), "True or False"))
    skip = {skip} if isinstance(skip, str) else set(skip)
    for name in skip:
        check_choice("backend", 'the option "skip"', name, [rewrite.name for rewrite in catalog.rewrites()])
    if unknown := config and config.keys() - (inductor().list_options() if uses_inductor else ()):
        accepted = '"inductor", "skip", "float8" or, unless "inductor" is False, an option of Inductor'
        raise ValueError(complaint("backend", "an option", repr(min(unknown)), accepted))
    return skip, {**inductor().list_mode_options(mode or "default"), **config} if uses_inductor else None


def _functions_in(module: fx.GraphModule) -> set[str]:
    """Those of fastops that it calls, by their full names."""
    targets: list[Any] = [node.target for each in regions.all_graphs(module) for node in each.graph.nodes]
    ours = [target for target in targets if (getattr(target, "__module__", None) or "").startswith("fastops.")]
    return {f"{target.__module__}.{target.__name__}" for target in ours}


def compile_graph(
    module: fx.GraphModule, inputs: list[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """The backend that `torch.compile(model, backend="fastops")` finds.

    Options:
        inductor: False runs what is left in eager mode, so that nothing is generated or compiled.
        skip: names of rewrites to switch off.
        float8: True, "tensorwise" or "rowwise" trains the large linear layers in FP8.

    Any other option, and `mode`, go to Inductor.
    """
    # These import sympy, which `import fastops` should not wait for.
    from fastops.backend import float8, passes, tail
    from fastops.backend.reading import modes, writes
    from fastops.backend.rewrites.loss import logits_and_loss

    options = dict(options or {})
    recipe = checked_recipe("backend", options.pop("float8", False), 'the option "float8"')
    skip, config = _checked(mode, options)
    skip.update(catalog.BLOCKS if recipe else ())
    rewrites = catalog.rewrites()
    work = passes.Passes(*([each for each in rewrites if (each.name in skip) == side] for side in (False, True)))
    written = {body: writes.written_inputs(body) for body in regions.all_graphs(module)[1:] if config is None}
    work.run(Graph(module, modes.present_state(), config is not None))
    if recipe:
        float8.apply(module, recipe, work.report)
    if config is None:
        regions.checkpoint_eagerly(module, written)
        compiled = module.forward
    else:
        join = tail.cut(module, logits_and_loss)
        # A graph that calls Python functions is cached only if they come with a version.
        key = "unsafe_marked_cacheable_functions"
        versions = dict.fromkeys(["fastops", *sorted(_functions_in(module))], source_digest())
        config[key] = {**getattr(inductor().config, key), **config.get(key, {}), **versions}
        compiled = join(inductor().compile(module, inputs, config))

    history.extend(work.report)
    for what, reason in dict.fromkeys((entry.what, entry.reason) for entry in work.missed):
        message = f"fastops: {what} stays PyTorch's, because {reason}. fastops.backend.report() says where"
        warnings.warn(message, FallbackWarning, stacklevel=1)
    return compiled
