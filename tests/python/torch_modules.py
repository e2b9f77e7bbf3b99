"""Small PyTorch modules, and the comparison of their training with PyTorch's own."""

import torch
from torch import nn

import shardwright as sw


class Net(nn.Module):
    """A loss over `b(middle(self, a(x)))`. Tensors among the members become buffers."""

    def __init__(self, middle, **members):
        super().__init__()
        self.a, self.b, self.middle = nn.Linear(4, 6), nn.Linear(6, 3), middle
        for name, member in members.items():
            if type(member) is torch.Tensor:
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, x):
        return (self.b(self.middle(self, self.a(x) * 2)) - 0.3).square().mean()


def batches(count):
    return torch.randn(count, 8, 4, generator=torch.Generator().manual_seed(1)).double()


def trains_as_in_pytorch(module, steps=3, tolerance=1e-9, **options):
    """Imports a module that returns its loss, and then trains both, and evaluates both."""
    module, data = module.double(), batches(steps)
    model = sw.from_torch(module, data[0])
    plan = sw.plan(model.outputs[0], sw.optim.SGD(0.1), precision="fp64", **options)
    with sw.launch(plan, "cpu") as job:
        losses = [job.step({"x": x}).loss for x in data]
        losses.append(float(job.evaluate({"x": data[0]}, model.outputs[0])))
        state = {name: x.clone() for name, x in model.state_dict(job.parameters()).items()}
    optimizer, expected = torch.optim.SGD(module.parameters(), 0.1), []
    for x in data:
        optimizer.zero_grad()
        loss = module(x.clone())
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
        for buffer in module.buffers():
            buffer.detach_()
    torch.testing.assert_close(state, dict(module.state_dict()), rtol=tolerance, atol=tolerance)
    expected.append(module.eval()(data[0].clone()).item())
    torch.testing.assert_close(losses, expected, rtol=tolerance, atol=tolerance)
    return model
