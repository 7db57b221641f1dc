"""Grafana's JSON for the four kinds of panel that the dashboard uses.

Labels hold users' text, so they appear only in plain table cells, legends and series names, which
Grafana escapes: never in a link, a title or a text panel.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]

DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}

_TOOLTIP = {"mode": "single", "sort": "none"}


@dataclass(frozen=True)
class Column:
    title: str
    query: str
    style: Json = field(default_factory=dict)


def colours(base: str, *steps: tuple[float, str]) -> Json:
    listed = [{"value": value, "color": colour} for value, colour in ((None, base), *steps)]
    return {"color": {"mode": "thresholds"}, "thresholds": {"mode": "absolute", "steps": listed}}


def words(meanings: Mapping[int, tuple[str, str]]) -> Json:
    """Shows each number as a text in a colour."""
    options = {
        str(number): {"text": text, "color": colour, "index": index}
        for index, (number, (text, colour)) in enumerate(meanings.items())
    }
    return {"mappings": [{"type": "value", "options": options}]}


def _target(number: int, query: str, *, instant: bool, **more: str) -> Json:
    return {
        "refId": chr(ord("A") + number),
        "datasource": DATASOURCE,
        "expr": query,
        "instant": instant,
        "range": not instant,
        **more,
    }


def _panel(kind: str, title: str, about: str, targets: list[Json], style: Json) -> Json:
    return {
        "type": kind,
        "title": title,
        "description": about,
        "datasource": DATASOURCE,
        "targets": targets,
        "fieldConfig": {"defaults": style, "overrides": []},
    }


def stat(title: str, about: str, query: str, style: Json, label: str | None = None) -> Json:
    """Shows the query's value, or with `label` that label of each series."""
    target = _target(0, query, instant=True, legendFormat=f"{{{{{label}}}}}" if label else title)
    return _panel("stat", title, about, [target], style) | {
        "options": {
            "reduceOptions": {"calcs": ["lastNotNull"], "fields": "", "values": False},
            "colorMode": "value",
            "graphMode": "none",
            "justifyMode": "center",
            "orientation": "horizontal",
            "textMode": "name" if label else "value",
            "wideLayout": True,
            "showPercentChange": False,
            "percentChangeColorMode": "standard",
        }
    }


def graph(title: str, about: str, series: Mapping[str, str], style: Json) -> Json:
    """`series` maps each legend to its query."""
    targets = [
        _target(number, query, instant=False, legendFormat=legend)
        for number, (legend, query) in enumerate(series.items())
    ]
    legend = {"showLegend": True, "displayMode": "list", "placement": "bottom", "calcs": []}
    return _panel("timeseries", title, about, targets, style) | {
        "options": {"legend": legend, "tooltip": _TOOLTIP}
    }


def timeline(title: str, about: str, query: str, style: Json) -> Json:
    target = _target(0, query, instant=False, legendFormat="{{name}}")
    legend = {"showLegend": False, "displayMode": "list", "placement": "bottom", "calcs": []}
    # With a colour mode of thresholds, this panel would merge the states into threshold ranges.
    solid = {"color": {"mode": "fixed"}, "custom": {"fillOpacity": 80, "lineWidth": 0}}
    return _panel("state-timeline", title, about, [target], style | solid) | {
        "options": {
            "mergeValues": True,
            "showValue": "auto",
            "rowHeight": 0.8,
            "perPage": 10,
            "legend": legend,
            "tooltip": _TOOLTIP,
        }
    }


def table(
    title: str, about: str, labels: Mapping[str, str], columns: Sequence[Column], empty: str
) -> Json:
    """`labels` maps labels to headings. Several columns are joined on `name`; the first sorts."""
    targets = [
        _target(number, column.query, instant=True, format="table")
        for number, column in enumerate(columns)
    ]
    joined = len(columns) > 1
    fields = [f"Value #{target['refId']}" for target in targets] if joined else ["Value"]
    headings = {**labels, **{name: c.title for name, c in zip(fields, columns, strict=True)}}
    order = {name: index for index, name in enumerate(headings)}
    join = {"id": "joinByField", "options": {"byField": "name", "mode": "outer"}}
    panel = _panel("table", title, about, targets, {"noValue": empty})
    panel["fieldConfig"]["overrides"] = [
        {
            "matcher": {"id": "byName", "options": column.title},
            "properties": [{"id": key, "value": value} for key, value in column.style.items()],
        }
        for column in columns
        if column.style
    ]
    return panel | {
        "transformations": [
            *([join] if joined else []),
            {"id": "filterFieldsByName", "options": {"include": {"names": list(headings)}}},
            {"id": "organize", "options": {"indexByName": order, "renameByName": headings}},
        ],
        "options": {
            "frameIndex": 0,
            "showHeader": True,
            "cellHeight": "sm",
            "sortBy": [{"displayName": columns[0].title, "desc": True}],
        },
    }


def grid(*rows: tuple[int, Sequence[tuple[int, Json]]]) -> list[Json]:
    """Places rows of a height, each with panels of a width, on Grafana's 24 columns."""
    placed: list[Json] = []
    y = 0
    for height, panels in rows:
        x = 0
        for width, panel in panels:
            position = {"x": x, "y": y, "w": width, "h": height}
            placed.append({"id": len(placed) + 1, "gridPos": position, **panel})
            x += width
        y += height
    return placed
