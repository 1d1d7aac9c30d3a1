"""Rules that other tools register for their own ops, for both front ends at once."""

from __future__ import annotations

import re
from collections import defaultdict
from itertools import pairwise

from .errors import InputError
from .graph import Axis, Node
from .rules import Rule

_SIGNATURE = re.compile(r"[a-zA-Z.*,]*->[a-zA-Z.*,]+")
_SIGNATURES: dict[str, str] = {}


def _bare(name: str) -> str:
    return re.split(r"::|\.", name)[-1].replace("_", "").lower()


def register_rule(op: str, signature: str) -> None:
    """Say how an op without a rule ties the axes of its tensors, such as "*c,c->*c".

    Axes with one letter keep the same positions, a dot is pinned, and a star stands for any number
    of pinned axes. "my_lib::soft_gate" also names the ONNX op "SoftGate".
    """
    if not _SIGNATURE.fullmatch(signature := signature.replace(" ", "")):
        raise InputError(f"a rule looks like '*c,c->*c', not '{signature}'")
    _SIGNATURES[_bare(op)] = signature


def has_custom_rule(node: Node) -> bool:
    return node.op == "opaque" and _bare(node.source_op) in _SIGNATURES


def lacks_rule(node: Node) -> bool:
    return node.op == "opaque" and not has_custom_rule(node)


def custom_rule(node: Node) -> Rule:
    """A letter that no output has is contracted. One from weights alone is made."""
    signature = _SIGNATURES[_bare(node.source_op)]
    sides = [side.split(",") for side in signature.split("->")]
    misfit = InputError(
        f"the rule '{signature}' does not fit {node}: {node.inputs} -> {node.outputs}"
    )
    if list(map(len, sides)) != [len(node.inputs), len(node.outputs)]:
        raise misfit
    axes: dict[str, list[Axis]] = defaultdict(list)
    for value, term in zip(node.inputs + node.outputs, sides[0] + sides[1], strict=True):
        letters = term.replace("*", "." * (value.rank - len(term) + 1), 1)
        if len(letters) != value.rank or "*" in letters:
            raise misfit
        for axis, letter in zip(value.axes(), letters, strict=True):
            axes[letter].append(axis)
    rule = Rule()
    for tied in (own for letter, own in axes.items() if letter != "."):
        if len({axis.size for axis in tied}) > 1:
            raise misfit
        made = [axis for axis in tied if axis.value in node.outputs]
        read = [axis for axis in tied if axis not in made and axis.value.varies]
        if made or len(tied) > len(read):
            rule.same += pairwise(tied)
            rule.contracted += [] if made else read
            rule.produced += [] if read else made[:1] * (len(tied) > len(made))
    return rule
