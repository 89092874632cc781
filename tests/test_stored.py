"""What release 0.1 pickled opens, and computes what it did then."""

import torch
from support.paths import DATA


def test_every_activation_both_blocks_and_a_traced_model():
    stored = torch.load(DATA / "modules-0.1.pt", weights_only=False)
    assert isinstance(stored["modules"][-1], torch.fx.GraphModule)
    outputs = [module(stored["x"]) for module in stored["modules"]]
    torch.testing.assert_close(outputs, stored["outputs"])
    assert all(repr(module) for module in stored["modules"])
