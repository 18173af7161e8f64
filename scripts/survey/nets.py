"""Seeded random scenario files, with every op, type, optimizer and loop habit."""

import json
import math
from collections.abc import Callable
from random import Random

Shape = list[int]
Layer = dict[str, object]

ACTIVATIONS = ("relu", "relu", "sigmoid", "silu", "gelu", "tanh")
RARER_FUNCTIONS = (
    *("relu6", "hard_sigmoid", "log_sigmoid", "hard_swish", "gelu_tanh", "mish", "selu"),
    *("softplus", "leaky_relu", "elu", "abs", "neg", "sin", "cos", "erf", "softmax", "log_softmax"),
)
# Bounds a layer's multiply-adds and tensors, so that a net runs in about a second.
MOST_WORK = 60
MOST_GROWTH = 3


class Net:
    """Grows layer by layer. A method adds its layer only if that fits the present shape."""

    def __init__(self, rng: Random, elements: int) -> None:
        self.rng, self.elements = rng, elements
        self.layers: list[Layer] = []
        self.named: dict[str, Shape] = {}
        rank = rng.choice((2, 3, 3, 4, 4, 4, 5))
        self.has_tokens = rank == 3 and rng.random() < 0.25
        self.shape = self.random_shape(rank)
        self.input = self.shape[:-1] if self.has_tokens else self.shape
        if self.has_tokens:
            count = max(2, self.size(elements // self.shape[-1] + 2))
            self.add(self.shape, op="embedding", count=count, out=self.shape[-1])

    def size(self, most: float) -> int:
        """Small and large ones are equally likely."""
        return int(max(1, round(max(most, 1) ** self.rng.random())))

    def random_shape(self, rank: int) -> Shape:
        shares = [self.rng.random() * (1 if axis < 2 else 1.6) for axis in range(rank)]
        if self.rng.random() < 0.2:
            shares[self.rng.randrange(rank)] = 0
        return [max(1, round(self.elements ** (share / sum(shares)))) for share in shares]

    def add(self, shape: Shape, /, **layer: object) -> None:
        if min(shape) > 0 and math.prod(shape) <= MOST_GROWTH * self.elements:
            self.layers.append(layer)
            self.shape = shape
            if self.rng.random() < 0.35:
                layer["name"] = f"t{len(self.layers)}"
                self.named[f"t{len(self.layers)}"] = shape

    def per_axis(self, *choices: int) -> Shape:
        axes = len(self.shape) - 2
        if self.rng.random() < 0.6:
            return [self.rng.choice(choices)] * axes
        return [self.rng.choice(choices) for _ in range(axes)]

    def conv(self) -> None:
        rng, (batch, channels, *sides) = self.rng, self.shape
        is_transposed = rng.random() < 0.25
        kernel, stride = self.per_axis(1, 2, 3, 3, 3, 4, 5), self.per_axis(1, 1, 1, 2, 3)
        if len(sides) == 1 and rng.random() < 0.1:
            kernel = [self.size(200)]
        dilation = self.per_axis(1, 1, 1, 1, 2)
        padding = [rng.choice((0, size // 2, size // 2)) for size in kernel]
        divisors = [n for n in (2, 3, 4, channels) if channels % n == 0 and n <= 64]
        groups = rng.choice(divisors) if divisors and rng.random() < 0.2 else 1
        out = groups * self.size(64 / groups)
        spans = [(k - 1) * d + 1 - 2 * p for k, d, p in zip(kernel, dilation, padding, strict=True)]
        sizes = [
            (side - 1) * step + span if is_transposed else (side - span) // step + 1
            for side, step, span in zip(sides, stride, spans, strict=True)
        ]
        layer: Layer = {"out": out, "kernel": kernel, "stride": stride, "padding": padding}
        layer |= {"dilation": dilation, "groups": groups, "bias": rng.random() < 0.7}
        if not is_transposed and set(stride) == {1} and rng.random() < 0.2:
            layer["padding"], sizes = "same", sides
        weights = out * channels // groups * math.prod(kernel)
        work = weights * batch * math.prod(sides if is_transposed else sizes)
        if sides and weights < self.elements and work < 10 * MOST_WORK * self.elements:
            name = f"conv{'_transpose' if is_transposed else ''}{len(sides)}d"
            self.add([batch, out, *sizes], op=name, **layer)

    def linear(self) -> None:
        width = self.shape[-1]
        out = self.size(min(3000, 2 * self.elements / width))
        if math.prod(self.shape) * out < 20 * MOST_WORK * self.elements:
            self.add([*self.shape[:-1], out], op="linear", out=out, bias=self.rng.random() < 0.7)

    def repeated(self) -> None:
        width = self.shape[-1]
        if width * math.prod(self.shape) < 5 * MOST_WORK * self.elements and width < 1500:
            is_shared = self.rng.random() < 0.5
            self.add(self.shape, op="linear", out=width, repeat=2, shared=is_shared)

    def batch_norm(self) -> None:
        is_frozen = self.rng.random() < 0.2 or math.prod(self.shape) == self.shape[1]
        self.add(self.shape, op="batch_norm", frozen=is_frozen)

    def layer_norm(self) -> None:
        self.add(self.shape, op="layer_norm", axes=self.rng.randrange(1, len(self.shape)))

    def group_norm(self) -> None:
        groups = self.rng.choice([n for n in (1, 2, 3, 4) if self.shape[1] % n == 0])
        if math.prod(self.shape) > 8:
            self.add(self.shape, op="group_norm", groups=groups)

    def activation(self) -> None:
        self.add(self.shape, op=self.rng.choice(ACTIVATIONS))

    def rarer_function(self) -> None:
        self.add(self.shape, op=self.rng.choice(RARER_FUNCTIONS))

    def other_norm(self) -> None:
        has_sides = math.prod(self.shape[2:]) > 1
        self.add(self.shape, op=self.rng.choice(["rms_norm"] + ["instance_norm"] * has_sides))

    def as_sequence(self, most_tokens: int) -> bool:
        """Reshapes to `[batch, tokens, width]`, if some split of the axes has few enough tokens."""
        batch, *rest = self.shape
        splits = [[math.prod(rest[:at]), math.prod(rest[at:])] for at in range(1, len(rest))]
        fitting = [split for split in splits if split[0] <= most_tokens and split[1] <= 2000]
        if fitting and len(rest) > 2:
            split = self.rng.choice(fitting)
            self.add([batch, *split], op="reshape", shape=[0, *split])
        return bool(fitting)

    def recurrent(self) -> None:
        if self.as_sequence(most_tokens=100):
            batch, tokens, width = self.shape
            out = self.size(min(128, MOST_GROWTH * self.elements / (batch * tokens)))
            self.add([batch, tokens, out], op=self.rng.choice(("lstm", "gru")), out=out)

    def attention(self) -> None:
        rng = self.rng
        if not self.as_sequence(most_tokens=2000):
            return
        batch, tokens, _ = self.shape
        heads, groups, head = rng.choice((1, 2, 4)), rng.choice((1, 1, 2)), self.size(64)
        if batch * tokens * heads * groups * max(tokens, head) > MOST_GROWTH * self.elements:
            return
        name = f"a{len(self.layers)}"
        self.layers.append({"op": "identity", "name": name})
        for part, out in (("k", heads), ("v", heads), ("q", heads * groups)):
            self.layers.append(
                {"op": "linear", "out": out * head, "from": name, "name": name + part}
            )
        layer: Layer = {"with": [name + "k", name + "v"], "causal": rng.random() < 0.5}
        if layer["causal"] and rng.random() < 0.3:
            layer["window"] = self.size(tokens)
        if rng.random() < 0.15:
            layer["dropout"] = 0.1
        self.add(
            [batch, tokens, heads * groups * head], op="attention", heads=heads * groups, **layer
        )

    def cut_or_pad(self) -> None:
        *others, last = self.shape
        if self.rng.random() < 0.5:
            start = self.rng.randrange(last)
            self.add([*others, last - start], op="slice", start=start)
        else:
            self.add([*others, last + 3], op="pad", padding=[1, 2])

    def reduce(self) -> None:
        if len(self.shape) > 2:
            self.add(self.shape[:-1], op=self.rng.choice(("sum", "mean", "max")), axes=[-1])

    def dropout(self) -> None:
        self.add(self.shape, op="dropout", p=0.25)

    def pool(self) -> None:
        kernel, sides = self.per_axis(1, 2, 2, 3), self.shape[2:]
        stride = kernel if self.rng.random() < 0.6 else self.per_axis(1, 2)
        padding = [size // 2 if self.rng.random() < 0.2 else 0 for size in kernel]
        sizes = [
            (side + 2 * pad - size) // step + 1
            for side, size, step, pad in zip(sides, kernel, stride, padding, strict=True)
        ]
        if sides:
            name = f"{self.rng.choice(('max', 'avg'))}_pool{len(sides)}d"
            self.add(self.shape[:2] + sizes, op=name, kernel=kernel, stride=stride, padding=padding)

    def resize(self) -> None:
        rng, sides = self.rng, self.shape[2:]
        if sides and rng.random() < 0.25:
            self.add(self.shape[:2], op="global_avg_pool")
        elif sides and rng.random() < 0.4:
            size = [rng.randint((side + 1) // 2, side) for side in sides]
            self.add(self.shape[:2] + size, op="crop", size=size)
        elif sides:
            scale, mode = self.per_axis(1, 2), rng.choice(("nearest", "linear"))
            sizes = [side * factor for side, factor in zip(sides, scale, strict=True)]
            self.add(self.shape[:2] + sizes, op="upsample", scale=scale, mode=mode)

    def rearrange(self) -> None:
        shape, rank, choice = self.shape, len(self.shape), self.rng.random()
        if choice < 0.4:
            axes = [0, *self.rng.sample(range(1, rank), rank - 1)]
            self.add([shape[axis] for axis in axes], op="permute", axes=axes)
        elif choice < 0.7:
            start = self.rng.randrange(1, rank)
            self.add([*shape[:start], math.prod(shape[start:])], op="flatten", start=start)
        else:
            shape = [*shape[:2], math.prod(shape[2:])]
            self.add(shape, op="reshape", shape=[0, 0, -1])

    def join(self) -> None:
        alike = [name for name, shape in self.named.items() if shape == self.shape]
        if alike:
            other: Layer = {"with": self.rng.choice(alike)}
            if self.rng.random() < 0.6:
                self.add(self.shape, op=self.rng.choice(("add", "add", "sub", "mul")), **other)
            else:
                axis, shape = self.rng.randrange(1, len(self.shape)), list(self.shape)
                shape[axis] *= 2
                self.add(shape, op="concat", axis=axis, **other)

    def branch(self) -> None:
        """What came since is unused, unless a later layer joins it."""
        if self.named:
            name = self.rng.choice(list(self.named))
            source: Layer = {"op": self.rng.choice(ACTIVATIONS), "from": name}
            self.add(self.named[name], **source)


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    return json.dumps(value)


def _layers(layers: list[Layer]) -> str:
    return "".join(["[\n", *(f"  {_toml(layer)},\n" for layer in layers), "]"])


def random_net(seed: int, elements: int) -> str:
    """A scenario file whose input has about `elements` values."""
    rng = Random(seed)
    net = Net(rng, elements)
    steps: list[Callable[[], None]] = [net.conv] * 6 + [net.activation, net.linear, net.join] * 3
    steps += [net.batch_norm, net.pool, net.resize] * 2
    steps += [net.layer_norm, net.group_norm, net.dropout, net.rearrange, net.repeated, net.branch]
    steps += [net.recurrent, net.attention] * 3
    steps += [net.rarer_function, net.rarer_function, net.other_norm, net.cut_or_pad, net.reduce]
    count = rng.randint(1, 10)
    while len(net.layers) < count:
        rng.choice(steps)()
    losses = ["mse", "mse", "mean", "bce"] + ["cross_entropy"] * (net.shape[1] > 1)
    top: Layer = {
        "input": net.input,
        "loss": rng.choice(losses),
        "optimizer": rng.choice(("none", "sgd", "momentum", "adam", "adam", "adamw")),
        "dtype": rng.choice(("f32", "f32", "f32", "f32", "f16", "bf16")),
    }
    habits: Layer = {"steps": rng.choice((2, 2, 3, 4))}
    other_batch = [net.input, [net.input[0] + 1, *net.input[1:]]]
    for key, values in (
        ("mode", ("forward", "eval")),
        ("keep", ("outputs", "losses")),
        ("accumulate", (2, 3)),
        ("rebuild", (True,)),
        ("cleanup", (True,)),
        ("inputs", (other_batch,)),
    ):
        if rng.random() < 0.12:
            habits[key] = rng.choice(values)
    lines = [f"{key} = {_toml(value)}" for key, value in top.items()]
    lines += [f"layers = {_layers(net.layers)}", "[loop]"]
    return "\n".join(lines + [f"{key} = {_toml(value)}" for key, value in habits.items()]) + "\n"


def random_conv(seed: int, elements: int) -> str:
    """A scenario file with one convolution. A transposed one runs another's input gradient."""
    rng = Random(seed)
    net = Net(rng, elements)
    net.shape = net.input = net.random_shape(rng.choice((3, 4, 4, 5)))
    net.layers.clear()
    for _ in range(100):
        if not net.layers:
            net.conv()
    lines = [f"input = {_toml(net.input)}", 'loss = "mean"', 'optimizer = "sgd"']
    return "\n".join([*lines, f"layers = {_layers(net.layers)}"]) + "\n"
