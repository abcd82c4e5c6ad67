"""Fine-tunes a Hugging Face language model on a text with Trainer. One line, `fastops.patch(model)`, is ours."""

import argparse
import os
import sys
from pathlib import Path

import torch

import fastops

try:
    import peft
    import transformers
except ImportError as error:
    sys.exit(f'finetune_hf: {error.name} is missing. In the checkout, run: pip install -e ".[finetune]"')

if __package__:
    from .gpt_lm import chosen_text
else:
    from gpt_lm import chosen_text

GPU_RUN = {"steps": 200, "batch": 8, "length": 1024}
CPU_RUN = {"steps": 10, "batch": 1, "length": 64}
MOST_HELD_OUT_BATCHES = 8


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--data", type=Path, metavar="FILE", help="a text; without one, Python's own help topics")
    parser.add_argument("--encoding", metavar="NAME", help="of FILE, such as utf-8; without one, it is detected")
    parser.add_argument("--out", type=Path, default=Path("build/finetuned"), help="a new or empty folder for the model")
    parser.add_argument("--steps", type=positive, metavar="N", help="updates of the weights")
    parser.add_argument("--batch", type=positive, metavar="N", help="sequences in a step")
    parser.add_argument("--length", type=positive, metavar="N", help="tokens in a sequence")
    parser.add_argument("--lora", type=positive, metavar="RANK", help="train adapters instead of all the weights")
    parser.add_argument("--stock", action="store_true", help="do not patch, for comparison")
    parser.set_defaults(**(GPU_RUN if torch.cuda.is_available() else CPU_RUN))
    arguments = parser.parse_args()
    arguments.model, arguments.out = os.path.expanduser(arguments.model), Path(os.path.expanduser(arguments.out))
    if arguments.length < 2:
        parser.error("--length must be at least 2, so that there is a token to predict")
    if arguments.out.exists() and (arguments.out.is_file() or any(arguments.out.iterdir())):
        sys.exit(f"finetune_hf: {arguments.out} is in use; remove it, or choose another --out")
    return arguments


def examples_from(tokens: list[int], length: int) -> list[dict[str, torch.Tensor]]:
    if len(tokens) < 2 * length:
        sys.exit(f"finetune_hf: the text has {len(tokens)} tokens, and --length {length} needs {2 * length}")
    return [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).unfold(0, length, length)]


def main() -> None:
    arguments = parse_arguments()
    text = chosen_text("finetune_hf", arguments)
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    except (OSError, ValueError) as error:
        sys.exit(f"finetune_hf: cannot load {arguments.model}: {str(error).splitlines()[0]}")

    length = min(arguments.length, getattr(model.config, "max_position_embeddings", arguments.length))
    examples = examples_from(tokenizer(text, verbose=False).input_ids, length)
    held_out = min(max(len(examples) // 10, 1), MOST_HELD_OUT_BATCHES * arguments.batch)
    torch.manual_seed(0)
    if arguments.lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=arguments.lora, target_modules="all-linear"))
    if not arguments.stock:
        print(fastops.patch(model))

    has_bfloat16 = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
    settings = transformers.TrainingArguments(
        arguments.out,
        max_steps=arguments.steps,
        per_device_train_batch_size=arguments.batch,
        per_device_eval_batch_size=arguments.batch,
        learning_rate=5e-4 if arguments.lora else 5e-5,
        bf16=has_bfloat16,
        label_names=["labels"],
        save_strategy="no",
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    if settings.n_gpu > 1:
        sys.exit("finetune_hf: choose one GPU with CUDA_VISIBLE_DEVICES, or start one process for each with torchrun")
    trainer = transformers.Trainer(
        model, settings, train_dataset=examples[:-held_out], eval_dataset=examples[-held_out:]
    )
    before = trainer.evaluate()["eval_loss"]
    seconds = trainer.train().metrics["train_runtime"]
    print(f"held-out loss: {before:.3f} before, {trainer.evaluate()['eval_loss']:.3f} after {seconds:.1f} s")
    if trainer.is_world_process_zero():
        (model.merge_and_unload() if arguments.lora else model).save_pretrained(arguments.out)
        tokenizer.save_pretrained(arguments.out)
        print(f"saved in {arguments.out}; it loads without fastops")


if __name__ == "__main__":
    try:
        main()
    except fastops.BuildError as error:
        sys.exit(f"finetune_hf: {error}\nRun `fastops doctor`.")
    except KeyboardInterrupt:
        sys.exit(130)
