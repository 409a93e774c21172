"""Plants faults in series. Sizes are in standard deviations of the series, and a fault spans a tenth of it."""

import numpy as np

FAULTS = ("spike", "dropout", "flat line", "level shift", "noise burst", "wrong shape")


def plant_fault(values, fault, rng):
    """Returns a copy of `values` with one fault, and the fault's zero-based start and length."""
    values, deviation, sign = np.array(values, float), np.nanstd(values), rng.choice([-1, 1])
    length = 1 if fault == "spike" else max(len(values) // 10, 4)
    start = int(rng.integers(1, len(values) - length))
    window = values[start : start + length]
    match fault:
        case "spike":
            window += 4 * deviation * sign
        case "dropout":
            window[:] = np.nanmin(values) - deviation
        case "flat line":
            window[:] = values[start - 1]
        case "level shift":
            window += 2 * deviation * sign
        case "noise burst":
            window += rng.normal(0, deviation, length)
        case "wrong shape":  # Two periods of a sine, which joins the series at both ends.
            baseline = np.linspace(values[start - 1], values[start + length], length + 2)[1:-1]
            window[:] = baseline + 1.5 * deviation * sign * np.sin(4 * np.pi * np.arange(1, length + 1) / (length + 1))
    return values, start, length


def is_located(found_starts, found_lengths, fault_starts, fault_lengths):
    """Returns whether each reported window overlaps its fault."""
    return (found_starts < fault_starts + fault_lengths) & (fault_starts < found_starts + found_lengths)
