"""The key `care` stays in JSON, and people read "mixed precision"."""

from support import build, normal, weights

import bittrue


def test_the_summary_and_the_page_say_mixed_precision(tmp_path):
    model = build("(float[N,8] x) => (float[N,4] y) { y = MatMul(x, w) }", w=weights(8, 4))
    result = bittrue.quantize(model, normal(20, 8))
    assert "care" in [stage["name"] for stage in result.summary.to_dict()["stages"]]
    bittrue.compare(model, result, normal(4, 8)).save(tmp_path / "page.html")
    for text in (str(result.summary), (tmp_path / "page.html").read_text(encoding="utf-8")):
        assert "mixed precision" in text
        assert "care" not in text
