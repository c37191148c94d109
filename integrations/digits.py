"""What the scripts here share: scikit-learn's handwritten digits, a small network, and the command line."""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import unilog


def arguments(name):
    parser = argparse.ArgumentParser()
    parser.add_argument("--backends", default="mlflow,wandb,csv,console")
    parser.add_argument("--name", default=name)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--lr", type=float, default=3e-3)
    return parser.parse_args()


def datasets():
    """1,400 pictures of 8 by 8 pixels for training, and 397 for validation."""
    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.data))
    x, y = torch.tensor(digits.data / 16).float()[order], torch.tensor(digits.target)[order]
    return TensorDataset(x[:1400], y[:1400]), TensorDataset(x[1400:], y[1400:])


def loaders():
    train, val = datasets()
    return DataLoader(train, 32, shuffle=True), DataLoader(val, 128)


def network():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))


def accuracy(logits, y):
    return (logits.argmax(1) == y).float().mean()


def picture(x):
    """The first 16 of a batch, enlarged."""
    return unilog.Image(nn.functional.interpolate(x[:16].reshape(-1, 1, 8, 8), scale_factor=6))
