"""Rules that give the owners of an operator's results from those of its operands.

An operator that has no rule is not trusted: see `Trace`.
"""

import math
import re
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradclock.methods.ownership import indexing
from gradclock.methods.ownership.calls import Call, Owned, Rule
from gradclock.methods.ownership.labels import (
    NOBODY,
    Owners,
    apart_from,
    joined,
    nobody,
    pooled,
    small,
)
from gradclock.torch_ext.private import named_arguments, writes_an_argument


def _pointwise(call: Call) -> Owned:
    return Owned([joined(*call.owners)] * len(call.results))


def _constant(call: Call) -> Owned:
    return Owned([nobody(0)])


def _named_axes(named: Any, rank: int) -> list[int] | range:
    axes = [named] if isinstance(named, int) else named
    return [axis % max(rank, 1) for axis in axes] if axes else range(rank)


def _axes(call: Call) -> list[int] | range:
    return _named_axes(call.get("dim"), call.owners[0].ndim)


def _reduction(call: Call) -> Owned:
    terms, axes = joined(*call.owners), _axes(call)
    owners = pooled(terms, axes)
    owners = owners if owners.ndim == len(call.shape) else owners.squeeze(tuple(axes))
    return Owned([owners] * len(call.results), terms)


def _of_everything(call: Call) -> Owned:
    terms = joined(*call.owners)
    return Owned([apart_from(terms).squeeze()] * len(call.results), terms)


def _along_axes(call: Call) -> Owned:
    return Owned([pooled(joined(*call.owners), _axes(call))] * len(call.results))


def _last_axes(count: int, call: Call) -> Owned:
    """Each place in the axes before them is worked out by itself."""
    leading = joined(*(_leading(owners, count) for owners in call.owners))
    return Owned([_as_rank(leading, result.dim()) for result in call.results])


def _leading(owners: Owners, count: int) -> Owners:
    axes = range(max(owners.ndim - count, 0), owners.ndim)
    return pooled(owners, axes).squeeze(tuple(axes))


def _as_rank(leading: Owners, rank: int) -> Owners:
    return leading.reshape(leading.shape + (1,) * (rank - leading.ndim))


def _first_axis(call: Call) -> Owned:
    """The operands with one axis are weights."""
    rows = joined(
        *((apart_from(o, 0) if o.ndim > 1 else apart_from(o)).ravel() for o in call.owners)
    )
    return Owned([_as_rank(rows, result.dim()) for result in call.results if result.dim()])


def _product(call: Call) -> Owned:
    *added, left, right = call.owners
    rows, columns = pooled(left, [-1]), pooled(right, [-min(right.ndim, 2)])
    owners = joined(rows, columns)
    owners = joined(owners if right.ndim > 1 else owners[..., 0], *added)
    inner = small(left).shape[-1], small(right).shape[max(right.ndim - 2, 0)]
    if min(inner) == 1 or added:
        return Owned([owners])
    terms = joined(
        apart_from(left, left.ndim - 1).ravel(), apart_from(right, max(right.ndim - 2, 0)).ravel()
    )
    return Owned([owners], terms)


def _outer(call: Call) -> Owners:
    return joined(call["self"], call["vec1"][:, None], call["vec2"])


def _distances(call: Call) -> Owners:
    return joined(pooled(call["x1"], [-1]), pooled(call["x2"], [-1]).swapaxes(-1, -2))


def _bilinear(call: Call) -> Owners:
    spread = (np.expand_dims(call[f"i{n}"], call[f"expand{n}"]) for n in (1, 2, 3))
    return pooled(joined(*spread), call["sumdim"]).squeeze(tuple(call["sumdim"]))


