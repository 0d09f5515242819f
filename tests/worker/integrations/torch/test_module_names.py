"""Samples name real modules as named_modules() does."""

import json

from tests.worker.collectors.sampled import Job

PROGRAM = """
    def stand(module):
        tell(json.dumps([names[module], type(module).__name__]))
        hear()

    class Gate(nn.Module):
        def forward(self, x):
            stand(self)
            return x

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp = nn.Sequential(nn.Linear(4, 4), Gate())
            self.extras = nn.ModuleDict({"größe": Gate()})
        def forward(self, x):
            return self.extras["größe"](self.mlp(x))

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.h = nn.ModuleList(Block() for _ in range(3))
            self.lm_head = nn.Linear(4, 4)
            self.lm_head.register_forward_hook(lambda module, args, result: stand(module))
        def forward(self, x):
            for block in self.h:
                x = block(x)
            return self.lm_head(x)

    net = Net()
    for _ in range(2):
        names = {module: name for name, module in net.named_modules()}
        net(torch.ones(4))
        del net.h[0]  # which renames the others
    tell("null")
"""


def test_the_paths_in_a_stack_join_to_the_name_in_named_modules(torch, lab):
    job = Job(lab, PROGRAM, prelude="    import json, torch; from torch import nn")
    count = 0
    while truth := json.loads(job.hear()):
        job.now()  # a look that was under way may be of the stack before
        frames = job.now().latest()["MainThread"].frames
        root, *inner = [frame.name.split(" ")[1:] for frame in frames if frame.name.startswith("nn.Module: ")]
        assert root == ["Net"]
        assert [".".join(path for path, _ in inner), inner[-1][1].strip("()")] == truth
        count += 1
        job.tell()
    assert count == 7 + 5
    job.finish()
