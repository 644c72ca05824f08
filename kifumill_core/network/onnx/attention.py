"""Rewrites the steps that exporters spell out for attention and its norms, each into one step.

    FusedAttention(q, k, v, bias)   softmax(q @ k + bias) @ v, so k comes transposed. `bias` may be
                                    left out. `softmax` has the attributes of that step
    UnitRms(x)                      x over its root mean square along `axis`, with an `epsilon`

Gradients pass through both. In fp16 a square overflows from 256 on, and a spelled-out norm would
then give zeros and no NaN, so nobody would notice. `UnitRms` squares in float32.
"""

from kifumill_core.network.onnx.program import Program, Step, pruned


def with_attention(program: Program) -> Program:
    """The same answers, with every attention and norm that it recognises as one step."""
    graph = _Graph(program)
    steps = [
        new for step in program.steps for new in graph.attention(step) or graph.norm(step) or [step]
    ]
    return pruned(Program(steps, program.constants))


class _Graph:
    """Each rewrite is tried on a pattern's last step, and gives the steps to take its place."""

    def __init__(self, program: Program) -> None:
        self._constants = program.constants
        self._makers = {name: step for step in program.steps for name in step.outputs}

    def attention(self, step: Step) -> list[Step]:
        """`weights @ v`, or with the channels first, as in dlshogi, `v @ transposed(weights)`."""
        if step.op != "MatMul":
            return []
        (left, right), (result,) = step.inputs, step.outputs
        if steps := self._attention(left, right, result):
            return steps
        turn = self._maker(right, "Transpose")
        if turn is None or not _swaps_last_axes(turn.attributes.get("perm", [])):
            return []
        values, turned = f"{result}:values", f"{result}:turned"
        if not (steps := self._attention(turn.inputs[0], values, turned)):
            return []
        before, after = (
            Step("Transpose", [source], [target], turn.attributes)
            for source, target in ((left, values), (turned, result))
        )
        return [before, *steps, after] if self._is_reshaped_to(left, turn) else []

    def norm(self, step: Step) -> list[Step]:
        """`x / root` or `x * (1 / root)`, where root is `sqrt(mean(x ** 2) + epsilon)`."""
        if step.op == "Div":
            choices = [step.inputs]
        elif step.op == "Mul":
            choices = [[x, self._inverted(other)] for x, other in _either_way(step)]
        else:
            return []
        for x, root in choices:
            if attributes := self._root_mean_square(x, root):
                return [Step("UnitRms", [x], step.outputs, attributes)]
        return []

    def _attention(self, weights: str, values: str, result: str) -> list[Step]:
        softmax = self._maker(self._before_nan_guard(weights), "Softmax")
        if softmax is None:
            return []
        scores = softmax.inputs[0]
        add = self._maker(scores, "Add")
        for raw, bias in _either_way(add) if add else [(scores, "")]:
            product, scaling = self._scaled_product(raw)
            if product is None:
                continue
            (query, keys), steps = product.inputs, []
            if scaling:  # the queries take the scale in place of the scores
                steps.append(Step(scaling[0], [query, scaling[1]], [f"{result}:queries"]))
                query = steps[0].outputs[0]
            inputs, attributes = [query, keys, values, bias], {"softmax": softmax.attributes}
            return [*steps, Step("FusedAttention", inputs, [result], attributes)]
        return []

    def _scaled_product(self, name: str) -> tuple[Step | None, tuple[str, str] | None]:
        """The product behind a tensor, and the operator and the constant that scale it, if any."""
        if scaling := self._maker(name, "Mul") or self._maker(name, "Div"):
            for raw, scale in _either_way(scaling)[: 2 if scaling.op == "Mul" else 1]:
                if self._number(scale) is not None:
                    return self._maker(raw, "MatMul"), (scaling.op, scale)
        return self._maker(name, "MatMul"), None

    def _before_nan_guard(self, name: str) -> str:
        """The exporters set a row that is wholly masked to 0, as the fused call does by itself."""
        where = self._maker(name, "Where")
        if where and self._number(where.inputs[1]) == 0:
            test = self._maker(where.inputs[0], "IsNaN")
            if test and test.inputs == where.inputs[2:]:
                return test.inputs[0]
        return name

    def _is_reshaped_to(self, name: str, turn: Step) -> bool:
        """Whether a tensor is known to have as many axes as this transposition takes."""
        reshape = self._maker(name, "Reshape")
        if reshape is None:
            return False
        shape, parts = reshape.inputs[1], self._maker(reshape.inputs[1], "Concat")
        sizes = self._constants.get(shape, parts.inputs if parts else ())
        return len(sizes) == len(turn.attributes["perm"])

    def _inverted(self, name: str) -> str:
        """The tensor of which this is the reciprocal, or an empty name."""
        if step := self._maker(name, "Reciprocal"):
            return step.inputs[0]
        step = self._maker(name, "Div")
        return step.inputs[1] if step and self._number(step.inputs[0]) == 1 else ""

    def _root_mean_square(self, x: str, root: str) -> dict[str, float]:
        """The attributes of `UnitRms`, if `root` is that of x along one axis."""
        sqrt = self._maker(root, "Sqrt")
        add = self._maker(sqrt.inputs[0], "Add") if sqrt else None
        for mean_name, epsilon_name in _either_way(add) if add else []:
            mean, epsilon = self._maker(mean_name, "ReduceMean"), self._number(epsilon_name)
            if mean is None or epsilon is None or not self._is_square(mean.inputs[0], x):
                continue
            axes = self._constants.get(mean.inputs[-1], mean.attributes.get("axes", []))
            if len(axes) == 1 and mean.attributes.get("keepdims", 1):
                return {"axis": int(axes[0]), "epsilon": epsilon}
        return {}

    def _is_square(self, name: str, x: str) -> bool:
        if power := self._maker(name, "Pow"):
            return power.inputs[0] == x and self._number(power.inputs[1]) == 2
        product = self._maker(name, "Mul")
        return product is not None and product.inputs == [x, x]

    def _maker(self, name: str, op: str) -> Step | None:
        step = self._makers.get(name)
        return step if step and step.op == op else None

    def _number(self, name: str) -> float | None:
        """The value of a constant that is one number, and adds no axes to what it meets."""
        array = self._constants.get(name)
        return float(array.item()) if array is not None and array.shape in ((), (1,)) else None


def _either_way(step: Step) -> list[tuple[str, str]]:
    first, second = step.inputs
    return [(first, second), (second, first)]


def _swaps_last_axes(perm: list[int]) -> bool:
    return perm == [*range(len(perm) - 2), len(perm) - 1, len(perm) - 2]
