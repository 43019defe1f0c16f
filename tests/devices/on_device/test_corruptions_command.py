from linear import Linear, mid_grey

import robench

NOT_RANDOM = "defocus_blur,brightness,contrast,pixelate"


def test_corruptions_are_generated_and_judged_on_the_device(device):
    rows, on_cpu = (
        robench.corruptions(Linear(), dataset=mid_grey(8), corruption=NOT_RANDOM, severity=5, device=where)
        for where in (device, "cpu")
    )
    assert rows[0].mean.environment["device"] == str(device)
    assert [row.correct for row in rows] == [row.correct for row in on_cpu]
    assert 0 < rows[0].mean_accuracy < rows[0].clean_accuracy
