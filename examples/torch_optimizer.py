"""AdamW, written as four plain CUDA C++ kernels, trains a torch model beside `torch.optim.AdamW`.

kfuse fuses the kernels of a step, and works on torch's own memory. Needs torch and a GPU.
"""

import argparse
import copy

import numpy as np

import kfuse

SOURCE = """
#define I (blockIdx.x * blockDim.x + threadIdx.x)

__global__ void average(float* mean, const float* gradient, float beta, int n) {
    if (I < n) mean[I] = beta * mean[I] + (1 - beta) * gradient[I];
}

__global__ void average_squares(float* mean, const float* gradient, float beta, int n) {
    if (I < n) mean[I] = beta * mean[I] + (1 - beta) * gradient[I] * gradient[I];
}

__global__ void normalize(const float* m, const float* v, float m_bias, float v_bias, float* direction, int n) {
    if (I < n) direction[I] = m[I] / m_bias / (sqrtf(v[I] / v_bias) + 1e-8f);
}

__global__ void descend(float* weight, const float* direction, float rate, float decay, int n) {
    if (I < n) weight[I] -= rate * (direction[I] + decay * weight[I]);
}
"""
BLOCK = 256
RATE, DECAY, BETA1, BETA2 = 1e-3, 1e-2, 0.9, 0.999


class AdamW:
    """Updates contiguous float32 tensors in place."""

    def __init__(self, queue, weights):
        self.queue, self.program, self.steps = queue, kfuse.Program.from_cuda(SOURCE), 0
        self.weights = [queue.array(weight) for weight in weights]  # a tensor on the GPU is wrapped, not copied
        self.moments = [(queue.zeros_like(weight), queue.zeros_like(weight)) for weight in self.weights]

    def step(self, gradients):
        self.steps += 1
        gradients = [self.queue.array(gradient) for gradient in gradients]
        with self.queue.fusion() as region:
            for weight, gradient, (m, v) in zip(self.weights, gradients, self.moments, strict=True):
                self._update(weight, gradient, m, v)
        return region.report

    def _update(self, weight, gradient, m, v):
        def launch(name, *arguments):
            self.queue.launch(self.program[name], -(-weight.size // BLOCK), BLOCK, *arguments, weight.size)

        direction = self.queue.empty_like(weight)  # it dies on return, so it never reaches memory
        launch("average", m, gradient, BETA1)
        launch("average_squares", v, gradient, BETA2)
        launch("normalize", m, v, 1 - BETA1**self.steps, 1 - BETA2**self.steps, direction)
        launch("descend", weight, direction, RATE, DECAY)


def main(width, steps):
    import torch  # the optimiser itself takes any library's arrays

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, width), torch.nn.Tanh(), torch.nn.Linear(width, 1)).cuda()
    twin = copy.deepcopy(model)
    ours = AdamW(kfuse.Queue("cuda"), [weight.detach() for weight in model.parameters()])
    theirs = torch.optim.AdamW(twin.parameters(), lr=RATE, betas=(BETA1, BETA2), weight_decay=DECAY)
    x = torch.randn(1024, 16, device="cuda")
    y = torch.sin(x[:, :1])

    losses = []
    for _ in range(steps):
        model.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()
        losses.append(loss.item())
        report = ours.step([weight.grad for weight in model.parameters()])
        for weight, other in zip(model.parameters(), twin.parameters(), strict=True):
            other.grad = weight.grad  # both get the same gradients, so only their arithmetic differs
        theirs.step()

    difference = np.max(
        [(a - b).abs().max().item() for a, b in zip(model.parameters(), twin.parameters(), strict=True)]
    )
    print(f"loss: {losses[0]:.4f} -> {losses[-1]:.4f}")
    print(f"largest difference from torch: {difference:.1e}")
    print(report)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a quick run")
    main(*((64, 50) if parser.parse_args().small else (4096, 500)))