def _by_group(owners: Owners, groups: int, channels: int) -> Owners:
    """(rows, channels) of a result whose channels each see one group of an image's."""
    owners = apart_from(owners, 0, 1)
    owners = owners.reshape(len(owners), -1)
    if owners.shape[1] == 1:
        return owners
    each = pooled(owners.reshape(len(owners), groups, -1), [2])[..., 0]
    return np.broadcast_to(each, (len(each), groups)).repeat(channels // groups, 1)


def _convolution(call: Call) -> Owners:
    groups, channels, weight = call["groups"], call.shape[1], call["weight"]
    filters = apart_from(weight, 0).ravel()
    if call["transposed"]:
        filters = _by_group(filters[None], groups, channels)
    owners = joined(_by_group(call["input"], groups, channels), filters, *call.owners[2:])
    return _as_rank(owners, len(call.shape))


def _group_norm(call: Call) -> Owned:
    owners = joined(_by_group(call["input"], call["group"], call["C"]), *call.owners[1:])
    return Owned([_as_rank(owners, len(call.shape)), *[pooled(owners, [1])] * 2])


def _layer_norm(call: Call) -> Owned:
    return _last_axes(len(call["normalized_shape"]), call)


def _batch_norm(call: Call, training: bool = False) -> Owned:
    source, *by_channel = call.owners
    source = apart_from(source, 1) if call.get("training", training) else source
    owners = joined(source, *(_as_rank(owners, source.ndim - 1) for owners in by_channel))
    return Owned([owners, *[apart_from(owners, 1).ravel()] * 2])


def _attention(call: Call) -> Owners:
    queries, keys, values, *masks = call.owners
    seen = (pooled(owners, [-2, -1]) for owners in (keys, values))
    return joined(*(pooled(owners, [-1]) for owners in (queries, *masks)), *seen)


def _recurrent(call: Call) -> Owned:
    """A whole layer in one kernel: its steps, and its last states."""
    is_cudnn = "hx" in call
    axis = 0 if is_cudnn and call["batch_first"] else 1
    if call["batch_sizes"]:
        raise ValueError("packed steps")
    states = [call[name] for name in ("hx", "cx", "hx_", "cx_") if call.get(name) is not None]
    rows = joined(
        apart_from(call["input"], axis).ravel(),
        *(apart_from(state, state.ndim - 2).ravel() for state in states),
    )
    return Owned([_as_rank(rows, 3 - axis), *[rows[:, None]] * len(states)])


def _spread(owners: Owners, lengths: dict[int, int]) -> Owners:
    """Small, but for these axes."""
    owners = small(owners)
    return np.broadcast_to(owners, [lengths.get(axis, n) for axis, n in enumerate(owners.shape)])


def _cat(call: Call, stacks: bool = False) -> Owners:
    axis = call["dim"] % len(call.shape)
    pieces = [np.expand_dims(o, axis) if stacks else o for o in call["tensors"] if o.size]
    if not pieces:
        return nobody(0)
    common = dict(enumerate(np.max([small(piece).shape for piece in pieces], 0)))
    return np.concatenate([_spread(p, common | {axis: p.shape[axis]}) for p in pieces], axis)


def _roll(call: Call) -> Owners:
    if call["dims"]:
        return np.roll(small(call["self"]), call["shifts"], call["dims"])
    return np.roll(call["self"], call["shifts"])


def _repeat(call: Call) -> Owners:
    owners = small(call["self"])[(None,) * (len(call.shape) - call["self"].ndim)]
    return np.tile(
        owners, [k if n > 1 else 1 for k, n in zip(call["repeats"], owners.shape, strict=True)]
    )


def _pad(call: Call) -> Owners:
    owners = small(call["self"])
    for i, (before, after) in enumerate(zip(call["pad"][::2], call["pad"][1::2], strict=True)):
        if (length := owners.shape[axis := -1 - i]) > 1:
            places = np.arange(-before, length + after)
            filled = np.concatenate([owners, np.full_like(owners.take([0], axis), NOBODY)], axis)
            owners = filled.take(np.where((places < 0) | (places >= length), length, places), axis)
    return owners


def _search(call: Call) -> Owners:
    table = call["boundaries" if "boundaries" in call else "sorted_sequence"]
    return joined(call["self"], pooled(table, [-1]))


def _loss(terms: Owners, call: Call) -> Owned:
    return Owned([apart_from(terms).squeeze()], terms) if call["reduction"] else Owned([terms])


def _class_loss(call: Call) -> Owned:
    scores, target, *weights = call.owners
    axis = min(scores.ndim - 1, 1)
    by_class = (apart_from(weight).squeeze() for weight in weights)
    return _loss(joined(pooled(scores, [axis]).squeeze(axis), target, *by_class), call)


def _each(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_RULES: dict[str, Rule] = {
    **indexing.RULES,
    **_each(
        _pointwise,
        "_to_copy _pin_memory _prelu_kernel _standard_gamma bernoulli binomial cauchy complex "
        "exponential fill floor_divide geometric hardswish hardswish_backward hardtanh_backward "
        "elu_backward leaky_relu_backward softplus_backward mish_backward log_normal "
        "log_sigmoid_forward native_dropout normal poisson polar random tril triu "
        "uniform",
    ),
    **_each(
        _constant,
        "_new_zeros_with_same_feature_meta empty_like new_empty new_empty_strided new_full "
        "new_ones new_zeros rand_like randint_like randn_like zero zeros_like "
        "full_like ones_like",
    ),
    **_each(
        _reduction,
        "_is_all_true _is_any_true all amax amin aminmax any argmax argmin count_nonzero dist dot "
        "kthvalue linalg_vector_norm logsumexp max mean median min mode nanmedian nansum norm prod "
        "std std_mean sum var var_mean vdot",
    ),
    **_each(_of_everything, "histc trace"),
    **_each(
        _along_axes,
        "_fft_c2c _fft_c2r _fft_r2c _log_softmax _log_softmax_backward_data _logcumsumexp "
        "_safe_softmax _softmax _softmax_backward_data cummax cummin cumprod cumsum glu "
        "linalg_cross",
    ),
    **_each(partial(_last_axes, 1), "_sample_dirichlet multinomial"),
    **_each(
        partial(_last_axes, 2),
        "_linalg_det _linalg_eigh _linalg_slogdet _linalg_svd linalg_cholesky_ex linalg_inv_ex "
        "linalg_matrix_exp linalg_qr linalg_solve_triangular",
    ),
    **_each(partial(_last_axes, 3), "im2col pixel_shuffle pixel_unshuffle"),
    **_each(
        _first_axis,
        "_thnn_fused_gru_cell _thnn_fused_lstm_cell affine_grid_generator channel_shuffle col2im "
        "cudnn_grid_sampler grid_sampler_2d grid_sampler_3d",
    ),
    **_each(_product, "_addmm_activation addmm addmv baddbmm bmm mm mv"),
    **_each(_distances, "_cdist_forward _euclidean_dist"),
    **_each(_convolution, "_convolution convolution"),
    **_each(_layer_norm, "_fused_rms_norm native_layer_norm"),
    **_each(
        _batch_norm,
        "_batch_norm_no_update _native_batch_norm_legit _native_batch_norm_legit_no_training "
        "cudnn_batch_norm miopen_batch_norm native_batch_norm",
    ),
    **_each(_recurrent, "_cudnn_rnn mkldnn_rnn_layer"),
    **_each(_search, "bucketize searchsorted"),
    **_each(
        lambda call: _loss(joined(*call.owners), call),
        "binary_cross_entropy binary_cross_entropy_with_logits huber_loss mse_loss smooth_l1_loss "
        "soft_margin_loss",
    ),
    **_each(_class_loss, "multi_margin_loss nll_loss2d_forward nll_loss_forward"),
    "_batch_norm_with_update": partial(_batch_norm, training=True),
    "_trilinear": _bilinear,
    "addr": _outer,
    "cat": _cat,
    "constant_pad_nd": _pad,
    "copy": lambda call: small(call["src"]),
    "embedding_renorm": lambda call: small(call["self"]),  # see `require_independent`
    "flip": lambda call: np.flip(small(call["self"]), call["dims"]),
    "isin": lambda call: joined(
        call.owners[0], *(apart_from(o).squeeze() for o in call.owners[1:])
    ),
    "native_group_norm": _group_norm,
    "repeat": _repeat,
    "roll": _roll,
    "rrelu_with_noise": lambda call: small(call["self"]),
    "stack": partial(_cat, stacks=True),
}
_WINDOWS = re.compile(r".*(pool|pad|upsample)[a-z_]*(\d)d(_with_indices|_aa)?")
_SIZED = re.compile(r"(new_)?(empty|zeros|ones|full)")
_NO_VALUES = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "is_same_size"}
_NO_VALUES |= {"is_pinned", "record_stream", "_assert_async", "_assert_tensor_metadata"}
_NO_VALUES |= {"_linalg_check_errors", "_use_cudnn_ctc_loss", "_fused_sdp_choice", "is_set_to"}


class Operator(NamedTuple):
    op: Any
    name: str  # the same whether it works in place or not
    functional: Any  # the form that does not work in place, if there is one
    rule: Rule | None
    is_view: bool  # or else leaves all values as they are, and gives none to Python
    writes: bool
    takes_a_size: bool  # of a new tensor
    is_random: bool
    selects: bool  # whether the values of an operand may decide the size of its result

    @property
    def is_pointwise(self) -> bool:
        return self.rule is _pointwise

    def pooled_count(self, args: tuple, kwargs: dict, results: list[Tensor]) -> int | None:
        """How many elements go into each of its results, if it works along some axes."""
        if self.name.endswith(("_norm", "_norm_legit")) and len(results) > 1:  # its statistics
            return args[0].numel() // max(1, results[1].numel())
        pools = self.rule in (_reduction, _along_axes, _of_everything)
        if not (pools or self.name in ("sort", "topk")) or not args[0].dim():
            return None
        named = named_arguments(self.op, args, kwargs).get("dim")
        return math.prod(args[0].shape[axis] for axis in _named_axes(named, args[0].dim()))


def described(op: Any) -> Operator:
    name, _, overload = op.__name__.partition(".")
    name = name.replace("__i", "__") if name.endswith("__") else name.removesuffix("_")
    writes = writes_an_argument(op)
    family = getattr(torch.ops.aten, name, op.overloadpacket)
    functional = getattr(family, overload, None) if writes else op
    tags = {tag for form in family.overloads() for tag in getattr(family, form).tags}
    rule = _RULES.get(name)
    if op.namespace != "aten":
        rule = None
    elif rule is None and torch.Tag.pointwise in tags:
        rule = _pointwise
    elif window := _WINDOWS.fullmatch(name):
        rule = partial(_last_axes, int(window[2]))
    elif name.startswith("_scaled_dot_product") and "backward" not in name:
        rule = _attention
    is_view = op.is_view or torch.Tag.inplace_view in op.tags or name in _NO_VALUES
    return Operator(
        op,
        name,
        None if functional is op and writes else functional,
        rule,
        is_view,
        writes,
        bool(_SIZED.fullmatch(name)),
        torch.Tag.nondeterministic_seeded in op.tags,
        torch.Tag.dynamic_output_shape in op.tags,
    )
