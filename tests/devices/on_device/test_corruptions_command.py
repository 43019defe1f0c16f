from toys import stripe_reader, striped

import robench


def test_corruptions_are_generated_and_judged_on_the_device(device):
    rows, on_cpu = (
        robench.corruptions(stripe_reader(), dataset=striped(6), severity=5, device=where) for where in (device, "cpu")
    )
    assert (len(rows), rows[0].clean_accuracy, rows[0].mean.environment["device"]) == (15, 1, str(device))
    not_random = ("defocus_blur", "zoom_blur", "brightness", "contrast", "pixelate", "jpeg_compression")
    assert all(
        one.correct == other.correct for one, other in zip(rows, on_cpu, strict=True) if one.corruption in not_random
    )
