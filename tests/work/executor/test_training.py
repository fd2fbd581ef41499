import runpy

from driving import PROJECT


def test_training_that_loses_a_node_halfway_reaches_the_weights_of_one_process(start, batch_emulator):
    example = runpy.run_path(str(PROJECT / "examples/train.py"))
    shards, alone = [example["load"](shard) for shard in range(example["SHARDS"])], [0.0] * 3
    for _ in range(example["STEPS"]):
        alone = example["descend"](alone, [example["gradient"](rows, alone) for rows in shards])

    def evict_halfway(step, contexts):
        if step == example["STEPS"] // 2:
            batch_emulator.preempt(contexts[1].evaluator.container.node.id)

    assert example["train"](start(), evict_halfway) == alone
    assert alone[1] > 1 > -alone[2] - 1
    assert len(batch_emulator.tasks()) == example["SHARDS"] + 1
