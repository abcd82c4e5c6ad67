"""Lists the stock code, in the installed libraries, that patch has a rule for but does not know.

Read it against the rule's forward, mend that if need be, and then pass --accept.
"""

import argparse
import importlib
import importlib.util
import inspect
import json
import sys

from fastops.patching import catalog
from fastops.patching.diffusers_attention import PROCESSOR
from fastops.patching.proof import KNOWN_CODE, Proof
from fastops.patching.stock import Stock


def _classes(names):
    """Those that the installed libraries have."""
    for name in names:
        home, _, cls = name.rpartition(".")
        if importlib.util.find_spec(home.split(".")[0]) and (
            found := getattr(importlib.import_module(home), cls, None)
        ):
            yield name, found


def installed_code():
    """The name, proof and function of each."""
    decorators = {name: rule.decorators for name, rule in catalog.BUILT_IN.items()}
    if importlib.util.find_spec("transformers"):
        from transformers.models.bert.modeling_bert import BertOutput
        from transformers.models.gemma3.modeling_gemma3 import Gemma3TextScaledWordEmbedding
        from transformers.models.t5.modeling_t5 import T5DenseActDense, T5DenseGatedActDense

        from fastops.patching.huggingface import RULES, adapters, carriers, internals, rule_for

        for cls in (Gemma3TextScaledWordEmbedding, T5DenseActDense, T5DenseGatedActDense, BertOutput):
            stock = Stock(cls, ())
            yield rule_for(cls).known_as, stock.proof, stock.core
        decorators |= {name: rule.decorators for name, rule in RULES.items()} | {adapters.MODULES_TO_SAVE: ()}
        decorators |= dict.fromkeys(carriers.KNOWN_BY_FINGERPRINT, internals.DECORATORS)
    if importlib.util.find_spec("trl"):
        from fastops.patching.huggingface import trl_head

        for home, name in trl_head.HOOKS:
            function = getattr(importlib.import_module(home), name)
            function = getattr(function, "stock", function)
            yield from [(key, proof, function.forward) for key, proof in trl_head.proofs_of(function).items()]
    for name, cls in _classes([PROCESSOR]):
        yield name, Proof(cls.__call__), cls.__call__
    for name, cls in _classes(sorted(decorators)):
        stock = Stock(cls, decorators[name])
        yield name, stock.proof, stock.core


def unknown_code():
    return [(name, proof, function) for name, proof, function in installed_code() if not proof.is_known_as(name)]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.known_code", description=__doc__)
    parser.add_argument("--accept", action="store_true", help=f"add it to {KNOWN_CODE.name}")
    arguments, known, unknown = parser.parse_args(), json.loads(KNOWN_CODE.read_text()), unknown_code()
    for name, proof, function in unknown:
        version = sys.modules[name.split(".")[0]].__version__.split("+")[0]
        print(f"{name} in {version}, at {inspect.getfile(function)}:{function.__code__.co_firstlineno}")
        known.setdefault(name, {})[proof.fingerprint] = version
    if arguments.accept:
        rows = [f"  {json.dumps(name)}: {json.dumps(versions)}" for name, versions in sorted(known.items())]
        KNOWN_CODE.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    return bool(unknown) and not arguments.accept


if __name__ == "__main__":
    sys.exit(main())
