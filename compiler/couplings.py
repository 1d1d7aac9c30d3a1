"""The table of channel rules: one function for each op of the graph's vocabulary."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from operator import mul

from .graph import Axis, Node, Value
from .rules import Balance, Bands, Product, Rule, Segment

# From this many groups on, a grouped convolution loses whole groups: its narrow groups would
# fall out of the runtime's tiles if they were thinned.
MANY_GROUPS = 8


def _factors(*sizes: int) -> list[Axis]:
    """Axes that no tensor has, to split real ones by."""
    return Value("factor", sizes, "").axes()


def _others(value: Value, dims: Sequence[int]) -> list[Axis]:
    return [axis for axis in value.axes() if axis.dim not in dims]


def _map(node: Node) -> Rule:
    rule = Rule()
    for value in node.inputs:
        rule.broadcast(value.axes(), node.output.axes())
    return rule


def _linear(node: Node) -> Rule:
    x, weight, *bias = node.inputs
    y = node.output
    rows, columns = weight.axes() if node.attrs["transposed"] else weight.axes()[::-1]
    rule = Rule().tie(x.axes()[:-1], y.axes()[:-1])
    rule.same += [(rows, y.axis(-1)), *((b.axis(0), y.axis(-1)) for b in bias)]
    if not weight.varies:
        rule.same.append((columns, x.axis(-1)))
        rule.contracted.append(x.axis(-1))
        rule.produced.append(y.axis(-1))
    return rule


def _conv(node: Node) -> Rule:
    x, weight, *bias = node.inputs
    y, groups = node.output, node.attrs["groups"]
    source, result = x.axis(1), y.axis(1)
    # The weight's first axis spans one side whole, its second one group of the other side.
    whole, split = (source, result) if node.attrs["transposed"] else (result, source)
    rule = Rule(same=[(x.axis(0), y.axis(0)), (weight.axis(0), whole)], produced=[result])
    rule.same += [(b.axis(0), result) for b in bias]
    if groups == 1:
        rule.same.append((weight.axis(1), split))
        rule.contracted.append(source)
    elif source.size == result.size == groups:
        rule.same.append((source, result))
    elif groups >= MANY_GROUPS or groups in (source.size, result.size) or not weight.is_stored:
        (group,) = _factors(groups)
        rule.products += [Product(a, (group, a.size // groups)) for a in (source, result)]
    else:
        for axis in (source, result):
            length = axis.size // groups
            rule.balances.append(Balance(axis, tuple(range(0, axis.size, length)), length, True))
        rule.bands.append(Bands(weight, split, groups))
        rule.contracted.append(source)
    return rule


def _batch_norm(node: Node) -> Rule:
    x, *vectors = node.inputs
    rule = Rule().tie(x.axes(), node.output.axes())
    rule.same += [(vector.axis(0), x.axis(1)) for vector in vectors]
    return rule


def _normalize(node: Node) -> Rule:
    (x,), groups = node.inputs, node.attrs["groups"]
    rule = Rule().tie(x.axes(), node.output.axes())
    if groups > 1:
        rule.products.append(Product(x.axis(1), (*_factors(groups), x.shape[1] // groups)))
    rule.statistics += [x.axis(dim) for dim in node.attrs["dims"] if groups == 1 or dim != 1]
    return rule


def _reduce(node: Node) -> Rule:
    (x,), dims = node.inputs, node.attrs["dims"]
    remaining = _others(node.output, dims if node.attrs["keepdims"] else ())
    return Rule(statistics=[x.axis(dim) for dim in dims]).tie(_others(x, dims), remaining)


def _axiswise(node: Node) -> Rule:
    """Mixes positions along `dims` only: softmax, pooling, resizing, a running sum."""
    rule, dims = Rule(), node.attrs["dims"]
    for value in node.inputs:
        pairs = zip(_others(value, dims), _others(node.output, dims), strict=True)
        rule.same += [(a, b) for a, b in pairs if a.size == b.size]
    return rule


def _reshape(node: Node) -> Rule:
    x, *like = node.inputs
    y, rule = node.output, Rule()
    for other in like:
        rule.tie(other.axes(), y.axes())
    if x.size == 0:
        return Rule()
    # Cut the flat index wherever either shape does; each axis is then a run of these pieces.
    edges = [[1, *accumulate(value.shape, mul)] for value in (x, y)]
    for low, high in pairwise(sorted(set(edges[0]) & set(edges[1]))):
        cuts = sorted({edge for edge in edges[0] + edges[1] if low <= edge <= high})
        if any(outer % inner for inner, outer in pairwise(cuts)):
            if like:
                return Rule()
            continue
        pieces = _factors(*(outer // inner for inner, outer in pairwise(cuts)))
        for value, own in zip((x, y), edges, strict=True):
            for axis, (start, end) in zip(value.axes(), pairwise(own), strict=True):
                if low <= start < end <= high:
                    run = pieces[cuts.index(start) : cuts.index(end)]
                    if len(run) == 1:
                        rule.same.append((axis, run[0]))
                    else:
                        rule.products.append(Product(axis, tuple(run)))
    return rule


def _transpose(node: Node) -> Rule:
    return Rule().tie(map(node.inputs[0].axis, node.attrs["order"]), node.output.axes())


def _expand(node: Node) -> Rule:
    """Also fills, which have no input, and tiling, which pins an axis that it repeats."""
    rule, y = _map(node), node.output
    sizes = ((1,) * y.rank + (node.inputs[0].shape if node.inputs else ()))[-y.rank or None :]
    rule.free += [axis for axis in y.axes() if sizes[axis.dim] == 1]
    return rule


def _pieces(pieces: list[Value], whole: Value, dim: int) -> Rule:
    rule, start = Rule(), 0
    for piece in pieces:
        if piece.rank < whole.rank:  # stacked or unbound, so the axis counts tensors
            rule.tie(piece.axes(), _others(whole, [dim]))
        else:
            rule.tie(_others(piece, [dim]), _others(whole, [dim]))
            rule.segments.append(Segment(piece.axis(dim), whole.axis(dim), start))
            start += piece.shape[dim]
    return rule


def _concat(node: Node) -> Rule:
    return _pieces([v for v in node.inputs if v.shape != (0,)], node.output, node.attrs["dim"])


def _split(node: Node) -> Rule:
    rule = _pieces(node.outputs, node.inputs[0], node.attrs["dim"])
    lengths = {segment.part.size for segment in rule.segments}
    if len(lengths) == 1:
        starts = tuple(segment.start for segment in rule.segments)
        rule.balances.append(Balance(rule.segments[0].whole, starts, lengths.pop(), False))
    return rule


def _slice(node: Node) -> Rule:
    rule = Rule()
    for whole, part in zip(node.inputs[0].axes(), node.output.axes(), strict=True):
        start, _, step = node.attrs["ranges"].get(whole.dim, slice(None)).indices(whole.size)
        if step == 1 and part.size == whole.size:
            rule.same.append((whole, part))
        elif step == 1:
            rule.segments.append(Segment(part, whole, start))
    return rule


def _pad(node: Node) -> Rule:
    rule = Rule()
    axes = zip(node.inputs[0].axes(), node.output.axes(), node.attrs["pads"], strict=True)
    for part, whole, (before, after) in axes:
        if before == after == 0:
            rule.same.append((part, whole))
        elif node.attrs["mode"] == "constant" and min(before, after) >= 0:
            rule.segments.append(Segment(part, whole, before))
            if before == after:
                rule.balances.append(Balance(whole, (0, whole.size - after), after, False))
    return rule


def _gather(node: Node) -> Rule:
    """Indexes `count` neighbouring axes from `dim` on."""
    table, y, dim = node.inputs[0], node.output, node.attrs["dim"]
    after = table.axes()[dim + node.attrs.get("count", 1) :]
    trailing = y.axes()[y.rank - len(after) :]
    rule = Rule().tie(table.axes()[:dim], y.axes()[:dim]).tie(after, trailing)
    if table.static and y.varies and after:
        rule.produced.append(trailing[-1])
    return rule


def _shuffle(node: Node) -> Rule:
    """Several positions on one side make one on the other: pixel shuffle, repeats, a gated unit."""
    (x,), y, dim = node.inputs, node.output, node.attrs["dim"]
    narrow, wide = sorted((x.axis(dim), y.axis(dim)), key=lambda axis: axis.size)
    factors = (narrow, wide.size // narrow.size)
    rule = Rule(products=[Product(wide, factors[:: 1 if node.attrs["channels_outermost"] else -1])])
    rule.same += [
        (a, b) for a, b in zip(x.axes(), y.axes(), strict=True) if a.dim != dim and a.size == b.size
    ]
    return rule


def _contraction(node: Node, subscripts: Sequence[Sequence[object]]) -> Rule:
    axes = defaultdict(list)
    for value, letters in zip(node.inputs + node.outputs, subscripts, strict=True):
        for axis, letter in zip(value.axes(), letters, strict=True):
            if axis.size > 1:
                axes[letter].append(axis)
    rule = Rule()
    for letter, tied in axes.items():
        read = [axis for axis in tied if axis.value is not node.output]
        activations = [axis for axis in read if not axis.value.static]
        if letter not in subscripts[-1]:
            if len(read) > 1 and len(activations) == 1:
                rule.contracted += activations
            elif len(read) == len(activations) == 2:
                rule.paired.append(activations[0])
            else:
                continue
        elif len(activations) > 1:
            rule.heads.append(tied[0])
        elif not activations and node.output.varies:
            rule.produced.append(tied[-1])
        rule.same += pairwise(tied)
    return rule


def _matmul(node: Node) -> Rule:
    left, right = node.inputs
    if min(left.rank, right.rank) < 2:
        return Rule()
    ends = zip((left, right, node.output), ("ik", "kj", "ij"), strict=True)
    return _contraction(node, [[*range(value.rank - 2, 0, -1), *end] for value, end in ends])


def _einsum(node: Node) -> Rule:
    operands, arrow, result = node.attrs["equation"].replace(" ", "").partition("->")
    if not arrow:
        return Rule()
    subscripts = []
    terms = [*operands.split(","), result]
    for value, term in zip(node.inputs + node.outputs, terms, strict=True):
        head, _, tail = term.partition("...")
        subscripts.append([*head, *range(value.rank - len(head + tail), 0, -1), *tail])
    return _contraction(node, subscripts)


def _attention(node: Node) -> Rule:
    query, key, value, *mask = node.inputs
    y = node.output
    rule = Rule(same=[(value.axis(-1), y.axis(-1))], heads=y.axes()[:-2])
    rule.tie([query.axis(-1)], [key.axis(-1)]).paired.append(query.axis(-1))
    for operand in (query, key, value, *mask):
        rule.broadcast(operand.axes()[:-2], y.axes()[:-2])
    for shared in (key, value):
        if min(shared.rank, y.rank) > 2 and 1 < shared.shape[-3] < y.shape[-3]:
            copies = y.shape[-3] // shared.shape[-3]
            rule.products.append(Product(y.axis(-3), (shared.axis(-3), copies)))
    return rule


def _recurrent(node: Node) -> Rule:
    """`stacked` lists axes that hold the hidden units several times over: gates or directions."""
    attrs = node.attrs
    (hidden,) = _factors(attrs["hidden"])
    x = node.inputs[0].axis(-1)
    return Rule(
        same=[(x, weight) for weight in attrs["reads_input"]],
        products=[Product(axis, (axis.size // hidden.size, hidden)) for axis in attrs["stacked"]],
        produced=[hidden],
        contracted=[x, *attrs["reads_hidden"]],
    )


def _shape(node: Node) -> Rule:
    return Rule(free=node.inputs[0].axes())


COUPLINGS: dict[str, Callable[[Node], Rule]] = {
    "attention": _attention,
    "axiswise": _axiswise,
    "batch_norm": _batch_norm,
    "concat": _concat,
    "conv": _conv,
    "einsum": _einsum,
    "expand": _expand,
    "gather": _gather,
    "linear": _linear,
    "map": _map,
    "matmul": _matmul,
    "normalize": _normalize,
    "opaque": lambda node: Rule(),
    "pad": _pad,
    "recurrent": _recurrent,
    "reduce": _reduce,
    "reshape": _reshape,
    "shape": _shape,
    "shuffle": _shuffle,
    "slice": _slice,
    "split": _split,
    "transpose": _transpose,
}
