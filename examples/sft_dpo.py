"""Tunes a chat model with LoRA under TRL: first on the chosen answers, and then to prefer them to the rejected ones."""

import argparse
import glob
import os
import random
import sys
from pathlib import Path
from typing import Any

import torch

import fastops

try:
    import datasets
    import peft
    import transformers
    import trl
except ImportError as error:
    sys.exit(f'sft_dpo: {error.name} is missing. In the checkout, on Python 3.11+, run: pip install -e ".[finetune]"')

if __package__:
    from .finetune_hf import positive
else:
    from finetune_hf import positive

GPU_RUN = {"steps": 100, "batch": 32}
CPU_RUN = {"steps": 5, "batch": 4}
COLUMNS = ("prompt", "chosen", "rejected")
MOST_HELD_OUT_BATCHES = 4


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--data", type=Path, metavar="FILE", help=f"JSON lines in UTF-8 with {', '.join(COLUMNS)}")
    parser.add_argument("--out", type=Path, default=Path("build/aligned"), help="a new or empty folder for the model")
    parser.add_argument("--steps", type=positive, metavar="N", help="updates in each of the two stages")
    parser.add_argument("--batch", type=positive, metavar="N", help="prompts in a step")
    parser.add_argument("--rank", type=positive, default=16, help="of the adapters")
    parser.add_argument("--stock", action="store_true", help="do not patch, for comparison")
    parser.set_defaults(**(GPU_RUN if torch.cuda.is_available() else CPU_RUN))
    arguments = parser.parse_args()
    arguments.model, arguments.out = os.path.expanduser(arguments.model), Path(os.path.expanduser(arguments.out))
    if arguments.out.exists() and (arguments.out.is_file() or any(arguments.out.iterdir())):
        sys.exit(f"sft_dpo: {arguments.out} is in use; remove it, or choose another --out")
    return arguments


def sums() -> datasets.Dataset:
    """The built-in task: a right sum is to be preferred to one that is a little off."""
    generator, rows = random.Random(0), []
    for a, b in generator.sample([(a, b) for a in range(10, 70) for b in range(10, 70)], 3600):
        right, wrong = [f"{a} + {b} = {a + b + error}" for error in (0, generator.choice((-10, -1, 1, 10)))]
        turns = (("user", f"Add {a} and {b}."), ("assistant", right), ("assistant", wrong))
        messages = [[{"role": role, "content": text}] for role, text in turns]
        rows.append(dict(zip(COLUMNS, messages, strict=True)))
    return datasets.Dataset.from_list(rows)


def read_preferences(path: Path) -> datasets.Dataset:
    """Each column holds text or a list of messages, as TRL takes them."""
    try:
        pattern = glob.escape(os.path.expanduser(path))
        rows = datasets.Dataset.from_json(pattern, encoding="utf-8-sig").select_columns(list(COLUMNS))
    except (OSError, ValueError, StopIteration, datasets.exceptions.DatasetGenerationError) as error:
        sys.exit(
            f"sft_dpo: cannot train on {path}: {str(error.__cause__ or error).partition(chr(10))[0] or 'it is empty'}"
        )
    if gaps := [place for place, row in enumerate(rows, 1) if not all(row.values())]:
        sys.exit(f"sft_dpo: cannot train on {path}: record {gaps[0]} lacks one of {', '.join(COLUMNS)}")
    if len(rows) < 2:
        sys.exit(f"sft_dpo: cannot train on {path}: it needs two records, so that one can be held out")
    return rows


def run_stage(name: str, model: Any, tokenizer: Any, rows: Any, learning_rate: float, arguments: Any) -> Any:
    """Trains fresh adapters, and merges them. DPO's reference is then the same model with its adapters off."""
    settings = getattr(trl, f"{name}Config")(
        str(arguments.out),
        max_steps=arguments.steps,
        per_device_train_batch_size=arguments.batch,
        per_device_eval_batch_size=arguments.batch,
        learning_rate=learning_rate,
        bf16=torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0),
        gradient_checkpointing=False,
        save_strategy="no",
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    if settings.n_gpu > 1:
        sys.exit("sft_dpo: choose one GPU with CUDA_VISIBLE_DEVICES, or start one process for each with torchrun")
    trainer = getattr(trl, f"{name}Trainer")(
        model,
        args=settings,
        train_dataset=rows["train"],
        eval_dataset=rows["test"],
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=arguments.rank, target_modules="all-linear"),
    )
    before = trainer.evaluate()["eval_loss"]
    seconds = trainer.train().metrics["train_runtime"]
    print(f"{name}, held-out loss: {before:.3f} before, {trainer.evaluate()['eval_loss']:.3f} after {seconds:.1f} s")
    return trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False).merge_and_unload()


def main() -> None:
    arguments = parse_arguments()
    rows = read_preferences(arguments.data) if arguments.data else sums()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    except (OSError, ValueError) as error:
        sys.exit(f"sft_dpo: cannot load {arguments.model}: {str(error).splitlines()[0]}")
    if isinstance(rows[0]["prompt"], list) and not tokenizer.chat_template:
        sys.exit(f"sft_dpo: {arguments.model} has no chat template; give it --data that holds plain text")
    if not arguments.stock:
        print(fastops.patch(model))

    held_out = min(max(len(rows) // 10, 1), MOST_HELD_OUT_BATCHES * arguments.batch)
    preferences = rows.train_test_split(held_out, seed=0)
    answers = preferences.remove_columns("rejected").rename_column("chosen", "completion")
    torch.manual_seed(0)
    model = run_stage("SFT", model, tokenizer, answers, 1e-3, arguments)
    model = run_stage("DPO", model, tokenizer, preferences, 1e-4, arguments)
    model.save_pretrained(arguments.out)
    tokenizer.save_pretrained(arguments.out)
    print(f"saved in {arguments.out}; it loads without fastops")


if __name__ == "__main__":
    try:
        main()
    except fastops.BuildError as error:
        sys.exit(f"sft_dpo: {error}\nRun `fastops doctor`.")
    except KeyboardInterrupt:
        sys.exit(130)
