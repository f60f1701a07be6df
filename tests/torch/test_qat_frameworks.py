"""Prepared modules in the training loops of Lightning and Hugging Face."""

import lightning
import numpy as np
import pytest
import torch
import transformers
from modules import IMAGES, LABELS, Uneven, file_scores, scores
from support import needs_runtime, sqnr
from torch.utils.data import DataLoader, TensorDataset

from bittrue.torch import convert, prepare_qat


@pytest.mark.parametrize("whole", [True, False], ids=["the task", "a module within it"])
@needs_runtime(23)
def test_lightning_trains_saves_and_resumes(whole, tmp_path):
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Uneven()

        def forward(self, image):
            return self.net(image)

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])  # past `forward`

        def validation_step(self, batch):
            self.log("hits", (self(batch[0]).argmax(1) == batch[1]).float().mean())

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    def prepared_task(example):
        task, options = Task(), {"weights": "int4", "activations": "int4", "activation_range": "lsq"}
        if whole:
            return prepare_qat(task, example, **options)
        task.net = prepare_qat(task.net, example, **options)
        return task

    prepared, loader = prepared_task(IMAGES[:64]), DataLoader(TensorDataset(IMAGES, LABELS), 32)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, default_root_dir=tmp_path, logger=False)
    trainer.fit(prepared, loader, loader)
    assert trainer.callback_metrics["hits"] > 0.7
    assert all(quantizer.stretch != 0 for quantizer in (prepared if whole else prepared.net).quantizers.children())
    assert sqnr(scores(prepared), file_scores(convert(prepared))) > 35
    resumed = prepared_task(IMAGES[64:96])
    trainer.validate(resumed, loader, ckpt_path=trainer.checkpoint_callback.best_model_path)
    assert np.array_equal(scores(resumed), scores(prepared))


@needs_runtime(23)
def test_hugging_faces_trainer_trains_with_labels_and_resumes(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=20, **sizes))
    tokens = torch.randint(20, (128, 6))
    batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": (tokens[:, 0] > 9).long()}
    rows = [{name: column[at] for name, column in batch.items()} for at in range(len(tokens))]
    settings = transformers.TrainingArguments(
        tmp_path, learning_rate=0.01, max_steps=40, save_steps=30, gradient_checkpointing=True, use_cpu=True
    )
    prepared, resumed = (prepare_qat(model, batch, weights="int4", distill=1e-9) for _ in range(2))
    transformers.Trainer(prepared, settings, train_dataset=rows).train()
    assert prepared.eval()(**batch).loss < model.eval()(**batch).loss / 2
    transformers.Trainer(resumed, settings, train_dataset=rows).train(resume_from_checkpoint=tmp_path / "checkpoint-30")
    torch.testing.assert_close(resumed.eval()(**batch).logits, prepared(**batch).logits)
    outputs = resumed.train()(**batch)
    own_loss = torch.nn.functional.cross_entropy(outputs.logits, batch["labels"])
    assert outputs.loss == own_loss + resumed.distillation_loss() > own_loss
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    assert convert(prepared, inputs).summary.outputs["logits"].sqnr_db > 35
