"""A Parsl workflow that counts primes in parts and adds them up: python examples/parsl_workflow.py"""

import parsl

from reef_azbatch.integrations.parsl import BatchExecutor, BatchProvider


@parsl.python_app
def count_primes(start, stop):
    from math import isqrt

    return sum(all(n % d for d in range(2, isqrt(n) + 1)) for n in range(max(start, 2), stop))


@parsl.python_app
def add(inputs=()):
    return sum(inputs)


if __name__ == "__main__":
    executor = BatchExecutor(BatchProvider(cores=2, max_blocks=1))
    with parsl.load(parsl.Config([executor], strategy_period=1, usage_tracking=0)):
        parts = [count_primes(start, start + 10_000) for start in range(0, 100_000, 10_000)]
        print(add(inputs=parts).result(), "primes below 100,000")
