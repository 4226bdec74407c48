"""A logistic model with made-up weights. It stands for a large environment."""

import math

BIAS = -1.0
WEIGHTS = {"months": -0.05, "complaints": 0.8}


def predict(row: dict[str, str]) -> float:
    logit = BIAS + sum(weight * float(row[name]) for name, weight in WEIGHTS.items())
    return 1 / (1 + math.exp(-logit))
