"""Reductions over groups of rows that are laid end to end. N is the rows, C their width, B questions, R table rows."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def pool_max(x_NC: Tensor, group_N: Tensor, groups: int) -> Tensor:
    """The maximum over each group's members."""
    index_NC = group_N[:, None].expand_as(x_NC)
    return x_NC.new_full((groups, x_NC.shape[1]), -1e30).scatter_reduce(0, index_NC, x_NC, "amax")


def pool_sum(x_NC: Tensor, group_N: Tensor, groups: int) -> Tensor:
    return x_NC.new_zeros(groups, *x_NC.shape[1:]).index_add(0, group_N, x_NC)


def pool_logsumexp(x_NC: Tensor, group_N: Tensor, groups: int) -> Tensor:
    peak = pool_max(x_NC.detach(), group_N, groups)
    return peak + pool_sum((x_NC - pick(peak, group_N)).exp(), group_N, groups).log()


def pick(x_NC: Tensor, index: Tensor) -> Tensor:
    """x[index], but with a backward pass that is fast and deterministic on a CPU."""
    return x_NC.index_select(0, index.flatten()).unflatten(0, index.shape)


def count_log_prob(counted_R: Tensor, question_R: Tensor, count_B: Tensor) -> Tensor:
    """The log-probability that `count` rows are selected. Their Bernoulli sum is approximated by a logistic."""
    B = len(count_B)
    mean_B = pool_sum(counted_R, question_R, B)
    variance_B = pool_sum(counted_R * (1 - counted_R), question_R, B) + 0.01
    scale_B = (3 * variance_B).sqrt() / math.pi
    above_B = (count_B + 0.5 - mean_B) / scale_B
    below_B = (count_B - 0.5 - mean_B) / scale_B
    return F.logsigmoid(above_B) + F.logsigmoid(-below_B) + torch.log(-torch.expm1(-1 / scale_B))
