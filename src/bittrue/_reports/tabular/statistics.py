"""The tables of `bittrue stats`."""

from typing import Any

from bittrue._numerics.ranges import WIDTHS
from bittrue._reports.tabular.report import Report
from bittrue._reports.tabular.tables import ReportColumn, ReportTable
from bittrue._reports.text import bytes_text

_MOMENTS = [ReportColumn(key, key.capitalize(), ".3g") for key in ("min", "max", "mean", "deviation")]
_DESCRIPTION = [
    ReportColumn("size", "Size", ","),
    *_MOMENTS,
    ReportColumn("weak_outliers", "Outliers", ".1%"),
    ReportColumn("strong_outliers", "Strong", ".1%"),
    ReportColumn("integer_bits", "Int bits"),
    ReportColumn("channel_precision", "Precision", ".2f"),
    *(
        column
        for width in WIDTHS
        for column in (ReportColumn(f"format_{width}", f"{width} bits"), ReportColumn(f"qsnr_{width}", "dB", ".0f"))
    ),
    ReportColumn("bytes", "Bytes", ","),
]
_LAYER, _NAME = ReportColumn("layer", "Layer"), ReportColumn("name", "Tensor")
_CHANNEL, _PRECISION = ReportColumn("channel", "Channel"), ReportColumn("precision", "Precision", ".2f")
_CHANNEL_COLUMNS = [_LAYER, _NAME, _CHANNEL, *_MOMENTS, _PRECISION]


def statistics_report(
    weights: list[dict[str, Any]], activations: list[dict[str, Any]], channels: list[dict[str, Any]], min_qsnr: float
) -> Report:
    sums = [ReportColumn("accumulator_min", "Sum min", ".3g"), ReportColumn("accumulator_max", "Sum max", ".3g")]
    labelled = [row | {"layer": row["layer"] or row["name"]} for row in activations]
    tables = [
        ReportTable("weights", "Weights", [_LAYER, ReportColumn("role", "Role"), *_DESCRIPTION], weights),
        ReportTable("activations", "Activations", [_LAYER, *_DESCRIPTION, *sums], labelled),
        ReportTable("channels", "Channels", _CHANNEL_COLUMNS, channels),
    ]
    totals, findings = {}, []
    for table in (table for table in tables[:2] if table.rows):
        sizes = [row["bytes"] for row in table.rows]
        total = None if None in sizes else sum(sizes)
        totals[table.key] = {"values": sum(row["size"] for row in table.rows), "bytes": total}
        cost = "no width gives every tensor" if total is None else f"{bytes_text(total)} to give every tensor"
        findings.append(
            f"{table.title} in total: {totals[table.key]['values']:,} values; {cost} more than {min_qsnr:g} dB."
        )
    return Report(tables, findings, {"totals": totals})
