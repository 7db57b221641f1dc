"""How a rank names many parameters in a few bytes, and how rank 0 joins the ranks' findings."""

import pytest

from ddpwatch.core import codec
from ddpwatch.core.problems import Problem, ProblemKind, pattern_of
from ddpwatch.core.records import RankInfo
from ddpwatch.verdict.problems import about_problems

KIND = ProblemKind.NO_GRADIENT


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("layers.10.experts.3.w1.weight", "layers.*.experts.*.w1.weight"),
        ("0.1.conv2d.bias", "*.*.conv2d.bias"),
        ("scales.7", "scales.*"),
        ("fc2", "fc2"),
    ],
)
def test_only_whole_numbers_become_wildcards(name, pattern):
    assert pattern_of(name) == pattern


def test_a_pattern_matches_no_other_tensor():
    sizes = dict.fromkeys(["0.bias", "2.bias", "head.bias", "0.w", "2.w"], 4)
    problem = Problem.of(KIND, ["0.bias", "2.bias", "0.w", "2.w"], sizes)
    assert (problem.patterns, problem.share) == (("0.bias", "2.bias", "*.w"), 0.8)


def test_the_message_does_not_grow_with_the_number_of_tensors():
    sizes = {f"layer{number}.weight": 4 for number in range(10_000)}
    problem = Problem.of(KIND, list(sizes), sizes)
    assert len(codec.encode(problem)) < 200
    (warning,) = about_problems({0: RankInfo("host", 1, problems=(problem,))})
    assert "layer3.weight and more (100% of the model)" in warning.text


def test_the_stages_of_a_pipeline_share_one_warning():
    def stage(kind, name):
        return RankInfo("host", 1, problems=(Problem.of(kind, [name], {name: 3, "rest": 1}),))

    infos = [stage(KIND, "a{0}"), stage(KIND, "b\n"), stage(ProblemKind.NO_OPTIMIZER, "c")]
    (warning,) = about_problems(dict(enumerate(infos)))
    assert warning.topic == "parameters_not_training"
    assert "c (25% of the model)" in warning.text and "a{0}, b\\n (50% of the" in warning.text
