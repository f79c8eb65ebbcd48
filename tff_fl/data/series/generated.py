"""A small series to try things on: eight gateways with seven sensors, hourly for 1,000 hours."""

import numpy as np
import pandas as pd

from tff_fl.data.clients.streams import Draw, stream

_GATEWAYS, _SENSORS, _HOURS = 8, 7, 1000


def generate_series() -> pd.DataFrame:
    """A daily and a weekly wave per sensor, plus noise. Gateways differ in level and phase."""
    generator = stream(0, Draw.GENERATED_SERIES)
    hours = np.arange(_HOURS)[:, None]
    sensor_phases = generator.uniform(0, 2 * np.pi, (2, _SENSORS))
    frames = []
    for gateway in range(_GATEWAYS):
        daily, weekly = sensor_phases + generator.uniform(0, 2 * np.pi, (2, 1))
        values = (
            generator.normal(20, 1, _SENSORS)
            + 5 * np.sin(2 * np.pi * hours / 24 + daily)
            + 2 * np.sin(2 * np.pi * hours / 168 + weekly)
            + generator.normal(0, 0.5, (_HOURS, _SENSORS))
        )
        frame = pd.DataFrame(values, columns=[f"sensor_{i + 1}" for i in range(_SENSORS)])
        times = np.datetime64("2024-01-01T00", "ns") + hours[:, 0].astype("timedelta64[h]")
        frames.append(frame.assign(client=f"gateway_{gateway + 1}", time=times))
    return pd.concat(frames, ignore_index=True)
