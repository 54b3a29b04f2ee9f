"""The worklist that drives rules, and the solver that analyses run on."""

from dataclasses import replace

from normfuse.passes.analysis.origins import is_quantized_weight
from normfuse.passes.analysis.solver import Direction, Solver
from normfuse.passes.committer import Committer
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Node
from normfuse.passes.plans import Plan
from normfuse.passes.worklist import Rule, Worklist
from tests.passes.checking import compiled, graph_of


def casts(count):
    lines = (f"v{i + 1}: float32 = Cast(v{i})" for i in range(count))
    return graph_of(
        "\n".join(["v0: float32 = input()", *lines, f"y: float32 = Reshape(v{count})", "return y"])
    )


def run(graph, *functions):
    Worklist(Committer(graph, "", (), (), None), [Rule("fold", function) for function in functions]).run()


def test_a_node_is_offered_again_only_if_what_its_rule_saw_has_changed():
    graph, offers = casts(20), []

    def before_a_reshape(graph, node: Node[ops.Cast]):
        offers.append(node)
        if isinstance(graph.sole_reader(node.y).op, ops.Reshape):
            return Plan((node,), (replace(node, op=ops.Reshape()),))

    run(graph, before_a_reshape)
    assert {type(node.op) for node in graph} == {ops.Reshape}
    assert len(offers) == 20 + 19 and all(isinstance(node.op, ops.Cast) for node in offers)


def test_rules_that_undo_each_other_come_to_an_end():
    offers = []

    def there(graph, node: Node[ops.Reshape]):
        offers.append(node)
        return Plan((node,), (replace(node, op=ops.Cast()),))

    def back(graph, node: Node[ops.Cast]):
        return Plan((node,), (replace(node, op=ops.Reshape()),))

    run(casts(0), there, back)
    assert 1 < len(offers) < 100


def test_nested_concats_reach_a_fixed_point_however_deep():
    depth, scale = 12, "map=ChannelMap(array([2, 3], (1, 2)), array([0, 0], (1, 2)))"
    lines = ["x: float32[1, 2] = input()", "w: float32[2, 2] = constant([1, 2, 3, 4])"]
    lines += [f"v0: float32[1, 2] = Affine(x, {scale})"]
    for i in range(depth):
        lines += [f"x{i}: float32[1, 2] = input()", f"a{i}: float32[1, 2] = Affine(x{i}, {scale})"]
        lines += [f"v{i + 1}: float32[{i + 2}, 2] = Concat(v{i}, a{i}, axis=0)"]
    lines += [f"y: float32[{depth + 1}, 2] = Dense(v{depth}, weight=w)", "return y"]
    assert [remark.outcome for remark in compiled("\n".join(lines))[1].remarks] == ["folded"] * (depth + 1)


STREAM = """
    x: float32 = input()
    embedded: float32 = Dense(x, weight=x)
    first: float32 = Norm(embedded, statistic='variance', axes=(1,), eps=0.1)
    branch: float32 = Dense(first, weight=x)
    stream: float32 = Sum(embedded, branch, coefficients=(1, 1))
    y: float32 = Norm(stream, statistic='variance', axes=(1,), eps=0.1)
    return y
    """


def flood(limit):
    """Sums tie their values together, and `max` joins the facts."""
    graph = graph_of(STREAM)
    values = {node.name: node.y for node in graph}
    solver = Solver(graph, limit, join=max)
    solver.state(values["branch"], 1, Direction.BOTH)
    solver.state(values["embedded"], 3, Direction.BOTH)
    for node, _ in solver:
        if isinstance(node.op, ops.Sum):
            tied = (*node.operands, node.y)
            for value in tied:
                solver.state(value, max(solver.facts.get(each, 0) for each in tied), Direction.BOTH)
    return solver


def test_facts_flow_both_ways_over_a_whole_region():
    solver = flood(100)
    assert {value.name: fact for value, fact in solver.facts.items()} == {
        "embedded": 3,
        "branch": 3,
        "stream": 3,
    }
    assert {node.name for node in solver.region} == {"embedded", "first", "branch", "stream", "y"}
    assert solver.stopped_at is None


def test_a_solver_that_runs_out_of_visits_says_so():
    assert flood(2).stopped_at is not None


def test_a_sum_with_an_activation_is_no_quantized_weight():
    graph = graph_of(
        """
        x: float32[2] = input()
        q: int8[2] = constant([1, 2])
        step: float32[2] = constant([0.5, 0.25])
        weight: float32[2] = Dequantize(q, step, axis=0)
        scaled: float32[2] = Product(weight, step, exponents=(1, 1))
        mixed: float32[2] = Sum(scaled, x, coefficients=(1, 1))
        return mixed
        """
    )
    assert [is_quantized_weight(graph, node.y) for node in graph] == [True, True, False]
