"""The demo, shortened."""

import re

from comet_graph import demo


def test_the_demo_plans_trains_and_measures(capsys, no_curves):
    demo.run(epochs=1, measured_batch=256)
    printed = capsys.readouterr().out
    assert "Plan for fashion_resnet" in printed
    assert float(re.findall(r"accuracy ([\d.]+)%", printed)[-1]) > 40
    measured = printed.partition("Measuring")[2]
    assert re.search(r"held for backward .*B .*B .*\npeak of a step .*B .*B ", measured)
    # Pages also count a library that a late step imports, and Dynamo alone would outweigh all that is saved.
    assert float(re.findall(r"held for backward .* ([\d.]+)x", measured)[0]) > 2
