"""Models that are no language models, each with its data and its loss."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from sklearn import datasets
from torch import Tensor, nn
from torch.nn import functional


class SmallJob(NamedTuple):
    model: Callable[[], nn.Module]
    examples: Callable[[], tuple[Tensor, Tensor]]  # inputs and targets, the same for every seed
    loss: Callable[[Tensor, Tensor], Tensor]
    steps: int
    batch_size: int


def _mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Module:
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def _normal(*shape: int, seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@functools.cache
def _one_large_feature() -> tuple[Tensor, Tensor]:
    """A smooth function of 64 features, of which one is then given in a unit 300 times as small."""
    inputs = _normal(8192, 64, seed=0)
    targets = torch.tanh(inputs @ _normal(64, 8, seed=1) / 8) @ _normal(8, 1, seed=2)
    inputs[:, 0] *= 300
    return inputs, targets / targets.std()


@functools.cache
def _tumours() -> tuple[Tensor, Tensor]:
    """Wisconsin's 30 measurements and their roots, whose means run from 0.004 to 880."""
    inputs, labels = map(torch.tensor, datasets.load_breast_cancer(return_X_y=True))
    return torch.cat([inputs, inputs.sqrt()], 1).float(), labels


@functools.cache
def _ratings() -> tuple[Tensor, Tensor]:
    """Ratings of rank 8 with a little noise. A few of the 1,000 users and 600 items have most of them."""
    generator = torch.Generator().manual_seed(0)
    popularity = (1 / (torch.arange(count) + 20.0) for count in (1000, 600))
    users, items = (torch.multinomial(shares, 100_000, True, generator=generator) for shares in popularity)
    ratings = (_normal(1000, 8, seed=1)[users] * _normal(600, 8, seed=2)[items]).sum(1) / 8**0.5
    return torch.stack([users, items], 1), ratings + 0.1 * _normal(len(ratings), seed=3)


class _Factorisation(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(1000, 32), nn.Embedding(600, 32)
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, pairs: Tensor) -> Tensor:
        return (self.users(pairs[:, 0]) * self.items(pairs[:, 1])).sum(1)


@functools.cache
def _digits() -> tuple[Tensor, Tensor]:
    """Each digit at nine places on a canvas of 12 x 12, with enough noise that the loss stays above zero."""
    digits = datasets.load_digits()
    images = torch.tensor(digits.images).float()[:, None] / 16
    placed = torch.cat([functional.pad(images, (x, 4 - x, y, 4 - y)) for x in (1, 2, 3) for y in (1, 2, 3)])
    return placed + 0.25 * _normal(*placed.shape, seed=0), torch.tensor(digits.target).repeat(9)


def _cnn() -> nn.Module:
    shapes = ((1, 32, 3, 2), (32, 32, 3, 1), (32, 64, 3, 2))
    blocks = [(nn.Conv2d(*shape, padding=1, bias=False), nn.BatchNorm2d(shape[1]), nn.ReLU()) for shape in shapes]
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Flatten(), _mlp(576, 64, 10))


class _VisionTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches, self.positions = nn.Linear(16, 48), nn.Parameter(0.02 * torch.randn(1, 9, 48))
        layers = (nn.TransformerEncoderLayer(48, 2, 96, 0.0, batch_first=True, norm_first=True) for _ in range(2))
        self.layers, self.classifier = nn.Sequential(*layers, nn.LayerNorm(48)), nn.Linear(48, 10)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(functional.unfold(images, 4, stride=4).mT) + self.positions
        return self.classifier(self.layers(tokens).mean(1))


@functools.cache
def _photo_patches() -> tuple[Tensor, Tensor]:
    """Patches of 8 x 8 pixels from scikit-learn's two photographs."""
    photos = torch.stack([torch.tensor(image) for image in datasets.load_sample_images().images]).float()
    patches = functional.unfold(photos.permute(0, 3, 1, 2), 8, stride=8).mT.flatten(0, 1)
    patches = (patches - patches.mean()) / patches.std()
    return patches, patches


SMALL_JOBS = {
    "tabular": SmallJob(lambda: _mlp(60, 128, 64, 2), _tumours, functional.cross_entropy, 800, 64),
    "recommender": SmallJob(_Factorisation, _ratings, functional.mse_loss, 1000, 512),
    "autoencoder": SmallJob(
        lambda: _mlp(192, 128, 32, 128, 192, activation=nn.GELU), _photo_patches, functional.mse_loss, 1000, 64
    ),
    "large-feature": SmallJob(lambda: _mlp(64, 128, 64, 1), _one_large_feature, functional.mse_loss, 1000, 128),
    "cnn": SmallJob(_cnn, _digits, functional.cross_entropy, 400, 32),
    "vit": SmallJob(_VisionTransformer, _digits, functional.cross_entropy, 600, 32),
}
