from types import SimpleNamespace

import pytest

from reef_azbatch import BadInput, Settings
from reef_azbatch.cli.run import run
from reef_azbatch.cli.run_gang import GangOptions
from reef_azbatch.work.gang.checkpoint import Checkpoint
from reef_azbatch.work.gang.rendezvous import Survey, variables


def test_a_checkpoint_takes_each_ranks_changes_and_the_lowest_rank_wins(tmp_path):
    def folder(name, **files):
        (tmp_path / name / "ckpt").mkdir(parents=True)
        for file, text in files.items():
            (tmp_path / name / "ckpt" / file).write_text(text)
        return tmp_path / name

    checkpoint = Checkpoint("ckpt", folder("before", shard="old", pruned="old", same="old") / "ckpt")
    zero = folder("zero", shard="old", same="old", both="zero")
    one = folder("one", shard="new", same="old", pruned="old", both="one")

    checkpoint.gather([zero, one], tmp_path / "after")
    checkpoint.gather([], tmp_path / "all-were-lost")

    found = {path.name: path.read_text() for path in checkpoint.saved.iterdir()}
    assert found == {"shard": "new", "same": "old", "both": "zero"}
    assert (tmp_path / "before/ckpt/pruned").exists()


def test_neighbours_list_their_gpus_so_that_local_rank_picks_their_own():
    here, there = SimpleNamespace(id="a", address="10.0.0.4"), SimpleNamespace(id="b", address="10.0.0.5")
    peers = (there, here, here)
    members = [SimpleNamespace(node=node, peers=peers, gpus=2) for node in peers]
    surveys = [Survey("eth0", 24000 + rank, list(own)) for rank, own in enumerate(["01", "23", "01"])]

    found = variables(2, members, surveys)

    assert (found["LOCAL_RANK"], found["CUDA_VISIBLE_DEVICES"]) == ("1", "2,0,3,1")
    assert (found["MASTER_ADDR"], found["MASTER_PORT"]) == ("10.0.0.5", "24000")


def test_run_turns_inter_node_on_unless_it_was_turned_off():
    terms = GangOptions(gang=True, distinct_nodes=False, restarts=None, checkpoint=None, resume_from=None)

    assert terms.fit(Settings()).inter_node is True
    assert terms.fit(Settings(inter_node=False)).inter_node is False


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("--restarts 1", "Add --gang"),
        ("--gang", "with -n"),
        ("--gang -n 2 --checkpoint ../up", "inside the working folder"),
        ("--gang -n 2 --checkpoint c --resume-from absent", "no folder absent"),
    ],
)
def test_bad_options_are_refused_with_the_remedy(arguments, remedy):
    with pytest.raises(BadInput, match=remedy):
        run([*arguments.split(), "true"], standalone_mode=False)
