"""Small PyTorch modules, written as people write them, and a training loop."""

import copy

import torch
from support import normal
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import bittrue

IMAGES = torch.tensor(normal(256, 3, 8, 8) + normal(256, 3, 1, 1))
LABELS = IMAGES.mean((2, 3)).argmax(1)


def unit(inputs, outputs, kernel, groups=1, activation=nn.ReLU6):
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation(inplace=True))


class Residual(nn.Module):
    """As torchvision has it: one ReLU module for both places, and operators that work in place."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Conv2d(8, 8, 1, bias=False)
        self.norm, self.relu = nn.BatchNorm2d(8), nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.norm(self.second(self.relu(self.first(x))))
        y += x
        return self.relu(y)


class Classifier(nn.Module):
    classes = ("red", "green", "blue")

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.block, self.last = unit(3, 8, 3), Residual(), nn.Conv2d(8, 8, 1)
        self.auxiliary, self.head = nn.Linear(8, 3), nn.Linear(8, 3)
        self.checkpointing, self.noisy = None, False

    def forward(self, image):
        if self.checkpointing == "modules":
            x = checkpoint_sequential(self.stem, 2, image, use_reentrant=False)
            x = self.finish(checkpoint(self.block, x, use_reentrant=True))
        else:
            x = self.block(self.stem(image))
            early = self.auxiliary(functional.relu(x).mean((2, 3))) if self.training and self.noisy else None
            x = checkpoint(self.finish, x, use_reentrant=False) if self.checkpointing else self.finish(x)
        scores = self.head(functional.dropout(x, 0.5 * self.noisy, self.training))
        return (scores, early) if self.training and self.noisy else scores

    def finish(self, x):
        y = self.last(x)
        y.relu_()
        return functional.relu(x + y).mean((2, 3))

    def name_of(self, image):
        return self.classes[self(image[None]).argmax()]


class Uneven(nn.Sequential):
    """Its channels differ so much that equalization pays."""

    def __init__(self, activation=nn.ReLU6, seed=0):
        torch.manual_seed(seed)
        layers = [unit(3, 8, 3, 1, activation), unit(8, 8, 3, 8, activation), unit(8, 8, 1, 1, nn.ReLU)]
        super().__init__(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 3))
        with torch.no_grad():
            for first, second in ((self[0], self[1]), (self[1], self[2])):
                gains = torch.logspace(-1.7, 0, 8)[torch.randperm(8)]
                first[1].weight *= gains
                second[0].weight /= gains.reshape(-1, *[1] * (3 if second[0].groups > 1 else 2))
            for norm in (self[at][1] for at in range(3)):
                norm.momentum = 1
            self(IMAGES)
            for norm in (self[at][1] for at in range(3)):
                norm.momentum = 0.1


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm = nn.LSTM(24, 6, batch_first=True, bidirectional=True)
        self.gru, self.head = nn.GRU(12, 8, 2, batch_first=True), nn.Linear(8, 3)

    def forward(self, image):
        return self.head(self.gru(self.lstm(image.transpose(1, 2).flatten(2))[0])[0][:, -1])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.patches, self.places = nn.Conv2d(3, 16, 4, 4), nn.Parameter(torch.randn(4, 16))
        self.layer = nn.TransformerEncoderLayer(16, 2, 16, 0, batch_first=True, norm_first=True)
        self.classes = nn.Parameter(torch.randn(16, 3) / 4)

    def forward(self, image):
        return self.layer(self.patches(image).flatten(2).transpose(1, 2) + self.places).mean(1) @ self.classes


def fit(model, steps=20, optimizer=None, start=0):
    groups = model.parameter_groups() if hasattr(model, "parameter_groups") else model.parameters()
    optimizer = optimizer or torch.optim.Adam(groups, 0.01)
    model.train()
    for step in range(start, start + steps):
        torch.manual_seed(step)
        rows = torch.randint(len(IMAGES), (32,))
        optimizer.zero_grad()
        functional.cross_entropy(model(IMAGES[rows]), LABELS[rows]).backward()
        optimizer.step()
    return model


def scores(model, images=IMAGES):
    with torch.no_grad():
        return copy.deepcopy(model).eval()(images).numpy()


def file_scores(result, images=IMAGES):
    found = bittrue.run(result, images)["output"]
    if found.dtype.kind == "f":
        return found
    row = next(row for row in result.formats() if row["name"] == "output")
    return (found.astype(float) - row["zero_point"]) * row["scale"]
