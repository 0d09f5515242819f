"""`fsprof stacks` on a real DDP job that hangs in one way after another."""

import json

from tests.support import wait_for

JOB = """
    import os, torch, torch.distributed as dist
    from torch.utils.data import DataLoader

    class Data:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            if index == 2 and self.is_slow:
                tell("loading"); os.read(go, 1)
            return torch.ones(2)

    def rank_main(rank):
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        Data.is_slow = rank == 1
        for batch in DataLoader(Data(), num_workers=1, multiprocessing_context="fork"):
            model(batch).sum().backward()
            optimizer.step()
        if rank == 0:
            tell("saving"); os.read(go, 1)
        dist.barrier()

    go = os.dup(0)  # a child's stdin is replaced
    torch.multiprocessing.start_processes(rank_main, nprocs=2, start_method="fork")
"""


def test_the_rank_that_the_other_waits_for_is_named_in_backward_and_at_a_barrier(lab):
    def look(*calls):
        (world,) = json.loads(lab.fsprof("stacks", "--json", "--timeout", "10s").stdout)["worlds"]
        ranks = world["ranks"]
        is_settled = all(rank["stood_still"] for rank in ranks) and any(rank["slept"] for rank in ranks)
        return is_settled and [(rank["call"], rank["step"]) for rank in ranks] == list(calls) and world

    job = lab.start(JOB, env={"FSPROF": "1", "GLOO_SOCKET_IFNAME": "lo"})
    assert job.hear() == "loading"
    world = wait_for(lambda: look(("Tensor.backward", 2), ("_BaseDataLoaderIter.__next__", 2)))
    assert (world["verdict"]["kind"], world["verdict"]["absent"]) == ("apart", [1])
    (loader,) = world["ranks"][1]["loaders"]
    assert loader["role"] == "rank 1 / loader 0"

    job.tell("")
    assert job.hear() == "saving"
    world = wait_for(
        lambda: (found := look(("", 3), ("barrier", 3))) and found["ranks"][1]["slept"] and found
    )
    assert world["verdict"]["text"] == "Rank 0 is not in the barrier that rank 1 waits in."
    assert world["ranks"][0]["line"]["text"] == 'tell("saving"); os.read(go, 1)'
    job.tell("")
    job.finish()
