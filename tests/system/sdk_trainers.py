"""Runs in PyTorch's environment: each callback in its real trainer, to step 4 and resumed to 6."""

import sys
import time
from pathlib import Path

import lightning
import torch
import transformers

from flopledger_sdk import huggingface
from flopledger_sdk import lightning as for_lightning

FOLDER = Path(sys.argv[1])
SEQ_LEN, BATCH, ACCUMULATED = 16, 2, 2
SAMPLE_S, FORWARD_S, SAVE_S = 0.02, 0.05, 0.3


class Texts(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, at):
        time.sleep(SAMPLE_S)
        tokens = (torch.arange(SEQ_LEN) + at) % 64
        return {"input_ids": tokens, "labels": tokens}


def tiny_model():
    shape = {"n_layer": 2, "n_embd": 32, "n_head": 2, "vocab_size": 64}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**shape, bos_token_id=0, eos_token_id=0)
    )
    model.transformer.register_forward_hook(lambda *_: time.sleep(FORWARD_S))
    return model


def with_hugging_face(steps):
    class SlowToSave(transformers.Trainer):
        def save_model(self, *given, **named):
            time.sleep(SAVE_S)
            super().save_model(*given, **named)

    arguments = transformers.TrainingArguments(
        FOLDER / "hf",
        max_steps=steps,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATED,
        save_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        logging_steps=1,
        use_cpu=True,
        report_to=[],
    )
    trainer = SlowToSave(
        tiny_model(),
        arguments,
        train_dataset=Texts(64),
        eval_dataset=Texts(8),
        callbacks=[huggingface.FlopledgerCallback("hf")],
    )
    trainer.train(resume_from_checkpoint=steps > 4)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


class Module(lightning.LightningModule):
    def __init__(self, losses):
        super().__init__()
        self.model, self.losses = tiny_model(), losses

    def training_step(self, batch, at):
        loss = self.model(**batch).loss
        self.losses[self.global_step] = loss.item()
        return loss

    def validation_step(self, batch, at):
        self.model(**batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_save_checkpoint(self, checkpoint):
        time.sleep(SAVE_S)


def with_lightning(steps, losses):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(FOLDER / "pl", "at", every_n_train_steps=2)
    trainer = lightning.Trainer(
        max_steps=steps,
        accumulate_grad_batches=ACCUMULATED,
        callbacks=[for_lightning.FlopledgerCallback("lightning"), saver],
        logger=False,
    )
    # An epoch is two steps.
    loaders = [torch.utils.data.DataLoader(Texts(8), size) for size in (BATCH, 8)]
    saved = FOLDER / "pl" / "at.ckpt" if steps > 4 else None
    trainer.fit(Module(losses), *loaders, ckpt_path=saved)


with_hugging_face(4)
by_step = {}
for last in (4, 6):
    with_lightning(last, by_step)
print("\nlosses", {"hf": with_hugging_face(6), "lightning": list(by_step.values())})
