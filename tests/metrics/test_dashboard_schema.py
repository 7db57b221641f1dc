"""The dashboard as a document."""

import json

import pytest

from ddpwatch import alerting
from tests.metrics.grafana_schema import problems
from tools.dashboard import __main__ as dashboard


@pytest.fixture
def board():
    return json.loads(alerting.read("dashboard.json"))


def test_the_file_is_what_its_source_makes():
    assert alerting.read("dashboard.json").decode() == dashboard.text(), dashboard.__doc__


def test_it_fits_grafanas_schema(board):
    assert problems(board) == []


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ('"type": "timeseries"', '"type": "time-series"'),
        ('"legendFormat"', '"legendformat"'),
        ('"instant": true', '"instant": "true"'),
        ('"colorMode": "value"', '"colorMode": "values"'),
        ('"scaleDistribution"', '"scale"'),
        ('"color-background"', '"colour-background"'),
        ('"id": "unit"', '"id": "units"'),
    ],
)
def test_the_schema_check_catches_a_slip(right, wrong):
    assert problems(json.loads(dashboard.text().replace(right, wrong)))


def test_panels_fill_the_grid_without_overlap(board):
    cells = [
        (x, y)
        for box in (panel["gridPos"] for panel in board["panels"])
        for x in range(box["x"], box["x"] + box["w"])
        for y in range(box["y"], box["y"] + box["h"])
    ]
    assert sorted(cells) == [(x, y) for x in range(24) for y in range(len(cells) // 24)]


def test_no_label_can_reach_markup_or_a_link(board):
    text = json.dumps(board)
    assert not [word for word in ('"links"', '"url"', "markdown", "html", "image") if word in text]
    assert not [p["title"] for p in board["panels"] if "$" in p["title"] + p["description"]]
