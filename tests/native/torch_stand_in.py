"""As much of torch.nn.Module as the sampler reads, for the Pythons that have no torch in CI."""

import textwrap

_MODULE = """
    import collections

    class Module:
        _compiled_call_impl = None

        def __init__(self, **children):
            self.training = True
            self._modules = {container}(children)

        def __getitem__(self, name):
            return self._modules[name]

        def _wrapped_call_impl(self, *args):
            if self._compiled_call_impl is not None:
                return self._compiled_call_impl(*args)
            return self._call_impl(*args)

        def _call_impl(self, *args):
            return self.forward(*args)
            {closure}

        __call__ = _wrapped_call_impl

        def compile(self):
            self._compiled_call_impl = lambda *args, call=self._call_impl: call(*args)

        def forward(self, callee, *args):
            return callee(*args)
"""
RELEASES = {
    "2.4": {"container": "collections.OrderedDict", "closure": ""},
    "2.5": {"container": "dict", "closure": "def inner(): return self"},  # which makes `self` a cell
}
# For a program. `a(b, c, f)` calls a, which calls b, which calls c, which calls f.
CLASSES = """
    from stand_in_torch.nn.modules.module import Module
    class Net(Module): pass
    class Block(Module): pass
    class Linear(Module): pass
    class Conv(Module): pass
"""


def install(lab, release="2.5"):
    folder = lab.site / "stand_in_torch/nn/modules"
    folder.mkdir(parents=True)
    (folder / "module.py").write_text(textwrap.dedent(_MODULE).format(**RELEASES[release]))
