"""Ways to lay tensors out in memory. Each maps tensors to views that hold the same values."""

import torch


def _stacked(axis, first):
    def lay_out(*tensors):
        return (*tensors[:first], *torch.stack(tensors[first:], axis).unbind(axis))

    return lay_out


def _joined_on_heads(*tensors):
    return torch.cat(tensors, -2).split([tensor.shape[-2] for tensor in tensors], -2)


def _each(function):
    return lambda *tensors: tuple(function(tensor) for tensor in tensors)


def stored_transposed(tensor, first, second):
    return tensor.transpose(first, second).contiguous().transpose(first, second)


def _inside_nan(margin):
    """A slice of a larger tensor of NaN, starting `margin` elements into its channels."""

    def lay_out(tensor):
        shape = [size + 1 for size in tensor.shape[:-1]] + [tensor.shape[-1] + 2 * margin]
        view = tensor.new_full(shape, torch.nan)[tuple(map(slice, tensor.shape[:-1]))]
        return view.narrow(-1, margin, tensor.shape[-1]).copy_(tensor)

    return lay_out


def _mixed(q, k, v):
    return _inside_nan(8)(q), stored_transposed(k, 0, 1), stored_transposed(v, -2, -3)


LAYOUTS = {
    "separate": lambda *tensors: tensors,
    "3hd": _stacked(-3, 0),
    "h3d": _stacked(-2, 0),
    "2hd": _stacked(-3, 1),
    "h2d": _stacked(-2, 1),
    "joined_heads": _joined_on_heads,
    "transposed": _each(lambda tensor: stored_transposed(tensor, -2, -3)),
    "sliced": _each(_inside_nan(8)),
    "unaligned": _each(_inside_nan(1)),
    "strided_channels": _each(lambda tensor: stored_transposed(tensor, -1, -2)),
    "mixed": _mixed,
}
