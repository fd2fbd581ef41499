"""A dataframe group-by with a shuffle, on a Dask cluster that grows and shrinks with the work.

    pip install 'reef-azbatch[dask]' 'dask[dataframe]'
    python examples/dask_groupby.py

With no Azure account in the settings, it runs on the embedded emulator.
"""

import dask.dataframe as dd
import numpy as np
import pandas as pd

from reef_azbatch.integrations.dask import BatchCluster

PARTS, ROWS, SENSORS = 16, 50_000, 100


def readings(part: int) -> pd.DataFrame:
    random = np.random.default_rng(part)
    return pd.DataFrame({"sensor": random.integers(SENSORS, size=ROWS), "value": random.normal(size=ROWS)})


def main() -> None:
    with BatchCluster(cores=1) as cluster, cluster.get_client():
        print("Dashboard:", cluster.dashboard_link)
        cluster.adapt(minimum=0, maximum=4)
        # A median needs all of a sensor's rows in one place, hence the shuffle.
        medians = dd.from_map(readings, range(PARTS)).groupby("sensor").value.median().compute()

    expected = pd.concat(map(readings, range(PARTS))).groupby("sensor").value.median()
    pd.testing.assert_series_equal(medians.sort_index(), expected)
    print(f"The medians of {len(medians)} sensors over {PARTS * ROWS:,} readings equal those of pandas.")


if __name__ == "__main__":
    main()
