"""Products of complex numbers, as rotary positions are often written. A value is two tensors."""

from aten_fixed import of_values
from aten_shapes import joined, sliced
from converter import COMPLEX, Converter, handles
from net import Unsupported, Value
from torch.fx import Node

Parts = tuple[Value, Value]


def _parts(c: Converter, node: Node) -> Parts:
    """The real and the imaginary part, each with a last axis of 1."""
    if not isinstance(node, Node) or not node.meta["val"].is_complex():
        raise Unsupported("of complex and real numbers")
    if node in c.constants and node not in c.values:
        true, shape = c.constants[node][..., None], (*c.shape(node), 1)
        c.values[node] = tuple(of_values(c, part, shape) for part in (true.real, true.imag))
    if not isinstance(c.values.get(node), tuple):
        raise Unsupported("of complex numbers")
    parts: Parts = c.values[node]
    return parts


@handles(COMPLEX + "view_as_complex")
def _from_pairs(c: Converter, x: Node) -> Parts:
    return sliced(c, c.tensor(x), -1, 0, 1), sliced(c, c.tensor(x), -1, 1, 2)


@handles(COMPLEX + "mul")
def _product(c: Converter, x: Node, y: Node) -> Parts:
    (a, b), (u, v) = _parts(c, x), _parts(c, y)
    real = c.emit("sub", c.emit("mul", a, u), c.emit("mul", b, v), like=(*c.out, 1))
    return real, c.emit("add", c.emit("mul", a, v), c.emit("mul", b, u), like=(*c.out, 1))


@handles(COMPLEX + "view_as_real")
def _to_pairs(c: Converter, x: Node) -> Value:
    return joined(c, list(_parts(c, x)), -1)
