"""A ResNet-18 worker for classifier_app.py. It takes requests in batches. Start as many as you like."""

import os

import torch
from transformers import AutoModelForImageClassification

import tensorbus

model = AutoModelForImageClassification.from_pretrained(os.environ.get("MODEL", "microsoft/resnet-18"))
mean, deviation = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


@torch.inference_mode()
def answer(batch: list[tensorbus.Request]) -> None:
    images = (torch.stack([request.value for request in batch]) / 255 - mean) / deviation
    chances, labels = model(images.permute(0, 3, 1, 2)).logits.softmax(1).max(1)
    for request, chance, label in zip(batch, chances.tolist(), labels.tolist(), strict=True):
        found = {"label": model.config.id2label[label], "chance": chance}
        request.reply(found | {"worker": os.getpid(), "batch": len(batch)})


with tensorbus.connect().serve("classify", capacity=64, framework="torch") as server:
    while True:
        answer(server.recv_many(8, window=0.005))
