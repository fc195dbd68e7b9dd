"""Platt scaling of concept confidences, which are overconfident on held-out images."""

import numpy as np

from refinecap.formats import Array

_NEWTON_STEPS = 12
_L2_WEIGHT = 10.0  # regularizes toward the identity; dominates when there are few images
_MIN_SLOPE = 0.05  # a positive slope preserves the ranking of concepts


def fit_calibration(log_odds: Array, labels: Array) -> tuple[float, float]:
    """Return the slope and intercept of an L2-regularized logistic regression on `log_odds`."""
    inputs = np.stack([log_odds.ravel(), np.ones(log_odds.size)])
    targets, identity = labels.ravel(), np.array([1.0, 0.0])
    coefficients = np.zeros(2)  # curvature is maximal at 0, so Newton's method does not overshoot
    for _ in range(_NEWTON_STEPS):
        probabilities = (1 + np.tanh(coefficients @ inputs / 2)) / 2
        gradient = inputs @ (probabilities - targets) + _L2_WEIGHT * (coefficients - identity)
        hessian = (inputs * probabilities * (1 - probabilities)) @ inputs.T + _L2_WEIGHT * np.eye(2)
        coefficients -= np.linalg.solve(hessian, gradient)
    slope, intercept = map(float, coefficients)
    return round(max(slope, _MIN_SLOPE), 4), round(intercept, 4)
